//! Pools that are one last-level cache of a node.
//!
//! The controller names a pool by a `NodeId`. A cache's pool takes a number beyond any node's, and
//! the functions here lead from it to the node that it is part of.

use super::situation::Setting;
use crate::layout::Pool;
use crate::topology::Cache;
use crate::{CpuId, CpuSet, NodeId, NodeSet};

/// Linux numbers its nodes below this.
const FIRST_CACHE: u32 = 1024;
/// In the firmware's units, where 10 is local: nearer than any other node.
const BETWEEN_CACHES: u32 = 11;

/// For a cache's pool, the lowest CPU of that cache.
pub(super) fn first_cpu_of(pool: NodeId) -> Option<CpuId> {
    pool.0.checked_sub(FIRST_CACHE).map(CpuId)
}

impl Setting {
    /// A node with one cache, or with CPUs whose cache is unknown, stays whole.
    pub(crate) fn divide_by(&mut self, caches: &[Cache]) {
        let parts_of = |pool: &Pool| {
            let part = |cache: &Cache| {
                let cpus = cache.cpus.intersection(&pool.cpus);
                let node = NodeId(FIRST_CACHE + cpus.first()?.0);
                Some(Pool { node, cpus, memory_node: pool.memory_node })
            };
            let parts: Vec<Pool> = caches.iter().filter_map(part).collect();
            let covered: CpuSet = parts.iter().flat_map(|part| part.cpus.iter()).collect();
            let counted: usize = parts.iter().map(|part| part.cpus.len()).sum();
            let divides = parts.len() > 1 && covered == pool.cpus && counted == covered.len();
            if divides { parts } else { vec![pool.clone()] }
        };
        self.layout.pools = self.layout.pools.iter().flat_map(parts_of).collect();
        self.layout.pools.sort_by_key(|pool| pool.node);
    }

    pub fn has_cache_pools(&self) -> bool {
        self.layout.pools.last().is_some_and(|pool| first_cpu_of(pool.node).is_some())
    }

    /// The node that a pool is, or is part of.
    pub fn node_of_pool(&self, pool: NodeId) -> NodeId {
        first_cpu_of(pool).and_then(|cpu| self.topology.node_of(cpu)).unwrap_or(pool)
    }

    pub fn nodes_of_pools(&self, pools: &NodeSet) -> NodeSet {
        pools.iter().map(|pool| self.node_of_pool(pool)).collect()
    }

    /// A CPU that is in no pool stands for its node.
    pub fn pool_of_cpu(&self, cpu: CpuId) -> Option<NodeId> {
        let holding = self.layout.pools.iter().find(|pool| pool.cpus.contains(cpu));
        holding.map(|pool| pool.node).or_else(|| self.topology.node_of(cpu))
    }

    pub(crate) fn pools_on(&self, node: NodeId) -> impl Iterator<Item = &Pool> {
        self.layout.pools.iter().filter(move |pool| self.node_of_pool(pool.node) == node)
    }

    /// Between pools or nodes.
    pub(crate) fn distance(&self, from: NodeId, to: NodeId) -> u32 {
        let (here, there) = (self.node_of_pool(from), self.node_of_pool(to));
        match here == there && from != to && from != here && to != there {
            true => BETWEEN_CACHES,
            false => self.topology.distance(here, there),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::Policy;
    use crate::topology::Topology;
    use crate::{Bytes, bounds};

    fn divided(caches: &[&str]) -> Setting {
        let machine = Topology::uniform(2, 4, Bytes::gib(4));
        let (mut setting, _) = bounds::resolve(&Policy::default(), &machine, None).unwrap();
        let cache = |cpus: &&str| Cache { cpus: cpus.parse().unwrap(), size_bytes: None };
        setting.divide_by(&caches.iter().map(cache).collect::<Vec<_>>());
        setting
    }

    fn pools(caches: &[&str]) -> String {
        let setting = divided(caches);
        let show = |pool: &Pool| format!("{}:{}", setting.node_of_pool(pool.node), pool.cpus);
        setting.layout.pools.iter().map(show).collect::<Vec<_>>().join(" ")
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
        assert_eq!([a, NodeId(0), b, c].map(|to| setting.distance(a, to)), [10, 10, 11, 21]);
    }
}
