//! Names for a cluster's pools of CPUs.

use std::fmt;

use crate::idset::{Id, IdSet};
use crate::{CpuId, CpuSet, NodeId, NodeSet};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum PoolId {
    Node(NodeId),
    /// One last-level cache of a node, by the lowest of the pool's CPUs.
    Cache(CpuId),
}

pub type PoolSet = IdSet<PoolId>;

impl Id for PoolId {}

impl From<&NodeSet> for PoolSet {
    fn from(nodes: &NodeSet) -> Self {
        nodes.iter().map(PoolId::Node).collect()
    }
}

/// "nodes 0-1", or "the cache of CPU 8".
impl fmt::Display for PoolSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (mut nodes, mut cpus) = (NodeSet::new(), CpuSet::new());
        for pool in self.iter() {
            match pool {
                PoolId::Node(node) => nodes.insert(node),
                PoolId::Cache(cpu) => cpus.insert(cpu),
            };
        }
        let nodes_in_words = format!("node{} {nodes}", if nodes.len() == 1 { "" } else { "s" });
        let caches = match cpus.len() {
            0 => return f.write_str(&nodes_in_words),
            1 => format!("the cache of CPU {cpus}"),
            _ => format!("the caches of CPUs {cpus}"),
        };
        if nodes.is_empty() {
            f.write_str(&caches)
        } else {
            write!(f, "{nodes_in_words} and {caches}")
        }
    }
}
