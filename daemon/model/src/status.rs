//! What the daemon reports about the engine and its placement.
//!
//! A figure that is unknown is `None`, with its reason beside it; it is never zero.
//! Shares run from 0 to 1. Names come from users: escape them where they are shown.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::policy::{EngineMode, Strategy};
use crate::poolers::PoolerStatus;
use crate::{Bytes, CpuSet, NodeId, NodeSet, Pid};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Report {
    pub engine: EngineStatus,
    pub placement: PlacementStatus,
    pub nodes: Vec<NodeStatus>,
    pub pools: Vec<PoolStatus>,
    pub poolers: Vec<PoolerStatus>,
    pub segment: Option<SegmentStatus>,
    /// Shared and private memory that the kernel confirmed moving since the daemon started.
    pub moved_bytes: Bytes,
    /// Of the sampled time on buffer pages, the share spent on another node's memory.
    pub remote_share: Option<f64>,
    /// The same for the whole segment, with the structures that every backend shares.
    pub remote_share_all: Option<f64>,
    /// Why `remote_share` is unavailable.
    pub remote_share_reason: Option<String>,
    /// The lowest `remote_share` that moving pages can reach with the backends where they are.
    pub remote_share_floor: Option<f64>,
    /// What holds the floor up, or why it is unavailable.
    pub remote_share_floor_reason: Option<String>,
    /// Of a sample of the backends' private pages, the share on the node that they run on.
    pub private_local_share: Option<f64>,
    pub private_local_share_reason: Option<String>,
    /// Buffer accesses from node to node. A pair that is absent had no samples.
    pub accesses: Vec<Access>,
    /// The hottest first; a bounded list.
    pub relations: Vec<RelationStatus>,
    /// Shared structures by their `pg_shmem_allocations` name, the hottest first.
    pub regions: Vec<RegionStatus>,
    /// Groups of backends that are placed together, the busiest first; a bounded list.
    pub tenants: Vec<TenantStatus>,
    /// What numasteer could not do here, and why.
    pub limitations: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct EngineStatus {
    pub mode: EngineMode,
    pub state: EngineState,
    /// Why the engine is in this state, where that needs saying.
    pub detail: Option<String>,
    pub pid: Option<Pid>,
    pub major_version: Option<u32>,
    pub data_dir: Option<PathBuf>,
    pub bin_dir: Option<PathBuf>,
    pub user: Option<String>,
    pub socket_dir: Option<PathBuf>,
    pub port: Option<u16>,
    /// Times that the daemon restarted a launched engine after it died.
    pub restarts: u32,
    /// Policy keys that differ from what the server was launched with.
    pub pending_restart: Vec<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum EngineState {
    /// The policy names no engine.
    #[default]
    None,
    Stopped,
    Starting,
    Prewarming,
    /// It takes connections and is prewarmed.
    Running,
    Stopping,
    /// It did not start, or died; another try follows.
    Failed,
}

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

/// One entry of `history`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Decision {
    pub unix_time: u64,
    pub action: String,
    pub reason: String,
    pub before: Measures,
    /// Filled in once the change has had time to show.
    pub after: Option<Measures>,
    /// Whether the guard took it back.
    pub undone: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Measures {
    pub remote_share: Option<f64>,
    /// Transactions a second, from the server's own statistics.
    pub tps: Option<f64>,
    /// CPUs' worth of time that backends waited to run.
    pub cpu_wait: Option<f64>,
}

/// What the host must provide for the engine that a policy describes.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct EngineNeeds {
    pub data_dir: Option<PathBuf>,
    /// The size of the shared segment at the next start, as PostgreSQL itself gives it.
    pub segment_bytes: Option<Bytes>,
    /// Why `segment_bytes` is unavailable.
    pub reason: Option<String>,
    /// The segment of the server that runs now, if one does.
    pub running: Option<SegmentStatus>,
}
