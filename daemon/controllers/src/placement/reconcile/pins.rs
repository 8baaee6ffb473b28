//! Which process is given which CPUs next.

use std::collections::BTreeMap;
use std::sync::Arc;

use numasteer_model::placement::decide::Pins;
use numasteer_model::{CpuSet, Pid, PoolId};

/// Only what the kernel has confirmed.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Held {
    pub has_begun: bool,
    /// The CPUs that the postmaster and its helpers are held to.
    pub limit: Option<CpuSet>,
    pub pools: BTreeMap<PoolId, Arc<CpuSet>>,
    pub members: BTreeMap<Pid, Place>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Place {
    pub pool: PoolId,
    pub cpus: Arc<CpuSet>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Command {
    /// Gives every process its CPUs back.
    FreeAll,
    Begin {
        limit: Option<CpuSet>,
    },
    Shape {
        pool: PoolId,
        cpus: Arc<CpuSet>,
    },
    /// It is gone, or else is to run anywhere again.
    Release(Pid),
    /// Together, since they are recorded in one write.
    Pin(Vec<(Pid, Place)>),
}

/// In the order in which they must be done. After one that fails, the rest wait for the next tick.
pub fn commands(wanted: &Pins, held: &Held, is_by_hand: impl Fn(Pid) -> bool) -> Vec<Command> {
    // Children inherit the limit, so another one starts from the operator's own masks again.
    let starts_over = held.has_begun && (wanted.is_empty() || held.limit != wanted.limit);
    let nothing = Held::default();
    let held = if starts_over { &nothing } else { held };
    let mut commands = Vec::from_iter(starts_over.then_some(Command::FreeAll));
    if wanted.is_empty() {
        return commands;
    }
    commands.extend((!held.has_begun).then(|| Command::Begin { limit: wanted.limit.clone() }));
    let reshaped = wanted.pools.iter().filter(|(id, pool)| held.pools.get(id) != Some(&pool.cpus));
    commands.extend(reshaped.map(|(&pool, it)| Command::Shape { pool, cpus: it.cpus.clone() }));
    let leavers = held.members.keys().filter(|pid| !wanted.members.contains_key(pid));
    commands.extend(leavers.copied().map(Command::Release));
    let joiner = |(&pid, &pool): (&Pid, &PoolId)| {
        let place = Place { pool, cpus: wanted.pools.get(&pool)?.cpus.clone() };
        (!is_by_hand(pid) && held.members.get(&pid) != Some(&place)).then_some((pid, place))
    };
    let joiners: Vec<_> = wanted.members.iter().filter_map(joiner).collect();
    commands.extend((!joiners.is_empty()).then_some(Command::Pin(joiners)));
    commands
}

#[cfg(test)]
mod tests {
    use numasteer_model::placement::decide::PinnedPool;
    use numasteer_model::{CpuId, NodeId};
    use proptest::collection::{btree_map, vec};
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const BY_HAND: Pid = Pid(3);

    /// A kernel that refuses what comes out of order.
    fn execute(held: &mut Held, command: Command) {
        assert_eq!(held.has_begun, !matches!(command, Command::Begin { .. }), "{command:?}");
        match command {
            Command::FreeAll => *held = Held::default(),
            Command::Begin { limit } => (held.has_begun, held.limit) = (true, limit),
            Command::Shape { pool, cpus } => drop(held.pools.insert(pool, cpus)),
            Command::Release(pid) => assert!(held.members.remove(&pid).is_some()),
            Command::Pin(joiners) => {
                assert!(
                    joiners
                        .iter()
                        .all(|(pid, it)| *pid != BY_HAND && held.pools[&it.pool] == it.cpus)
                );
                held.members.extend(joiners);
            }
        }
    }

    fn pool(node: u32) -> PoolId {
        PoolId::Node(NodeId(node))
    }

    fn any_pins() -> impl Strategy<Value = Pins> {
        let cpus = || (0..2u32).prop_map(|cpu| CpuSet::single(CpuId(cpu)));
        let members = btree_map((0..6u32).prop_map(Pid), (0..2u32).prop_map(pool), 0..6);
        (proptest::option::of(cpus()), [cpus(), cpus()], members).prop_map(
            |(limit, pools, members)| {
                let pools = pools.map(|cpus| PinnedPool { cpus: cpus.into(), memory: NodeId(0) });
                Pins { limit, pools: (0..).map(pool).zip(pools).collect(), members }
            },
        )
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default()
        })]

        #[test]
        fn one_whole_turn_gets_there_from_any_turns_that_broke_off(
            earlier in vec((any_pins(), 0..8usize), 0..5),
            wanted in any_pins(),
        ) {
            let next = |wanted: &Pins, held: &Held| commands(wanted, held, |pid| pid == BY_HAND);
            let mut held = Held::default();
            for (wanted, done) in earlier.into_iter().chain([(wanted.clone(), usize::MAX)]) {
                next(&wanted, &held).into_iter().take(done).for_each(|it| execute(&mut held, it));
            }
            prop_assert_eq!(next(&wanted, &held), []);
            prop_assert_eq!((held.has_begun, &held.limit), (!wanted.is_empty(), &wanted.limit));
            let mut members = wanted.members;
            members.remove(&BY_HAND);
            prop_assert!(held.members.iter().map(|(pid, it)| (pid, &it.pool)).eq(&members));
        }
    }
}
