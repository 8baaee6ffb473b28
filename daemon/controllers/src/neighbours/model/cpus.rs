//! The CPUs that a neighbour's `nodes` stand for.

use super::Neighbour;
use crate::CpuSet;
use crate::policy::{Policy, Result};
use crate::topology::Topology;

impl Policy {
    /// Each neighbour, with the CPUs of its `nodes`.
    pub fn neighbours_on(&self, topology: &Topology) -> Result<Vec<(Neighbour, Option<CpuSet>)>> {
        let resolve = |(at, neighbour): (usize, &Neighbour)| {
            let add = |cpus: CpuSet, id| match topology.node(id).filter(|it| !it.cpus.is_empty()) {
                Some(node) => Ok(cpus.union(&node.cpus)),
                None => Err(self.defaults.origins.error(
                    &format!("neighbours.{at}"),
                    format!("this host has no CPU on node {id}"),
                )),
            };
            let cpus = neighbour.nodes.as_ref().map(|it| it.iter().try_fold(CpuSet::new(), add));
            Ok((neighbour.clone(), cpus.transpose()?))
        };
        self.neighbours.iter().enumerate().map(resolve).collect()
    }
}
