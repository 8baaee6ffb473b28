//! Where a cluster's activity is read from, as `status` shows it.

use numasteer_model::activity::Source;
use numasteer_model::status::{ClusterStatus, Status};
use numasteer_model::text::Block;
use serde::{Deserialize, Serialize};

pub const NAME: &str = "activity";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ActivityStatus {
    /// `None` while it is unavailable.
    pub source: Option<Source>,
    /// Why it is not read from the segment.
    pub reason: Option<String>,
}

/// A line only where something is amiss.
pub fn text(status: &Status) -> Vec<Block> {
    let line = |cluster: &ClusterStatus| {
        cluster.engine.pid?;
        let ActivityStatus { source, reason } = cluster.sections.get(NAME)?;
        let state = if source.is_some() { "read by SQL, and less often" } else { "unavailable" };
        let name = (status.clusters.len() > 1).then(|| format!("{}: ", cluster.name));
        let text = format!("{}{state}: {}", name.unwrap_or_default(), reason?);
        Some(Block::Line { label: "Activity", text })
    };
    status.clusters.iter().filter_map(line).collect()
}
