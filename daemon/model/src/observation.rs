//! One second of the host and of every cluster on it: all that a decision may depend on.
//!
//! It holds no table data. It can be saved, so any decision can be made again elsewhere.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::bounds::Bounds;
use crate::ids::Oid;
use crate::packets::SteeringState;
use crate::placement::{Backend, Connection, Subject, Touch};
use crate::topology::{Cache, Topology};
use crate::{Bytes, ClusterName, CpuId, CpuSet, NodeId, NodeSet, Pid};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Observation {
    /// The time since any fixed moment. It never goes back.
    pub at: Duration,
    pub unix_time: u64,
    pub host: Host,
    /// Those that run.
    pub clusters: BTreeMap<ClusterName, Cluster>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Host {
    pub topology: Arc<Topology>,
    pub caches: Arc<[Cache]>,
    /// The share of the last interval that each CPU idled.
    pub idle: BTreeMap<CpuId, f64>,
    /// Memory that may still be moved to each node.
    pub room: BTreeMap<NodeId, Bytes>,
    pub is_short_of_memory: bool,
    /// The nodes to which the daemon's own cpuset lets it move pages.
    pub reachable_memory: Option<NodeSet>,
    #[serde(default, skip_serializing_if = "SteeringState::is_off")]
    pub packet_steering: SteeringState,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Cluster {
    pub is_paused: bool,
    pub bounds: Bounds,
    /// The backends whose CPUs the operator has set.
    pub by_hand: BTreeMap<Pid, CpuSet>,
    /// Client backends and parallel workers that are at least a second old, in pid order.
    pub backends: Vec<Backend>,
    /// CPUs' worth of time used by backends that ended too young to be placed.
    pub transient_load: f64,
    /// The samples since the last observation.
    pub touches: Vec<Touch>,
    pub segment_bytes: Bytes,
    /// Where the segment's pages are.
    pub segment_on: BTreeMap<NodeId, Bytes>,
    /// False where they cannot be found, or the operator's memory policy cannot be read.
    pub can_move_pages: bool,
    /// Whether they are where the last decision wanted them.
    pub is_settled: bool,
    /// What a few buffers drawn at random hold.
    pub census: Vec<Option<Subject>>,
    pub databases: BTreeMap<Oid, String>,
    pub remote_share: Option<f64>,
    pub tps: Option<f64>,
    /// Which of the segment's named regions holds the WAL buffers.
    #[serde(default)]
    pub wal_region: Option<usize>,
    /// Whether many blocks are copied from files, because the buffers do not hold them.
    #[serde(default)]
    pub reads_files: bool,
    /// The WAL writer and the checkpointer.
    #[serde(default)]
    pub wal_helpers: Vec<Pid>,
    /// For each backend that serves a program of `pools.clients`, that program's process.
    #[serde(default)]
    pub client_of: BTreeMap<Pid, Pid>,
    /// Whether we have just launched it, and do not yet call it running.
    #[serde(default)]
    pub is_starting: bool,
    /// Whether it is an ordinary user's server that root has not vouched for.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_stranger: bool,
    /// The busy backends with clients on other hosts that were looked at since the last observation.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub connections: BTreeMap<Pid, Connection>,
    /// The share of the poolers' connections from other hosts whose packets arrive on another node.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub poolers_away: Option<f64>,
    /// Blocks that backends ask for in a second.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub blocks: Option<f64>,
    /// Those of them in which a row is changed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub changed_blocks: Option<f64>,
}

impl Host {
    /// CPUs' worth of idle time among `cpus`; `None` until there are two readings.
    pub fn idle_among(&self, cpus: &CpuSet) -> Option<f64> {
        cpus.iter().map(|cpu| self.idle.get(&cpu)).sum()
    }

    pub fn room_on(&self, node: NodeId) -> Bytes {
        self.room.get(&node).copied().unwrap_or_default()
    }
}

impl Cluster {
    /// The CPUs that it would use if it never had to wait.
    pub fn demand(&self) -> f64 {
        self.backends.iter().map(|backend| backend.load.demand()).sum::<f64>() + self.transient_load
    }

    /// The part of the demand that got a CPU.
    pub fn running(&self) -> f64 {
        self.backends.iter().map(|backend| backend.load.running).sum::<f64>() + self.transient_load
    }

    pub fn bytes_on(&self, node: NodeId) -> Bytes {
        self.segment_on.get(&node).copied().unwrap_or_default()
    }
}
