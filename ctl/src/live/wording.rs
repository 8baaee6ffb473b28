//! Phrases and figures that `status`, `top` and `history` share.

use numasteer_model::policy::{EngineMode, Strategy};
use numasteer_model::status::{
    ClusterStatus, EngineState, EngineStatus, NodeStatus, Pinning, PoolStatus, RelationStatus,
    Shape, Status,
};
use numasteer_model::text::{Block, known, percent};
use numasteer_model::{NodeId, NodeSet};

use crate::output::Table;
use crate::wrap;

pub const REMOTE_CAVEAT: &str = "estimates time spent on pages, not DRAM traffic";

pub fn unavailable(reason: Option<&str>) -> String {
    reason.map_or_else(|| "unavailable".into(), |reason| format!("unavailable: {reason}"))
}

/// With one node and one cache nothing is remote, and no page has anywhere to move.
pub fn is_uniform(cluster: &ClusterStatus) -> bool {
    cluster.nodes.len() == 1 && cluster.pools.len() <= 1
}

pub fn pending_restart(keys: &[String]) -> Option<String> {
    (!keys.is_empty())
        .then(|| format!("waiting for `numasteerctl engine restart`: {}", keys.join(", ")))
}

pub fn engine(engine: &EngineStatus) -> String {
    let state = match engine.state {
        EngineState::None => return "none in the policy".into(),
        EngineState::Stopped => "stopped",
        EngineState::Starting => "starting",
        EngineState::Prewarming => "prewarming",
        EngineState::Running => "running",
        EngineState::Stopping => "stopping",
        EngineState::Failed => "failed",
    };
    let mode = if engine.mode == EngineMode::Attach { "attach" } else { "launch" };
    let facts = [
        Some(format!("{state} ({mode} mode)")),
        engine.major_version.map(|major| format!("PostgreSQL {major}")),
        engine.pid.map(|pid| format!("pid {pid}")),
        engine.port.map(|port| format!("port {port}")),
        (engine.restarts > 0).then(|| format!("restarts {}", engine.restarts)),
    ];
    facts.into_iter().flatten().collect::<Vec<_>>().join(", ")
}

pub fn placement(status: &Status) -> String {
    if status.first().paused {
        return "paused until `numasteerctl resume`".into();
    }
    let placement = &status.first().placement;
    if placement.strategy == Strategy::Off {
        return "off: the policy moves no page".into();
    }
    let nodes = nodes(&placement.nodes);
    let progress = if placement.settled { "settled" } else { "settling" };
    let shape = match placement.shape {
        Shape::Unmanaged => "none".into(),
        Shape::Interleaved => format!("interleaved over {nodes}, {progress}"),
        Shape::Confined => format!("confined to {nodes}, {progress}"),
        Shape::Partitioned => format!("partitioned over {nodes}, {progress}"),
        Shape::WithPackets => "backends are with their packets".into(),
    };
    if placement.reason.is_empty() { shape } else { format!("{shape}: {}", placement.reason) }
}

/// What the backends that are counted under each node are; nothing while none is observed.
pub fn backends(cluster: &ClusterStatus) -> Option<&'static str> {
    let is_counted = cluster.pools.iter().any(|pool| !pool.pids.is_empty());
    match cluster.placement.pinning {
        Pinning::None if is_counted => {
            Some("not pinned; each counts on the node where it last ran")
        }
        Pinning::None => {
            cluster.pools.iter().any(|it| it.running.is_some()).then_some("not pinned")
        }
        Pinning::Cpuset | Pinning::Affinity => Some("only those held on a node are counted"),
    }
}

/// A node comes once for each of its pools, or once with none.
pub fn nodes_with_pools(
    cluster: &ClusterStatus,
) -> impl Iterator<Item = (&NodeStatus, Option<&PoolStatus>)> {
    cluster.nodes.iter().flat_map(|node| {
        let mut pools = cluster.pools.iter().filter(|pool| pool.node == node.id);
        std::iter::once(pools.next()).chain(pools.map(Some)).map(move |pool| (node, pool))
    })
}

/// Unknown, not 0, while the backends are not observed.
pub fn backends_in(pool: Option<&PoolStatus>) -> String {
    known(pool.filter(|pool| pool.running.is_some()), |pool| pool.pids.len().to_string())
}

/// The floor, unless the share is down to it. The two are estimated apart, and may cross.
pub fn floor_below_share(cluster: &ClusterStatus) -> Option<f64> {
    let (floor, share) = cluster.remote_share_floor.zip(cluster.remote_share)?;
    (floor < share && percent(floor) != percent(share)).then_some(floor)
}

/// A controller's part of `status`.
pub fn blocks(blocks: &[Block]) -> String {
    let text = |block: &Block| match block {
        Block::Line { label, text } => labelled(label, text),
        Block::Table { headings, rows } => {
            let mut table = Table::new(headings.iter().copied());
            rows.iter().for_each(|row| table.row(row.clone()));
            table.to_string()
        }
    };
    blocks.iter().map(text).collect()
}

/// Nothing if there are no rows.
pub fn table<const N: usize>(
    headings: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> Option<String> {
    let mut rows = rows.into_iter().peekable();
    rows.peek()?;
    let mut table = Table::new(headings);
    rows.for_each(|row| table.row(row));
    Some(table.to_string())
}

fn nodes(set: &NodeSet) -> String {
    format!("{} {set}", if set.len() == 1 { "node" } else { "nodes" })
}

pub fn relation(relation: &RelationStatus) -> String {
    match &relation.database {
        Some(database) => format!("{database}/{}", relation.name),
        None => relation.name.clone(),
    }
}

pub fn relation_home(relation: &RelationStatus) -> String {
    relation.node.map_or_else(|| "spread".into(), |node| node.to_string())
}

/// The share of buffer accesses between two nodes; `None` while nothing is measured.
pub fn access(cluster: &ClusterStatus, from: NodeId, to: NodeId) -> Option<f64> {
    let pair = cluster.accesses.iter().find(|pair| (pair.cpu_node, pair.memory_node) == (from, to));
    cluster.remote_share.map(|_| pair.map_or(0.0, |pair| pair.share))
}

/// Nodes that hold none of the segment and run nothing, such as GPUs, would only add noise.
pub fn nodes_in_use(cluster: &ClusterStatus) -> Vec<NodeId> {
    let accessed = |id| cluster.accesses.iter().any(|pair| pair.memory_node == id);
    let used = cluster.nodes.iter().filter(|node| !node.cpus.is_empty() || accessed(node.id));
    used.map(|node| node.id).collect()
}

/// A label, and printable text that wraps beside it within 80 columns.
pub fn labelled(label: &str, text: &str) -> String {
    wrap::beside(&format!("{label:11}"), text, 80)
}
