//! The machine: its nodes, their CPUs and memory, and how far apart they are.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::{Bytes, CpuId, CpuSet, NodeId};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Topology {
    /// In id order.
    pub nodes: Vec<Node>,
    /// Why CPUs must not be pinned by node, if the firmware's tables make no sense.
    pub unreliable: Option<String>,
    /// CPUs that exist but are offline, or that no online node claims.
    #[serde(default)]
    pub unusable_cpus: CpuSet,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Node {
    pub id: NodeId,
    /// Online CPUs.
    pub cpus: CpuSet,
    /// The online CPUs that this process's cpuset allows.
    pub allowed_cpus: CpuSet,
    /// The online CPUs, grouped by physical core.
    pub cores: Vec<CpuSet>,
    pub memory_bytes: Bytes,
    /// Whether this process's cpuset allows the node's memory.
    pub memory_allowed: bool,
    /// The firmware's relative cost of reaching each node; 10 is local.
    pub distances: BTreeMap<NodeId, u32>,
}

/// A last-level cache: CPUs that pass lines to each other cheaply. A node may have several.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Cache {
    pub cpus: CpuSet,
    pub size_bytes: Option<Bytes>,
}

impl Node {
    pub fn has_usable_memory(&self) -> bool {
        self.memory_allowed && self.memory_bytes > Bytes::ZERO
    }
}

impl Topology {
    /// An imaginary machine of equal nodes, for tests and simulations.
    pub fn uniform(nodes: u32, cpus_per_node: u32, memory_per_node: Bytes) -> Self {
        let node = |id: u32| {
            let cpus: CpuSet = (id * cpus_per_node..(id + 1) * cpus_per_node).map(CpuId).collect();
            Node {
                id: NodeId(id),
                cores: cpus.iter().map(CpuSet::single).collect(),
                allowed_cpus: cpus.clone(),
                cpus,
                memory_bytes: memory_per_node,
                memory_allowed: true,
                distances: (0..nodes)
                    .map(|to| (NodeId(to), if to == id { 10 } else { 21 }))
                    .collect(),
            }
        };
        Self { nodes: (0..nodes).map(node).collect(), ..Self::default() }
    }

    /// The whole machine. The cpuset of the process that read it says nothing about a server's.
    pub fn without_our_limits(mut self) -> Self {
        for node in &mut self.nodes {
            (node.allowed_cpus, node.memory_allowed) = (node.cpus.clone(), true);
        }
        self
    }

    pub fn node(&self, id: NodeId) -> Option<&Node> {
        self.nodes.binary_search_by_key(&id, |node| node.id).ok().map(|at| &self.nodes[at])
    }

    pub fn node_of(&self, cpu: CpuId) -> Option<NodeId> {
        self.nodes.iter().find(|node| node.cpus.contains(cpu)).map(|node| node.id)
    }

    /// Falls back on the kernel's own defaults where the firmware gives no figure.
    pub fn distance(&self, from: NodeId, to: NodeId) -> u32 {
        let stated = self.node(from).and_then(|node| node.distances.get(&to));
        stated.copied().unwrap_or(if from == to { 10 } else { 20 })
    }

    /// Of equally near candidates, `from` itself or else the lowest id.
    pub fn nearest(&self, from: NodeId, among: impl Iterator<Item = NodeId>) -> Option<NodeId> {
        among.min_by_key(|&to| (to != from, self.distance(from, to), to))
    }

    pub fn online_cpus(&self) -> CpuSet {
        self.nodes.iter().flat_map(|node| node.cpus.iter()).collect()
    }
}

/// What is wrong with nodes that claim the same CPUs, or that cut across `packages`.
pub fn firmware_fault(nodes: &[Node], packages: &[CpuSet]) -> Option<String> {
    let mut owners = BTreeMap::new();
    for node in nodes {
        if let Some(other) = node.cpus.iter().find_map(|cpu| owners.insert(cpu, node)) {
            let shared = node.cpus.intersection(&other.cpus);
            return Some(format!(
                "the firmware's nodes overlap: nodes {} and {} both claim CPUs {shared}",
                other.id, node.id
            ));
        }
    }
    nodes.iter().find_map(|node| {
        let cut = packages.iter().find(|package| {
            let nested = package.is_subset(&node.cpus) || node.cpus.is_subset(package);
            !nested && !package.intersection(&node.cpus).is_empty()
        })?;
        Some(format!(
            "the firmware's node {} (CPUs {}) cuts across the package with CPUs {cut}",
            node.id, node.cpus
        ))
    })
}
