//! Several clusters at a glance, for `status` and `top`.

use numasteer_model::protocol::{Backends, ClusterStatus};
use numasteer_model::status::{NodeStatus, Report, Shape};
use numasteer_model::{Bytes, NodeId};

use super::wording::{self, UNKNOWN, cpus, known, percent};

pub const HEADINGS: [&str; 7] =
    ["CLUSTER", "ENGINE", ">PORT", "PLACEMENT", ">SEGMENT", ">RUNNING", ">REMOTE"];
pub const NODE_HEADINGS: [&str; 5] = ["NODE", ">BUSY", ">FREE", ">RESIDENT", "CLUSTERS"];

pub fn row(ClusterStatus { name, paused, report, .. }: &ClusterStatus) -> [String; 7] {
    let placement = &report.placement;
    let shape = match placement.shape {
        _ if *paused => "paused".into(),
        _ if report.segment.is_none() => UNKNOWN.into(),
        Shape::Unmanaged => "left alone".into(),
        shape => format!("{shape:?} {}", placement.nodes).to_lowercase(),
    };
    let running: Option<Vec<f64>> = report.pools.iter().map(|pool| pool.running).collect();
    [
        name.to_string(),
        format!("{:?}", report.engine.state).to_lowercase(),
        known(report.engine.port, |port| port.to_string()),
        shape,
        known(report.segment.as_ref(), |segment| segment.size_bytes.human()),
        known(running.filter(|each| !each.is_empty()), |each| cpus(each.iter().sum())),
        known(report.remote_share, percent),
    ]
}

/// `host` is any cluster's report: they agree on the nodes.
pub fn node_rows<'a>(
    host: &'a Report,
    clusters: &'a [ClusterStatus],
) -> impl Iterator<Item = [String; 5]> + 'a {
    host.nodes.iter().map(|&NodeStatus { id, busy, free_bytes, .. }| {
        let held = clusters.iter().filter_map(|it| bytes_on(&it.report, id)).reduce(|a, b| a + b);
        let is_here = |it: &&ClusterStatus| {
            it.report.placement.shape != Shape::Unmanaged && it.report.placement.nodes.contains(id)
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

fn bytes_on(report: &Report, node: NodeId) -> Option<Bytes> {
    report.nodes.iter().find(|it| it.id == node)?.segment_bytes
}

/// What needs attention, each line with the cluster's name.
pub fn remarks(ClusterStatus { name, pins, report, .. }: &ClusterStatus) -> Vec<String> {
    let pins =
        pins.iter().map(|pin| format!("{} is pinned to node {}", Backends::from(pin), pin.node));
    let remarks = (report.engine.detail.clone().into_iter())
        .chain(report.poolers.iter().filter_map(super::poolers::trouble))
        .chain(wording::pending_restart(&report.engine.pending_restart))
        .chain(report.limitations.iter().cloned())
        .chain(pins);
    remarks.map(|remark| format!("{name}: {remark}")).collect()
}
