//! Which of the programs that the policy names are held in a pool, beside their backends.

use std::collections::BTreeMap;

use super::Pins;
use crate::observation::Cluster;
use crate::tunables::TUNABLES;
use crate::{Pid, PoolId};

/// A program whose connections end in several pools has no better place than anywhere.
pub(super) fn pools(cluster: &Cluster, pins: &Pins) -> BTreeMap<Pid, PoolId> {
    let mut counts: BTreeMap<Pid, BTreeMap<Option<PoolId>, f64>> = BTreeMap::new();
    for (backend, &client) in &cluster.client_of {
        let pool = pins.members.get(backend).copied();
        *counts.entry(client).or_default().entry(pool).or_default() += 1.0;
    }
    let home = |(client, by_pool): (Pid, BTreeMap<_, f64>)| {
        let needed = TUNABLES.backends.client_follows * by_pool.values().sum::<f64>();
        Some((client, by_pool.into_iter().find(|(_, count)| *count >= needed)?.0?))
    };
    counts.into_iter().filter_map(home).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_program_follows_its_backends_only_if_they_are_together() {
        let client_of = [(1, 10), (2, 10), (3, 11), (4, 11), (5, 12)];
        let client_of = client_of.map(|(backend, client)| (Pid(backend), Pid(client))).into();
        let members = [(1, 0), (2, 0), (3, 0), (4, 1)].map(|(pid, pool)| (Pid(pid), PoolId(pool)));
        let pins = Pins { members: members.into(), ..Pins::default() };
        let held = pools(&Cluster { client_of, ..Cluster::default() }, &pins);
        assert_eq!(held, [(Pid(10), PoolId(0))].into());
    }
}
