//! Which parallel workers join their leader's pool: only a team that has a CPU each there.
//!
//! Workers start on any node, and want a whole CPU from their first moment. Holding them in a pool
//! that is too small would queue them until it widens, which takes longer than many queries.

use std::collections::BTreeMap;

use super::samples::Backend;
use super::setting::Setting;
use crate::tunables::TUNABLES;
use crate::{Pid, PoolId};

/// The workers that go with their leaders, whose pools are in `pools`.
pub fn workers(
    setting: &Setting,
    backends: &[Backend],
    pools: &BTreeMap<Pid, PoolId>,
) -> Vec<(Pid, PoolId)> {
    let mut teams: BTreeMap<Pid, Vec<Pid>> = BTreeMap::new();
    for (leader, worker) in backends.iter().filter_map(|one| Some((one.leader?, one.pid))) {
        teams.entry(leader).or_default().push(worker);
    }
    let mut taken: BTreeMap<PoolId, f64> = BTreeMap::new();
    for backend in backends.iter().filter(|_| !teams.is_empty()) {
        if let Some(&pool) = pools.get(&backend.pid) {
            let leads = teams.contains_key(&backend.pid);
            *taken.entry(pool).or_default() += if leads { 1.0 } else { backend.load.demand() };
        }
    }
    let mut joining = Vec::new();
    for (leader, team) in teams {
        let Some(&pool) = pools.get(&leader) else { continue };
        let taken = taken.entry(pool).or_default();
        if *taken + team.len() as f64 <= setting.capacity(pool) + TUNABLES.parallel.slack {
            *taken += team.len() as f64;
            joining.extend(team.into_iter().map(|worker| (worker, pool)));
        }
    }
    joining
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::placement::{Identity, Load};
    use crate::policy::ClusterPolicy;
    use crate::topology::Topology;
    use crate::{Bytes, bounds};

    /// How many of a leader's workers join it in a pool of 4 CPUs, beside one other backend.
    fn joining(team: u32, other_load: f64) -> usize {
        let machine = Topology::uniform(2, 4, Bytes::gib(4));
        let (setting, _) = bounds::resolve(&ClusterPolicy::default(), &machine, None).unwrap();
        let backend = |pid, leader, running| Backend {
            pid: Pid(pid),
            identity: Identity::default(),
            leader,
            pooler: None,
            born_on: None,
            load: Load { running, waiting: 0.0 },
        };
        let mut backends = vec![backend(1, None, 0.0), backend(2, None, other_load)];
        backends.extend((0..team).map(|worker| backend(10 + worker, Some(Pid(1)), 0.0)));
        let pools = [1, 2].map(|pid| (Pid(pid), setting.pools[0].id)).into();
        workers(&setting, &backends, &pools).len()
    }

    #[test]
    fn a_team_joins_its_leader_only_with_a_cpu_each() {
        assert_eq!([joining(3, 0.0), joining(4, 0.0)], [3, 0]);
        assert_eq!([joining(2, 0.9), joining(3, 0.9)], [2, 0]);
    }
}
