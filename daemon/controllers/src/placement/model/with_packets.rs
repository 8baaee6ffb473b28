//! The shape that holds each backend where its packets arrive: when to take it, and who goes where.

use std::collections::BTreeMap;
use std::time::Duration;

use super::change::Reason;
use super::crossing::{Crossing, pays};
use super::evidence::Member;
use super::situation::Situation;
use super::streak::Streak;
use crate::tunables::TUNABLES;
use crate::{PoolId, PoolSet};

#[derive(Clone, Debug, Default)]
pub struct Following {
    pays: Streak,
    pays_no_more: Streak,
    idling: BTreeMap<PoolId, Streak>,
}

impl Following {
    /// The reason to start on `pools`, once that has been cheaper than `present` for long enough.
    pub fn start(
        &mut self,
        crossing: Option<&Crossing>,
        pools: &PoolSet,
        present: impl Fn(&Crossing) -> f64,
        (now, after): (Duration, Duration),
    ) -> Option<Reason> {
        let saving = crossing.and_then(|it| {
            let (lines, present) = (it.with_packets(pools)?, present(it));
            pays(lines, present).then(|| 1.0 - lines / present)
        });
        let has_lasted = self.pays.lasts(saving.is_some(), now, after);
        let saving = saving.filter(|_| has_lasted)?;
        *self = Self::default();
        Some(Reason::PacketsCross { saving })
    }

    /// Whether a start is being waited for.
    pub fn is_near(&self) -> bool {
        self.pays.has_begun()
    }

    /// A lull is no reason to stop: the pins cost nothing then.
    pub fn stop(
        &mut self,
        crossing: Option<&Crossing>,
        pools: &PoolSet,
        now: Duration,
    ) -> Option<Reason> {
        let is_vain = |it: &Crossing| {
            let most = TUNABLES.crossing.worth_keeping * it.left_alone(pools);
            it.with_packets(pools).is_none_or(|lines| lines > most)
        };
        let after = TUNABLES.packets.change_after;
        self.pays_no_more.lasts(crossing.is_some_and(is_vain), now, after).then(|| {
            *self = Self::default();
            Reason::PacketsGainNothing
        })
    }

    fn load_of(&mut self, situation: &Situation, pool: PoolId) -> PoolLoad {
        let (capacity, idle) = (situation.setting.capacity(pool), situation.idle(pool));
        let load = PoolLoad { capacity, demand: 0.0, idle, has_idled: false };
        let idling = self.idling.entry(pool).or_default();
        let has_idled = idling.lasts(load.idles(), situation.now, TUNABLES.packets.crowded.1);
        PoolLoad { has_idled, ..load }
    }
}

/// The pool that a backend belongs in, if it has one.
pub fn home(member: &Member, pools: &PoolSet, now: Duration) -> Option<PoolId> {
    let flow = member.flow.filter(|flow| member.by_hand.is_none() && now >= flow.wanders_until)?;
    flow.arrives_in.filter(|&pool| pools.contains(pool))
}

/// In CPUs.
struct PoolLoad {
    capacity: f64,
    demand: f64,
    idle: f64,
    /// For more than a moment.
    has_idled: bool,
}

/// A backend that is held away from its packets, with its place in the list of members.
#[derive(Clone, Copy)]
struct Displaced {
    at: usize,
    pool: PoolId,
    home: PoolId,
    demand: f64,
}

/// Those that go home in pairs of like demand, each taking the other's place. In full pools
/// neither could go first.
fn exchanges(displaced: impl Iterator<Item = Displaced>) -> Vec<Displaced> {
    let mut ways: BTreeMap<(PoolId, PoolId), Vec<Displaced>> = BTreeMap::new();
    displaced.for_each(|it| ways.entry((it.pool, it.home)).or_default().push(it));
    ways.values_mut().for_each(|way| way.sort_by(|a, b| b.demand.total_cmp(&a.demand)));
    let opposite = (ways.iter().filter(|((pool, home), _)| pool < home))
        .filter_map(|(&(pool, home), way)| Some(way.iter().zip(ways.get(&(home, pool))?)));
    let alike =
        |(a, b): &(&Displaced, &Displaced)| a.demand.max(b.demand) <= 2.0 * a.demand.min(b.demand);
    opposite.flatten().filter(alike).flat_map(|(a, b)| [*a, *b]).collect()
}

