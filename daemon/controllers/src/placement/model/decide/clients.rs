//! Which of the programs that the policy names are held on the CPUs of their backends.

use std::collections::BTreeMap;

use super::Pins;
use crate::observation::Cluster;
use crate::tunables::TUNABLES;
use crate::{CpuSet, Pid};

/// A program whose connections end in several pools has no better place than anywhere.
pub(super) fn cpus(cluster: &Cluster, pins: &Pins) -> BTreeMap<Pid, CpuSet> {
    let mut counts: BTreeMap<Pid, BTreeMap<Option<&CpuSet>, f64>> = BTreeMap::new();
    for (backend, &client) in &cluster.client_of {
        let pool = pins.members.get(backend).and_then(|pool| pins.pools.get(pool));
        // A server that is held to one node, as a standby is, has no pools within it.
        let cpus = pool.map(|pool| &*pool.cpus).or(pins.limit.as_ref());
        *counts.entry(client).or_default().entry(cpus).or_default() += 1.0;
    }
    let home = |(client, by_cpus): (Pid, BTreeMap<Option<&CpuSet>, f64>)| {
        let needed = TUNABLES.backends.client_follows * by_cpus.values().sum::<f64>();
        Some((client, by_cpus.into_iter().find(|(_, count)| *count >= needed)?.0?.clone()))
    };
    counts.into_iter().filter_map(home).collect()
}

#[cfg(test)]
mod tests {
    use super::super::PinnedPool;
    use super::*;
    use crate::{CpuId, NodeId, PoolId};

    #[test]
    fn a_program_follows_its_backends_only_if_they_are_together() {
        let client_of = [(1, 10), (2, 10), (3, 11), (4, 11), (5, 12)];
        let client_of = client_of.map(|(backend, client)| (Pid(backend), Pid(client))).into();
        let cluster = Cluster { client_of, ..Cluster::default() };
        let only = |cpu| CpuSet::single(CpuId(cpu));
        let pools = [0, 1].map(|it| {
            (PoolId::Node(NodeId(it)), PinnedPool { cpus: only(it).into(), memory: NodeId(0) })
        });
        let members = [(1, 0), (2, 0), (3, 0), (4, 1)]
            .map(|(pid, pool)| (Pid(pid), PoolId::Node(NodeId(pool))));
        let pins = Pins { limit: None, pools: pools.into(), members: members.into() };
        assert_eq!(cpus(&cluster, &pins), [(Pid(10), only(0))].into());
        let standby = Pins { limit: Some(only(1)), ..Pins::default() };
        assert_eq!(cpus(&cluster, &standby), [10, 11, 12].map(|it| (Pid(it), only(1))).into());
    }
}
