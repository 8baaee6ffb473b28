//! Reads the machine's nodes.
//!
//! hwloc gives cores, caches, packages and what our cpuset allows. The nodes come from sysfs, because
//! hwloc hides GPU nodes and drops those that broken firmware makes overlap.

use std::collections::BTreeMap;

use numasteer_model::topology::{Cache, Node, Topology, firmware_fault};
use numasteer_model::{Bytes, CpuId, CpuSet, NodeId, NodeSet};

use super::{Root, hwloc};
use crate::{Error, Result};

pub(super) const NODES: &str = "sys/devices/system/node";
pub(super) const CPUS: &str = "sys/devices/system/cpu";

/// Reads afresh on each call, so it follows CPUs that go offline.
pub fn read(root: &Root) -> Result<Topology> {
    read_with_caches(root).map(|(topology, _)| topology)
}

/// The same, and the last-level caches in the order of their CPUs; none if the kernel lists none.
pub fn read_with_caches(root: &Root) -> Result<(Topology, Vec<Cache>)> {
    let claims = claims(root)?;
    // Without these files hwloc would describe the machine that it runs on.
    let described = root.is_live() || !root.glob(&format!("{CPUS}/cpu*/topology")).is_empty();
    let hardware = if described { hwloc::read(root)? } else { hwloc::Hardware::default() };
    let ids: NodeSet = claims.keys().copied().collect();
    let node = |(id, cpus): (NodeId, CpuSet)| Node {
        id,
        allowed_cpus: cpus.difference(&hardware.forbidden_cpus),
        cores: cores(&cpus, &hardware.cores),
        cpus,
        memory_bytes: meminfo(root, id).get("MemTotal").copied().unwrap_or(Bytes::ZERO),
        memory_allowed: !hardware.forbidden_nodes.contains(id),
        distances: distances(root, id, &ids),
    };
    let nodes: Vec<Node> = claims.into_iter().map(node).collect();
    let unreliable = firmware_fault(&nodes, &hardware.packages);
    let mut topology = Topology { nodes, unreliable, unusable_cpus: CpuSet::new() };
    let present = root.parse(&format!("{CPUS}/present")).unwrap_or_else(|| listed_cpus(root));
    topology.unusable_cpus = present.difference(&topology.online_cpus());
    Ok((topology, hardware.last_level_caches))
}

/// Each node's online CPUs. A kernel without NUMA support has one node.
pub(super) fn claims(root: &Root) -> Result<BTreeMap<NodeId, CpuSet>> {
    let online = online_cpus(root);
    let mut claims = BTreeMap::new();
    for id in root.numbered(NODES, "node") {
        let dir = format!("{NODES}/node{id}");
        let claimed = match root.read(&format!("{dir}/cpulist")) {
            Ok(list) => list.parse(),
            Err(_) => CpuSet::from_mask(&root.read(&format!("{dir}/cpumap"))?),
        };
        let cpus = claimed.map_err(|why| Error::invalid(root.path(&dir).display(), why))?;
        claims
            .insert(NodeId(id), if online.is_empty() { cpus } else { cpus.intersection(&online) });
    }
    if claims.is_empty() {
        claims.insert(NodeId(0), online);
    }
    if claims.values().all(CpuSet::is_empty) {
        return Err(Error::invalid(root.path(CPUS).display(), "no online CPU is listed"));
    }
    Ok(claims)
}

pub fn meminfo(root: &Root, node: NodeId) -> BTreeMap<String, Bytes> {
    let own = format!("{NODES}/node{node}");
    let file = if root.exists(&own) { format!("{own}/meminfo") } else { "proc/meminfo".into() };
    root.meminfo(&file)
}

fn listed_cpus(root: &Root) -> CpuSet {
    root.numbered(CPUS, "cpu").into_iter().map(CpuId).collect()
}

pub(super) fn online_cpus(root: &Root) -> CpuSet {
    root.parse(&format!("{CPUS}/online")).unwrap_or_else(|| {
        let is_online = |cpu: &CpuId| root.parse(&format!("{CPUS}/cpu{cpu}/online")) != Some(0);
        listed_cpus(root).iter().filter(is_online).collect()
    })
}

fn cores(cpus: &CpuSet, known: &[CpuSet]) -> Vec<CpuSet> {
    let mut cores: Vec<CpuSet> = known.iter().map(|core| core.intersection(cpus)).collect();
    cores.retain(|core| !core.is_empty());
    let placed: CpuSet = cores.iter().flat_map(CpuSet::iter).collect();
    cores.extend(cpus.difference(&placed).iter().map(CpuSet::single));
    cores.sort();
    cores
}

/// The file's columns are the online nodes in order, or on some kernels the possible ones.
fn distances(root: &Root, from: NodeId, online: &NodeSet) -> BTreeMap<NodeId, u32> {
    let row = root.read(&format!("{NODES}/node{from}/distance")).unwrap_or_default();
    let row: Vec<u32> = row.split_whitespace().map_while(|cell| cell.parse().ok()).collect();
    let possible = || root.parse::<NodeSet>(&format!("{NODES}/possible"));
    let columns = if online.len() == row.len() { Some(online.clone()) } else { possible() };
    let columns = columns.filter(|columns| columns.len() == row.len()).unwrap_or_default();
    columns.iter().zip(row).filter(|(to, _)| online.contains(*to)).collect()
}
