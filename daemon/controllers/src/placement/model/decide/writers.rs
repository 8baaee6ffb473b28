//! Where the WAL belongs: on the node of the backends that write it, if they have only one.

use std::collections::BTreeMap;

use crate::observation::Cluster;
use crate::placement::{Plan, Target};
use crate::tunables::TUNABLES;
use crate::{Pid, PoolId};

#[derive(Default)]
pub(super) struct Writers {
    /// Recent samples in the WAL's part of the segment, by the backend's pool, if it has one.
    samples: BTreeMap<Option<PoolId>, f64>,
    pool: Option<PoolId>,
}

impl Writers {
    /// The pool that has nearly all of the writing. It keeps the WAL until others write too.
    pub fn pool(&mut self, cluster: &Cluster, plan: &Plan) -> Option<PoolId> {
        let tunables = &TUNABLES.writers;
        let wal = cluster.wal_region.map(|region| Target::Shared(Some(region)));
        let pool_of = |pid: Pid| plan.pools.get(&pid).copied();
        for touch in cluster.touches.iter().filter(|touch| Some(touch.target) == wal) {
            self.samples.values_mut().for_each(|count| *count *= tunables.fading);
            *self.samples.entry(pool_of(touch.pid)).or_default() += 1.0;
        }
        let all: f64 = self.samples.values().sum();
        let has =
            |pool, share: f64| self.samples.get(&Some(pool)).is_some_and(|it| *it >= share * all);
        let is_used = |pool| plan.pools.values().any(|used| *used == pool);
        let mut pools = self.samples.keys().flatten().copied();
        let earns = |&pool: &PoolId| all >= tunables.samples && has(pool, tunables.share.0);
        let kept = self.pool.filter(|&pool| has(pool, tunables.share.1));
        self.pool = kept.or_else(|| pools.find(earns)).filter(|&pool| is_used(pool));
        self.pool
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::NodeId;
    use crate::placement::Touch;

    #[test]
    fn the_wal_follows_writers_that_share_a_pool_and_no_others() {
        let pools = [(Pid(1), PoolId::Node(NodeId(0))), (Pid(2), PoolId::Node(NodeId(1)))].into();
        let (mut writers, plan) = (Writers::default(), Plan { pools, ..Plan::default() });
        let mut after = |pids: &[u32], count: usize| {
            let touch = |&pid: &u32| Touch {
                pid: Pid(pid),
                cpu_node: NodeId(0),
                memory_node: NodeId(0),
                target: Target::Shared(Some(7)),
            };
            let touches = pids.iter().cycle().take(count).map(touch).collect();
            writers.pool(&Cluster { touches, wal_region: Some(7), ..Cluster::default() }, &plan)
        };
        assert_eq!(
            [after(&[2], 5), after(&[2], 50), after(&[], 0)],
            [None, Some(PoolId::Node(NodeId(1))), Some(PoolId::Node(NodeId(1)))]
        );
        assert_eq!(
            [after(&[1, 2], 100), after(&[3], 200), after(&[1], 200)],
            [None, None, Some(PoolId::Node(NodeId(0)))]
        );
    }
}
