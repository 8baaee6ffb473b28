//! A policy's `pools` and `placement`, resolved against one machine.

use serde::{Deserialize, Serialize};

use crate::{CpuSet, NodeId, NodeSet};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Layout {
    /// In node order; never empty once resolved.
    pub pools: Vec<Pool>,
    /// What the postmaster and its helpers may use: every pool's CPUs.
    pub engine_cpus: CpuSet,
    /// Whether the policy keeps the engine off some CPUs that it could otherwise use.
    pub limits_cpus: bool,
    /// The nodes that may hold the shared segment.
    pub memory_nodes: NodeSet,
    /// Why backends must not be pinned on this machine, if so.
    pub no_pinning: Option<String>,
}

/// One node's share of the engine's CPUs.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Pool {
    pub node: NodeId,
    pub cpus: CpuSet,
    /// The nearest of the layout's `memory_nodes`: the pool's own node, where that has memory.
    pub memory_node: NodeId,
}
