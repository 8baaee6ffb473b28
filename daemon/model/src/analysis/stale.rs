//! Figures that are no longer renewed must not pass for new ones.

use crate::status::ClusterStatus;
use crate::watch::{self, WatchStatus};

/// Makes every figure of placement's unavailable, for this reason.
pub fn withdraw_figures(cluster: &mut ClusterStatus, why: &str) {
    for (figure, reason) in [
        (&mut cluster.remote_share, &mut cluster.remote_share_reason),
        (&mut cluster.remote_share_floor, &mut cluster.remote_share_floor_reason),
        (&mut cluster.private_local_share, &mut cluster.private_local_share_reason),
    ] {
        (*figure, *reason) = (None, Some(why.into()));
    }
    cluster.remote_share_all = None;
    cluster.accesses.clear();
    cluster.relations.clear();
    cluster.regions.clear();
    cluster.tenants.clear();
    for node in &mut cluster.nodes {
        (node.busy, node.free_bytes, node.segment_bytes) = (None, None, None);
    }
    for pool in &mut cluster.pools {
        (pool.running, pool.waiting) = (None, None);
    }
}

/// The same with its sessions, its classes and its standby.
pub fn withdraw_cluster_figures(cluster: &mut ClusterStatus, why: &str) {
    withdraw_figures(cluster, why);
    cluster
        .sections
        .set(watch::NAME, &WatchStatus { reason: Some(why.into()), ..WatchStatus::default() });
    for class in &mut cluster.classes {
        (class.backends, class.running, class.waiting) = (None, None, None);
    }
    if let Some(standby) = &mut cluster.standby {
        (standby.lag_seconds, standby.lag_bytes) = (None, None);
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn no_measured_figure_is_left() {
        let cluster = json!({
            "nodes": [{"id": 0, "cpus": [0], "busy": 0.625, "memory_bytes": 1}],
            "pools": [{"node": 0, "cpus": [0], "pids": [], "running": 0.625, "waiting": 0.625}],
            "accesses": [{"cpu_node": 0, "memory_node": 0, "share": 0.625}],
            "remote_share": 0.625, "remote_share_all": 0.625, "private_local_share": 0.625,
        });
        let mut cluster: ClusterStatus = serde_json::from_value(cluster).unwrap();
        withdraw_figures(&mut cluster, "stuck");
        assert!(!json!(cluster).to_string().contains("0.625"), "{cluster:?}");
        assert_eq!(cluster.remote_share_reason.as_deref(), Some("stuck"));
    }
}
