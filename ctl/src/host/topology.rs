//! `topology`

use anyhow::Result;
use numasteer_linux::tuning::topology;
use numasteer_model::topology::{Node, Topology};
use numasteer_model::{Bytes, CpuSet};
use serde::Serialize;

use super::render;
use super::session::Session;
use crate::output::{self, Table};

/// More columns than this would not fit a terminal.
const WIDEST_MATRIX: usize = 16;

#[derive(Serialize)]
struct Shown {
    #[serde(flatten)]
    topology: Topology,
    warnings: Vec<String>,
}

pub fn run(session: &Session) -> Result<()> {
    let topology = topology::read(&session.root)?;
    let warnings = topology.unreliable.iter().map(|why| format!("{why}; no pinning")).collect();
    Ok(output::show(session.options, &Shown { topology, warnings }, text)?)
}

fn text(Shown { topology, warnings }: &Shown) -> String {
    let mut table = Table::new([">NODE", "CPUS", ">CORES", ">MEMORY", ""]);
    for node in &topology.nodes {
        let (id, cores) = (node.id.to_string(), node.cores.len().to_string());
        table.row([id, listed(&node.cpus), cores, node.memory_bytes.human(), remarks(node)]);
    }
    let mut text = format!("{table}\n{}", distances(topology));
    if !topology.unusable_cpus.is_empty() {
        text += &format!("Offline, or in no online node: CPUs {}\n", topology.unusable_cpus);
    }
    text + &render::each("Warning: ", warnings)
}

fn listed(cpus: &CpuSet) -> String {
    if cpus.is_empty() { "none".into() } else { cpus.to_string() }
}

fn remarks(node: &Node) -> String {
    let remarks = [
        (node.cpus.is_empty(), "memory only: used only when named".into()),
        (node.memory_bytes == Bytes::ZERO, "no memory".into()),
        (node.allowed_cpus != node.cpus, format!("allowed CPUs: {}", listed(&node.allowed_cpus))),
        (!node.memory_allowed, "memory not allowed".into()),
    ];
    remarks
        .into_iter()
        .filter_map(|(holds, remark)| holds.then_some(remark))
        .collect::<Vec<String>>()
        .join("; ")
}

fn distances(topology: &Topology) -> String {
    let nodes = &topology.nodes;
    if nodes.len() == 1 {
        return String::new();
    } else if nodes.len() > WIDEST_MATRIX {
        return "--json gives the distances.\n".into();
    }
    let headings = nodes.iter().map(|node| format!(">{}", node.id));
    let mut table = Table::new([">DISTANCE".into()].into_iter().chain(headings));
    for from in nodes {
        let cell = |to: &Node| from.distances.get(&to.id).map_or("?".into(), u32::to_string);
        table.row([from.id.to_string()].into_iter().chain(nodes.iter().map(cell)));
    }
    format!("{table}\n")
}
