//! Everything that one decision may look at.

use std::time::Duration;

use super::snapshot::{NodeState, Snapshot};
use crate::layout::{Layout, Pool};
use crate::policy::{Assign, PlacementPolicy, PoolsPolicy};
use crate::topology::Topology;
use crate::{Bytes, NodeId, NodeSet};

/// The policy and the machine, which change seldom.
#[derive(Clone, Debug, PartialEq)]
pub struct Setting {
    pub pools: PoolsPolicy,
    pub placement: PlacementPolicy,
    pub layout: Layout,
    pub topology: Topology,
}

pub struct Situation<'a> {
    pub setting: &'a Setting,
    pub snapshot: &'a Snapshot,
    pub now: Duration,
}

impl Setting {
    pub fn pool_nodes(&self) -> NodeSet {
        self.layout.pools.iter().map(|pool| pool.node).collect()
    }

    pub fn pool(&self, node: NodeId) -> Option<&Pool> {
        let pools = &self.layout.pools;
        pools.binary_search_by_key(&node, |pool| pool.node).ok().map(|at| &pools[at])
    }

    /// In CPUs.
    pub(crate) fn capacity(&self, node: NodeId) -> f64 {
        self.pool(node).map_or(0.0, |pool| pool.cpus.len() as f64)
    }

    pub(crate) fn capacity_of(&self, nodes: &NodeSet) -> f64 {
        nodes.iter().map(|node| self.capacity(node)).sum()
    }

    /// The memory that these pools use. Nodes without CPUs serve only all pools together.
    pub(crate) fn memory_of(&self, pools: &NodeSet) -> NodeSet {
        if pools.len() == self.layout.pools.len() {
            return self.layout.memory_nodes.clone();
        }
        pools.iter().filter_map(|node| self.pool(node)).map(|pool| pool.memory_node).collect()
    }

    /// Whether the operator has said how backends are to be divided.
    pub(super) fn directed(&self) -> bool {
        self.pools.assign != Assign::Auto
            || !self.pools.rules.is_empty()
            || self.pools.pooler.is_some()
    }

    pub(crate) fn time_to_move(&self, bytes: Bytes) -> Duration {
        Duration::from_secs(bytes.0 / self.placement.move_budget.0.0.max(1))
    }
}

impl Situation<'_> {
    pub fn node(&self, node: NodeId) -> NodeState {
        self.snapshot.nodes.get(&node).copied().unwrap_or_default()
    }

    /// The most of the segment that a node could hold.
    pub fn space_on(&self, memory_node: NodeId) -> Bytes {
        let state = self.node(memory_node);
        state.room + state.segment_bytes
    }
}
