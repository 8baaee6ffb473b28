//! The node-to-node heat map. Shading carries the figure, so it reads without colour too.

use numasteer_model::NodeId;
use numasteer_model::status::ClusterStatus;
use numasteer_model::text::{known, percent};
use ratatui::style::{Color, Style};
use ratatui::text::{Line, Span};

use crate::live::wording;

const LABEL_WIDTH: usize = 8;
/// With more nodes, a cell has room for its shade alone.
const MOST_NODES_WITH_FIGURES: usize = 4;

/// A row for each node's CPUs, and a column for each node's memory.
pub fn lines(cluster: &ClusterStatus, colour: bool) -> Vec<Line<'static>> {
    let nodes = wording::nodes_in_use(cluster);
    let figures = nodes.len() <= MOST_NODES_WITH_FIGURES;
    let hottest = cluster.accesses.iter().map(|pair| pair.share).fold(0.0, f64::max);
    let heading = |to: &NodeId| match figures {
        true => format!("{:>8}", format!("mem {to}")),
        false => format!("{to:>3}"),
    };
    let cell = |from: NodeId, to: NodeId| {
        let share = wording::access(cluster, from, to);
        let shade = shade(share.unwrap_or(0.0), hottest);
        let text = match figures {
            true => format!("  {shade}{shade}{:>4}", known(share, percent)),
            false => format!(" {shade}{shade}"),
        };
        let hue = if from == to { Color::Green } else { Color::Red };
        Span::styled(text, if colour && shade != '·' { hue.into() } else { Style::new() })
    };
    let mut lines =
        vec![Line::from(" ".repeat(LABEL_WIDTH) + &nodes.iter().map(heading).collect::<String>())];
    lines.extend(nodes.iter().map(|&from| {
        let label = Span::raw(format!("{:LABEL_WIDTH$}", format!("cpus {from}")));
        std::iter::once(label).chain(nodes.iter().map(|&to| cell(from, to))).collect()
    }));
    lines
}

fn shade(share: f64, hottest: f64) -> char {
    match share / hottest {
        heat if heat > 0.75 => '█',
        heat if heat > 0.5 => '▓',
        heat if heat > 0.25 => '▒',
        heat if heat > 0.02 => '░',
        _ => '·',
    }
}
