//! A sweep's charts, over client counts.

use std::collections::BTreeSet;

use anyhow::Result;
use numasteer_model::analysis::sweep::{Findings, Route, Row};

use super::sweep::title;
use crate::page::COLOURS;
use crate::page::chart::{Chart, Line, XAxis, YAxis, number};

const HEIGHT: u32 = 340;
/// Free space at each end of the axis.
const MARGIN: i64 = 260;

pub fn throughput(findings: &[Findings], x: &XAxis) -> Result<String> {
    let lines = lines(findings, |row| Some([row.tps.min, row.tps.median, row.tps.max]));
    Chart { height: HEIGHT, x, y: YAxis::FromZero { least_top: 1.0, label: number }, lines }.html()
}

pub fn latency(findings: &[Findings], x: &XAxis) -> Result<String> {
    let lines = lines(findings, |row| row.p99_ms.map(|p99| [p99; 3]));
    Chart { height: HEIGHT, x, y: YAxis::Logarithmic, lines }.html()
}

pub fn clients_axis(findings: &[Findings], cores: Option<u32>) -> XAxis {
    let counts: BTreeSet<u32> =
        findings.iter().flat_map(|it| &it.rows).map(|row| row.clients).collect();
    let [left, right] =
        [counts.first(), counts.last()].map(|it| it.map_or(0, |count| place(*count)));
    let mut ticks: Vec<_> =
        counts.iter().rev().map(|count| (place(*count), count.to_string())).collect();
    // Labels must not run into each other.
    ticks.dedup_by(|smaller, kept| kept.0 - smaller.0 < (right - left) / 16);
    XAxis {
        range: left - MARGIN..right + MARGIN,
        title: Some("clients"),
        ticks,
        rule: cores.map(|cores| (place(cores.saturating_mul(2)), "2 × cores")),
        ..XAxis::default()
    }
}

/// The axis is logarithmic.
fn place(clients: u32) -> i64 {
    (1000.0 * f64::from(clients.max(1)).ln()) as i64
}

/// `read` gives a row's lowest, middle and highest figure.
fn lines(findings: &[Findings], read: fn(&Row) -> Option<[f64; 3]>) -> Vec<Line> {
    let line = |found: &Findings| {
        let spreads = found.rows.iter().filter_map(|row| Some((place(row.clients), read(row)?)));
        Line {
            name: title(found.route).into(),
            colour: COLOURS[usize::from(found.route == Route::Direct)],
            runs: vec![spreads.clone().map(|(at, [_, middle, _])| (at, middle)).collect()],
            spreads: spreads.collect(),
        }
    };
    findings.iter().map(line).collect()
}
