//! Placement's series and facts.

use numasteer_model::facts::{self, Fact};
use numasteer_model::history::EventKind;
use numasteer_model::placement::Backends;
use numasteer_model::policy::Rule;
use numasteer_model::series::{self, Series, bytes, counter, gauge};
use numasteer_model::status::{ClusterStatus, Pinning, PoolStatus, Shape, Status};

pub fn series(status: &Status) -> Vec<Series> {
    let parts = [segment, locality, pools].map(|of| series::per_cluster(status, of));
    parts.into_iter().flatten().chain(host(status.first())).collect()
}

pub fn facts(status: &Status) -> Vec<Fact> {
    facts::per_cluster(status, |cluster| {
        let pinned = |pin: &Rule| {
            let backends = Backends::from(pin);
            Fact::new(EventKind::Policy, format!("pin {backends} to node {}", pin.node))
                .until(format!("unpin {backends}"))
        };
        cluster.pins.iter().map(pinned).collect()
    })
}

/// Every cluster's status has these.
fn host(ClusterStatus { placement, nodes, .. }: &ClusterStatus) -> Vec<Series> {
    vec![
        counter("move_failed_pages", "Pages that the kernel refused to move.")
            .value(placement.batches.failed_pages as f64),
        gauge("node_busy_ratio", "The node's CPU time in use, by any process.")
            .by_node(nodes.iter().map(|node| (node.id, node.busy))),
        gauge("node_free_bytes", "The node's free memory.")
            .by_node(nodes.iter().map(|node| (node.id, node.free_bytes.map(bytes)))),
    ]
}

fn segment(ClusterStatus { segment, .. }: &ClusterStatus) -> Vec<Series> {
    vec![
        gauge("segment_bytes", "The size of the shared segment.")
            .value(segment.as_ref().map(|segment| bytes(segment.size_bytes))),
        gauge("segment_page_bytes", "The segment's page size.")
            .value(segment.as_ref().map(|segment| bytes(segment.page_size_bytes))),
    ]
}

fn locality(cluster: &ClusterStatus) -> Vec<Series> {
    use Shape::*;
    let placement = &cluster.placement;
    let accesses = cluster.accesses.iter().map(|pair| {
        let (from, to) = (pair.cpu_node.to_string(), pair.memory_node.to_string());
        (vec![("cpu_node", from), ("memory_node", to)], Some(pair.share))
    });
    vec![
        gauge("remote_ratio", "Sampled time on buffer pages of another node; not DRAM traffic.")
            .value(cluster.remote_share),
        gauge("remote_segment_ratio", "Sampled time on another node's part of the whole segment.")
            .value(cluster.remote_share_all),
        gauge("remote_floor_ratio", "The lowest remote ratio that moving pages can reach.")
            .value(cluster.remote_share_floor),
        gauge("private_local_ratio", "Sampled private pages on their backend's node.")
            .value(cluster.private_local_share),
        gauge(
            "away_from_packets_ratio",
            "Busy backends that run away from where their packets arrive.",
        )
        .value(placement.away_from_packets_share),
        gauge("access_ratio", "Buffer accesses from node to node.").samples(accesses),
        gauge("placement_shape", "How the segment is laid out.").one_of(
            "shape",
            [Unmanaged, Interleaved, Confined, Partitioned, WithPackets],
            placement.shape,
        ),
        gauge("placement_settled", "Whether nothing is left to move.").flag(placement.settled),
        gauge("placement_pinning", "Whether backends are held in their pools.")
            .flag(placement.pinning != Pinning::None),
        counter("moved_bytes", "Memory that the kernel confirmed moving.")
            .value(bytes(cluster.moved_bytes)),
    ]
}

fn pools(cluster: &ClusterStatus) -> Vec<Series> {
    // Under `pools.by: cache` a node has several, which are numbered in their order.
    let labels = |at: usize| {
        let node = cluster.pools[at].node;
        let on_node = |pools: &[PoolStatus]| pools.iter().filter(|it| it.node == node).count();
        let cache = (on_node(&cluster.pools) > 1).then(|| on_node(&cluster.pools[..at]));
        let cache = cache.map(|number| ("cache", number.to_string()));
        [("node", node.to_string())].into_iter().chain(cache).collect()
    };
    let each = |value: fn(&PoolStatus) -> Option<f64>| {
        cluster.pools.iter().enumerate().map(move |(at, pool)| (labels(at), value(pool)))
    };
    vec![
        gauge("node_segment_bytes", "The part of the segment on the node.")
            .by_node(cluster.nodes.iter().map(|node| (node.id, node.segment_bytes.map(bytes)))),
        gauge("pool_cpus", "CPUs in the pool.").samples(each(|pool| Some(pool.cpus.len() as f64))),
        gauge("pool_backends", "Backends held in the pool or, without pinning, last run there.")
            .samples(each(|pool| pool.running.map(|_| pool.pids.len() as f64))),
        gauge("pool_running_cpus", "CPUs' worth of time that the pool's backends ran.")
            .samples(each(|pool| pool.running)),
        gauge("pool_waiting_cpus", "CPUs' worth of time that the pool's backends waited to run.")
            .samples(each(|pool| pool.waiting)),
    ]
}
