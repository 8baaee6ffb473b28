//! What `status` and `top` say of the poolers.

use numasteer_model::NodeId;
use numasteer_model::poolers::PoolerStatus;
use numasteer_model::status::ClusterStatus;

use super::wording::{labelled, table};

pub fn admission(ClusterStatus { pool_sizes, .. }: &ClusterStatus) -> String {
    let sizes: Vec<_> =
        pool_sizes.iter().map(|it| format!("{} on node {}", it.backends, it.node)).collect();
    let line = format!("backends for each database and role: {}", sizes.join(", "));
    if sizes.is_empty() { String::new() } else { format!("\n{}", labelled("Admission", &line)) }
}

pub fn rows(cluster: &ClusterStatus) -> Option<String> {
    let rows = cluster.poolers.iter().map(|pooler| {
        let state = match (pooler.pid, &pooler.reason) {
            (Some(pid), None) => format!("running, pid {pid}"),
            (Some(pid), Some(reason)) => {
                format!("running, pid {pid}, but lets no new client in: {reason}")
            }
            (None, Some(reason)) => format!("down: {reason}"),
            (None, None) => "down".into(),
        };
        let NodeId(node) = pooler.node;
        [format!("node {node}"), pooler.port.to_string(), pooler.restarts.to_string(), state]
    });
    table(["POOLER", ">PORT", ">RESTARTS", "STATE"], rows)
}

/// What keeps clients from a pooler, which may well be running.
pub fn trouble(pooler: &PoolerStatus) -> Option<String> {
    let state = match (pooler.pid, &pooler.reason) {
        (Some(_), None) => return None,
        (Some(_), Some(why)) => format!("lets no new client in: {why}"),
        (None, Some(why)) => format!("is down: {why}"),
        (None, None) => "is down".into(),
    };
    Some(format!("the pooler of node {} {state}", pooler.node))
}
