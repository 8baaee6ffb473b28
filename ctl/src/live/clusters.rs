//! Several clusters at a glance, for `status` and `top`.

use numasteer_model::placement::Backends;
use numasteer_model::status::{ClusterStatus, NodeStatus, Shape};
use numasteer_model::text::{UNKNOWN, cpus, known, percent};
use numasteer_model::watch::WatchStatus;
use numasteer_model::{Bytes, NodeId};

use super::wording;

pub const NODE_HEADINGS: [&str; 5] = ["NODE", ">BUSY", ">FREE", ">RESIDENT", "CLUSTERS"];

/// `host` is any cluster.
pub fn headings(host: &ClusterStatus) -> [&'static str; 7] {
    let last = if wording::is_uniform(host) { ">HELD UP" } else { ">REMOTE" };
    ["CLUSTER", "ENGINE", ">PORT", "PLACEMENT", ">SEGMENT", ">RUNNING", last]
}

pub fn row(cluster: &ClusterStatus) -> [String; 7] {
    let ClusterStatus { name, paused, .. } = cluster;
    let placement = &cluster.placement;
    let shape = match placement.shape {
        _ if *paused => "paused".into(),
        _ if cluster.segment.is_none() => UNKNOWN.into(),
        Shape::Unmanaged => "left alone".into(),
        shape => format!("{shape:?} {}", placement.nodes).to_lowercase(),
    };
    let running: Option<Vec<f64>> = cluster.pools.iter().map(|pool| pool.running).collect();
    [
        name.to_string(),
        format!("{:?}", cluster.engine.state).to_lowercase(),
        known(cluster.engine.port, |port| port.to_string()),
        shape,
        known(cluster.segment.as_ref(), |segment| segment.size_bytes.human()),
        known(running.filter(|each| !each.is_empty()), |each| cpus(each.iter().sum())),
        match wording::is_uniform(cluster) {
            true => known(WatchStatus::of(cluster).and_then(|it| it.now), |now| {
                cpus(now.time.held_up())
            }),
            false => known(cluster.remote_share, percent),
        },
    ]
}

/// `host` is any cluster: they agree on the nodes.
pub fn node_rows<'a>(
    host: &'a ClusterStatus,
    clusters: &'a [ClusterStatus],
) -> impl Iterator<Item = [String; 5]> + 'a {
    host.nodes.iter().map(|&NodeStatus { id, busy, free_bytes, .. }| {
        let held = clusters.iter().filter_map(|it| bytes_on(it, id)).reduce(|a, b| a + b);
        let is_here = |it: &&ClusterStatus| {
            it.placement.shape != Shape::Unmanaged && it.placement.nodes.contains(id)
        };
        let names: Vec<&str> = clusters.iter().filter(is_here).map(|it| it.name.as_str()).collect();
        [
            id.to_string(),
            known(busy, percent),
            known(free_bytes, Bytes::human),
            known(held, Bytes::human),
            names.join(", "),
        ]
    })
}

fn bytes_on(cluster: &ClusterStatus, node: NodeId) -> Option<Bytes> {
    cluster.nodes.iter().find(|it| it.id == node)?.segment_bytes
}

/// What needs attention, each line with the cluster's name.
pub fn remarks(cluster: &ClusterStatus) -> Vec<String> {
    let ClusterStatus { name, pins, .. } = cluster;
    let pins =
        pins.iter().map(|pin| format!("{} is pinned to node {}", Backends::from(pin), pin.node));
    let remarks = (cluster.engine.detail.clone().into_iter())
        .chain(cluster.poolers.iter().filter_map(super::poolers::trouble))
        .chain(wording::pending_restart(&cluster.engine.pending_restart))
        .chain(cluster.limitations.iter().cloned())
        .chain(pins);
    remarks.map(|remark| format!("{name}: {remark}")).collect()
}
