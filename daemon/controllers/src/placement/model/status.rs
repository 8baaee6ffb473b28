//! What `status` says of backends, pools and pages.

use serde::{Deserialize, Serialize};

use super::keys::Strategy;
use crate::{Bytes, CpuSet, NodeId, NodeSet, Pid};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct PlacementStatus {
    pub strategy: Strategy,
    pub shape: Shape,
    /// Why this shape.
    pub reason: String,
    /// The nodes in use for the segment.
    pub nodes: NodeSet,
    pub pinning: Pinning,
    /// Whether the last whole pass over the segment found nothing left to move.
    pub settled: bool,
    pub batches: BatchStatus,
    pub sampling: Pace,
    /// Of the busy backends with clients on other hosts, the share that last ran on another node,
    /// or under `pools.by: cache` in another cache, than their last packet was taken in on.
    pub away_from_packets_share: Option<f64>,
    /// Why that is unavailable.
    pub away_from_packets_reason: Option<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Shape {
    /// Pages stay where the kernel put them.
    #[default]
    Unmanaged,
    Interleaved,
    Confined,
    Partitioned,
    /// Each backend is held where its packets arrive, and pages stay.
    WithPackets,
}

/// How often accesses are sampled.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Pace {
    /// The server is idle, or cannot be sampled.
    #[default]
    Off,
    /// Nothing has changed lately.
    Resting,
    Full,
}

/// How backends are held in their pools.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Pinning {
    #[default]
    None,
    Cpuset,
    Affinity,
}

/// Timings of page move batches. No call is made that is expected to end past the cap.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct BatchStatus {
    pub count: u64,
    pub cap_ms: f64,
    pub longest_ms: Option<f64>,
    /// The most pages that one batch finished after its cap.
    pub most_pages_past_cap: u64,
    /// The longest call that moved a single page.
    pub longest_page_ms: Option<f64>,
    /// Pages that the kernel refused to move; they are tried again later.
    pub failed_pages: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct NodeStatus {
    pub id: NodeId,
    pub cpus: CpuSet,
    /// The share of the node's CPU time in use, by any process.
    pub busy: Option<f64>,
    pub memory_bytes: Bytes,
    pub free_bytes: Option<Bytes>,
    /// How much of the shared segment lives here.
    pub segment_bytes: Option<Bytes>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PoolStatus {
    pub node: NodeId,
    pub cpus: CpuSet,
    /// Backends that the kernel confirms are held in this pool, and those in no pool that last
    /// ran on its node.
    pub pids: Vec<Pid>,
    /// CPUs' worth of time that they ran.
    pub running: Option<f64>,
    /// CPUs' worth of time that they waited to run.
    pub waiting: Option<f64>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SegmentStatus {
    pub size_bytes: Bytes,
    pub page_size_bytes: Bytes,
    pub huge_pages: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Access {
    pub cpu_node: NodeId,
    pub memory_node: NodeId,
    pub share: f64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RelationStatus {
    pub database: Option<String>,
    /// `schema.name`, or a file number or address range where the name is not to be had.
    pub name: String,
    /// Its share of the buffer accesses.
    pub share: f64,
    pub remote_share: f64,
    /// Where its buffers are being gathered; `None` while they stay spread.
    pub node: Option<NodeId>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RegionStatus {
    pub name: String,
    /// Its share of all accesses to the segment.
    pub share: f64,
    pub remote_share: f64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TenantStatus {
    pub name: String,
    /// Where its backends are held; empty while they run anywhere.
    pub nodes: NodeSet,
    pub backends: usize,
    /// CPUs' worth of time that it ran.
    pub running: f64,
    /// The port of the pooler on its node.
    pub best_port: Option<u16>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ClientStatus {
    pub pid: Pid,
    pub program: String,
    pub cpus: CpuSet,
}