/// Puts each backend that has a home there, and then as few as will do in other pools.
pub fn assign(
    situation: &Situation,
    following: &mut Following,
    members: &mut [Member],
    pools: &PoolSet,
) {
    let (setting, now) = (situation.setting, situation.now);
    let mut loads =
        BTreeMap::from_iter(pools.iter().map(|it| (it, following.load_of(situation, it))));
    let as_displaced = |(at, member): (usize, &Member)| {
        let (pool, home) = (member.pool?, home(member, pools, now)?);
        let has_stayed = now - member.in_pool_since >= TUNABLES.backends.shortest_stay;
        (pool != home && has_stayed).then_some(Displaced { at, pool, home, demand: member.demand })
    };
    for Displaced { at, home, .. } in exchanges(members.iter().enumerate().filter_map(as_displaced))
    {
        (members[at].pool, members[at].in_pool_since) = (Some(home), now);
    }
    let mut has_newcomers = false;
    for member in members.iter_mut() {
        let moved_at = member.flow.and_then(|flow| flow.moved_at);
        if let Some(home) = home(member, pools, now)
            && (member.pool.is_none() || moved_at > Some(member.in_pool_since))
        {
            has_newcomers |= member.load.running > TUNABLES.packets.idle * setting.capacity(home);
            member.pool = Some(home);
            member.in_pool_since = now;
        }
        for (_, load) in loads.iter_mut().filter(|(id, _)| member.pool.is_none_or(|it| it == **id))
        {
            let parts = if member.pool.is_some() { 1 } else { pools.len() };
            load.demand += member.demand / parts as f64;
        }
    }
    if has_newcomers {
        // The idle times are from before these came.
        loads.values_mut().for_each(|load| load.idle = load.idle.min(load.capacity - load.demand));
    }
    for member in members.iter_mut() {
        let (Some(from), Some(home)) = (member.pool, home(member, pools, now)) else { continue };
        let Some(to) = better_pool(situation, member, (from, home), &loads) else { continue };
        for (pool, sign) in [(from, -1.0), (to, 1.0)] {
            loads.entry(pool).and_modify(|load| {
                load.demand += sign * member.demand;
                load.idle -= sign.max(0.0) * member.demand.min(1.0);
            });
        }
        member.pool = Some(to);
        member.in_pool_since = now;
    }
}

fn better_pool(
    situation: &Situation,
    member: &Member,
    (from, home): (PoolId, PoolId),
    loads: &BTreeMap<PoolId, PoolLoad>,
) -> Option<PoolId> {
    let (tunables, backends) = (&TUNABLES.packets, &TUNABLES.backends);
    let (here, stayed) = (loads.get(&from)?, situation.now - member.in_pool_since);
    let after = |load: &PoolLoad| (load.demand + member.demand) / load.capacity;
    if from != home {
        let (there, left) = (&loads[&home], (here.demand - member.demand) / here.capacity);
        let is_as_full = !here.idles() && after(there) <= tunables.uneven.1 * left.max(0.0);
        if stayed >= backends.shortest_stay && (after(there) <= backends.busy || is_as_full) {
            return Some(home);
        }
    }
    let present = here.demand / here.capacity;
    let has_just_come = !stayed.is_zero() && stayed < backends.shortest_stay;
    if present < 1.0 || has_just_come || member.demand < 10.0 * backends.least_demand {
        return None;
    }
    let relieves = |load: &PoolLoad| match load.has_room() && !here.idles() {
        true => after(load) < backends.worth_moving * present,
        false => after(load) * tunables.uneven.0 < present,
    };
    let nearness = |&(&pool, load): &(&PoolId, &PoolLoad)| {
        (situation.setting.distance(home, pool), (1e3 * after(load)) as u64)
    };
    loads.iter().filter(|(_, load)| relieves(load)).min_by_key(nearness).map(|(&pool, _)| pool)
}

impl PoolLoad {
    fn idles(&self) -> bool {
        self.idle >= TUNABLES.packets.idle * self.capacity
    }

    fn has_room(&self) -> bool {
        let is_crowded = self.demand >= TUNABLES.packets.crowded.0 * self.capacity;
        self.idles() && (self.has_idled || !is_crowded)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::NodeId;

    /// Each is given by its node, its packets' node and its demand.
    fn going_home(displaced: &[(u32, u32, f64)]) -> Vec<usize> {
        let pool = |node| PoolId::Node(NodeId(node));
        let as_displaced = |(at, &(node, home, demand))| Displaced {
            at,
            pool: pool(node),
            home: pool(home),
            demand,
        };
        exchanges(displaced.iter().enumerate().map(as_displaced)).iter().map(|it| it.at).collect()
    }

    #[test]
    fn backends_of_like_demand_that_have_each_others_pools_change_places() {
        assert_eq!(going_home(&[(0, 1, 0.5), (0, 1, 0.1), (1, 0, 0.6), (2, 0, 0.1)]), [0, 2]);
        assert!(going_home(&[(0, 1, 0.9), (1, 0, 0.1)]).is_empty(), "it would undo the balance");
    }
}
