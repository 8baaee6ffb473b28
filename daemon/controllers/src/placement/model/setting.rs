//! A cluster's policy on the machine that it may use. Both change seldom.

use std::time::Duration;

use crate::layout::{self, Layout};
use crate::policy::{Assign, ClusterPolicy, PlacementPolicy, PoolsPolicy};
use crate::topology::{Cache, Topology};
use crate::{Bytes, CpuId, CpuSet, NodeId, NodeSet, PoolId, PoolSet};

/// In the firmware's units, where 10 is local: nearer than any other node.
const BETWEEN_CACHES: u32 = 11;

#[derive(Clone, Debug, PartialEq)]
pub struct Setting {
    pub pool_policy: PoolsPolicy,
    pub placement: PlacementPolicy,
    pub layout: Layout,
    /// The layout's nodes, or their caches, ordered by id.
    pub pools: Vec<Pool>,
    pub topology: Topology,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Pool {
    pub id: PoolId,
    /// The node that it is, or is part of.
    pub node: NodeId,
    pub cpus: CpuSet,
    /// The nearest node that may hold the segment.
    pub memory_node: NodeId,
}

impl Setting {
    pub fn new(policy: &ClusterPolicy, layout: Layout, topology: Topology) -> Self {
        let pool = |&layout::Pool { node, ref cpus, memory_node }| Pool {
            id: PoolId::Node(node),
            node,
            cpus: cpus.clone(),
            memory_node,
        };
        Self {
            pool_policy: policy.pools.clone(),
            placement: policy.placement.clone(),
            pools: layout.pools.iter().map(pool).collect(),
            layout,
            topology,
        }
    }

    /// A node with one cache, or with CPUs whose cache is unknown, stays whole.
    pub(crate) fn divide_by(&mut self, caches: &[Cache]) {
        let parts_of = |pool: &Pool| {
            let part = |cache: &Cache| {
                let cpus = cache.cpus.intersection(&pool.cpus);
                Some(Pool { id: PoolId::Cache(cpus.first()?), cpus, ..*pool })
            };
            let parts: Vec<Pool> = caches.iter().filter_map(part).collect();
            let covered: CpuSet = parts.iter().flat_map(|part| part.cpus.iter()).collect();
            let counted: usize = parts.iter().map(|part| part.cpus.len()).sum();
            let divides = parts.len() > 1 && covered == pool.cpus && counted == covered.len();
            if divides { parts } else { vec![pool.clone()] }
        };
        self.pools = self.pools.iter().flat_map(parts_of).collect();
        self.pools.sort_by_key(|pool| pool.id);
    }

    pub fn has_cache_pools(&self) -> bool {
        self.pools.iter().any(|pool| matches!(pool.id, PoolId::Cache(_)))
    }

    pub fn all_pools(&self) -> PoolSet {
        self.pools.iter().map(|pool| pool.id).collect()
    }

    pub fn pool(&self, id: PoolId) -> Option<&Pool> {
        self.pools.binary_search_by_key(&id, |pool| pool.id).ok().map(|at| &self.pools[at])
    }

    pub(crate) fn pools_on(&self, node: NodeId) -> impl Iterator<Item = &Pool> {
        self.pools.iter().filter(move |pool| pool.node == node)
    }

    /// A CPU that is in no pool stands for its node.
    pub fn pool_of_cpu(&self, cpu: CpuId) -> Option<PoolId> {
        let holding = self.pools.iter().find(|pool| pool.cpus.contains(cpu));
        holding.map(|pool| pool.id).or_else(|| self.topology.node_of(cpu).map(PoolId::Node))
    }

    /// Cache ids come from this setting alone, so their CPUs are in its topology.
    pub(crate) fn node_of_pool(&self, pool: PoolId) -> NodeId {
        match pool {
            PoolId::Node(node) => node,
            PoolId::Cache(cpu) => self.topology.node_of(cpu).unwrap_or(self.pools[0].node),
        }
    }

    pub fn nodes_of_pools(&self, pools: &PoolSet) -> NodeSet {
        pools.iter().map(|pool| self.node_of_pool(pool)).collect()
    }

    pub(crate) fn memory_node(&self, pool: PoolId) -> NodeId {
        self.pool(pool).map_or_else(|| self.node_of_pool(pool), |pool| pool.memory_node)
    }

    /// The memory that these pools use. Nodes without CPUs serve only all pools together.
    pub(crate) fn memory_of(&self, pools: &PoolSet) -> NodeSet {
        if pools.len() == self.pools.len() {
            return self.layout.memory_nodes.clone();
        }
        pools.iter().filter_map(|id| self.pool(id)).map(|pool| pool.memory_node).collect()
    }

    pub(crate) fn distance(&self, from: PoolId, to: PoolId) -> u32 {
        let (here, there) = (self.node_of_pool(from), self.node_of_pool(to));
        match (from, to) {
            (PoolId::Cache(a), PoolId::Cache(b)) if a != b && here == there => BETWEEN_CACHES,
            _ => self.topology.distance(here, there),
        }
    }

    /// In CPUs.
    pub(crate) fn capacity(&self, pool: PoolId) -> f64 {
        self.pool(pool).map_or(0.0, |pool| pool.cpus.len() as f64)
    }

    pub(crate) fn capacity_of(&self, pools: &PoolSet) -> f64 {
        pools.iter().map(|pool| self.capacity(pool)).sum()
    }

    /// Whether the operator has said how backends are to be divided.
    pub(super) fn directed(&self) -> bool {
        let PoolsPolicy { assign, rules, pooler, .. } = &self.pool_policy;
        *assign != Assign::Auto || !rules.is_empty() || pooler.is_some()
    }

    pub(crate) fn time_to_move(&self, bytes: Bytes) -> Duration {
        Duration::from_secs(bytes.0 / self.placement.move_budget.0.0.max(1))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn divided(caches: &[&str]) -> Setting {
        let (policy, machine) = (ClusterPolicy::default(), Topology::uniform(2, 4, Bytes::gib(4)));
        let mut setting =
            Setting::new(&policy, Layout::resolve(&policy, &machine).unwrap(), machine);
        let cache = |cpus: &&str| Cache { cpus: cpus.parse().unwrap(), size_bytes: None };
        setting.divide_by(&caches.iter().map(cache).collect::<Vec<_>>());
        setting
    }

    fn pools(caches: &[&str]) -> String {
        let show = |pool: &Pool| format!("{}:{}", pool.node, pool.cpus);
        divided(caches).pools.iter().map(show).collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn only_a_node_that_its_caches_divide_is_divided() {
        assert_eq!(pools(&["0-1", "2-3", "4-5", "6-7"]), "0:0-1 0:2-3 1:4-5 1:6-7");
        assert_eq!(pools(&["0-3", "4,6", "5,7"]), "0:0-3 1:4,6 1:5,7");
        for whole in [&["0-7"][..], &[], &["0", "1"], &["0-2", "2-3"]] {
            assert_eq!(pools(whole), "0:0-3 1:4-7");
        }
    }

    #[test]
    fn a_cache_is_nearer_to_its_neighbour_than_to_another_node() {
        let setting = divided(&["0-1", "2-3", "4-5", "6-7"]);
        let [a, b, c] = [0, 2, 4].map(|cpu| setting.pool_of_cpu(CpuId(cpu)).unwrap());
        let own_node = PoolId::Node(NodeId(0));
        assert_eq!([a, own_node, b, c].map(|to| setting.distance(a, to)), [10, 10, 11, 21]);
    }
}
