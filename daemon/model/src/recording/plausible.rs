//! What holds of everything that a daemon observes, and so may be relied on in deciding.

use std::time::Duration;

use crate::observation::{Cluster, Host, Observation};
use crate::placement::decide::SteeringPolicy;
use crate::policy::MOST_CLUSTERS;
use crate::{Bytes, CpuSet};

/// Linux's own limits.
const MOST_NODES: usize = 1024;
const MOST_CPUS: usize = 8192;
const MOST_MEMORY: Bytes = Bytes(1 << 52);
const LONGEST_UPTIME: Duration = Duration::from_secs(100 * 365 * 86_400);

type Verdict = Result<(), &'static str>;

fn require(holds: bool, otherwise: &'static str) -> Verdict {
    if holds { Ok(()) } else { Err(otherwise) }
}

pub fn check(observation: &Observation, policy: &SteeringPolicy, last_at: Duration) -> Verdict {
    require((last_at..LONGEST_UPTIME).contains(&observation.at), "its time is out of order")?;
    require(observation.unix_time < 2 * LONGEST_UPTIME.as_secs(), "its date is impossible")?;
    require(observation.clusters.len() <= MOST_CLUSTERS, "it has too many clusters")?;
    let budget = policy.move_budget.map_or(Bytes(1), |rate| rate.0);
    require(budget > Bytes::ZERO, "its move budget is nothing")?;
    check_host(&observation.host)?;
    observation.clusters.values().try_for_each(check_cluster)
}

fn check_host(Host { topology, idle, room, .. }: &Host) -> Verdict {
    let nodes = &topology.nodes;
    let in_order = nodes.is_sorted_by(|a, b| a.id < b.id);
    require((1..=MOST_NODES).contains(&nodes.len()) && in_order, "its nodes are impossible")?;
    let cpus: usize = nodes.iter().map(|node| node.cpus.len()).sum();
    let is_whole = |cpus: &CpuSet, cores: &[CpuSet]| cores.iter().all(|core| core.is_subset(cpus));
    let cores = nodes.iter().all(|node| is_whole(&node.cpus, &node.cores));
    require(cpus <= MOST_CPUS && cores, "its CPUs are impossible")?;
    let mut distances = nodes.iter().flat_map(|node| node.distances.values());
    require(distances.all(|&distance| distance <= 255), "its distances are impossible")?;
    require(
        idle.values().all(|share| (0.0..=1.0).contains(share)),
        "its idle times are impossible",
    )?;
    require(is_memory(room.values()), "its free memory is impossible")
}

fn check_cluster(cluster: &Cluster) -> Verdict {
    let in_order = cluster.backends.is_sorted_by(|a, b| a.pid < b.pid);
    require(in_order, "its backends are out of order")?;
    let loads = cluster.backends.iter().flat_map(|it| [it.load.running, it.load.waiting]);
    let packets = cluster.connections.values().map(|it| it.packets);
    let blocks = cluster.blocks.into_iter().chain(cluster.changed_blocks);
    let loads = loads.chain(packets).chain(blocks).chain(cluster.poolers_away);
    let mut figures =
        loads.chain([cluster.transient_load]).chain(cluster.tps).chain(cluster.remote_share);
    require(figures.all(|figure| (0.0..1e15).contains(&figure)), "its load is impossible")?;
    require(
        is_memory([&cluster.segment_bytes]) && is_memory(cluster.segment_on.values()),
        "its segment is impossible",
    )
}

fn is_memory<'a>(sizes: impl IntoIterator<Item = &'a Bytes>) -> bool {
    sizes.into_iter().fold(0u64, |sum, size| sum.saturating_add(size.0)) <= MOST_MEMORY.0
}
