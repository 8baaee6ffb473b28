//! Figures that are no longer renewed must not pass for new ones.

use crate::protocol::ClusterStatus;
use crate::status::Report;

/// Makes every measured figure unavailable, for this reason.
pub fn withdraw_figures(report: &mut Report, why: &str) {
    for (figure, reason) in [
        (&mut report.remote_share, &mut report.remote_share_reason),
        (&mut report.remote_share_floor, &mut report.remote_share_floor_reason),
        (&mut report.private_local_share, &mut report.private_local_share_reason),
    ] {
        (*figure, *reason) = (None, Some(why.into()));
    }
    report.remote_share_all = None;
    report.accesses.clear();
    report.relations.clear();
    report.regions.clear();
    report.tenants.clear();
    for node in &mut report.nodes {
        (node.busy, node.free_bytes, node.segment_bytes) = (None, None, None);
    }
    for pool in &mut report.pools {
        (pool.running, pool.waiting) = (None, None);
    }
}

/// The same with its classes and its standby.
pub fn withdraw_cluster_figures(cluster: &mut ClusterStatus, why: &str) {
    withdraw_figures(&mut cluster.report, why);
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
        let report = json!({
            "nodes": [{"id": 0, "cpus": [0], "busy": 0.625, "memory_bytes": 1}],
            "pools": [{"node": 0, "cpus": [0], "pids": [], "running": 0.625, "waiting": 0.625}],
            "accesses": [{"cpu_node": 0, "memory_node": 0, "share": 0.625}],
            "remote_share": 0.625, "remote_share_all": 0.625, "private_local_share": 0.625,
        });
        let mut report: Report = serde_json::from_value(report).unwrap();
        withdraw_figures(&mut report, "stuck");
        assert!(!json!(report).to_string().contains("0.625"), "{report:?}");
        assert_eq!(report.remote_share_reason.as_deref(), Some("stuck"));
    }
}
