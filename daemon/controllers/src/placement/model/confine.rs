//! How many nodes to use: the fewest and nearest that hold both the load and the memory.
//!
//! On one node nothing is remote, whatever the access pattern. So this goes by CPU load, not by
//! samples. Widening takes seconds; narrowing waits until it has paid to.

use std::time::Duration;

use super::change::Reason;
use super::crossing::{Crossing, pays};
use super::evidence::Evidence;
use super::situation::Situation;
use super::streak::Streak;
use crate::back_off::BackOff;
use crate::policy::Strategy;
use crate::tunables::TUNABLES;
use crate::{Bytes, PoolId, PoolSet};

#[derive(Clone, Debug, Default)]
pub struct Confinement {
    light: Streak,
    full: Streak,
    narrowed_at: Duration,
    back_off: BackOff,
}

#[derive(Clone, Debug, PartialEq)]
pub struct NewPools {
    pub pools: PoolSet,
    pub reason: Reason,
}

impl Confinement {
    /// Whether a narrowing is being waited for.
    pub fn is_near(&self) -> bool {
        self.light.has_begun()
    }

    pub fn widen(
        &mut self,
        situation: &Situation,
        evidence: &Evidence,
        active: &PoolSet,
    ) -> Option<NewPools> {
        let (load, capacity) = (evidence.load(), situation.setting.capacity_of(active));
        let is_full = load.demand() > TUNABLES.confining.full * capacity
            || load.waiting > TUNABLES.confining.waiting * capacity;
        let can_widen = active.len() < situation.setting.pools.len();
        let strays = situation.setting.placement.strategy == Strategy::Adaptive
            && mostly_out_of_reach(situation, evidence);
        let no_room = !holds_memory(situation, active, 1.0);
        if !self.full.lasts(
            can_widen && (is_full || strays || no_room),
            situation.now,
            TUNABLES.confining.widen_after,
        ) {
            return None;
        }
        self.full = Streak::default();
        if situation.now < self.narrowed_at + TUNABLES.confining.early {
            self.back_off.fail(situation.now, TUNABLES.confining.back_off);
        }
        let wider = |pools: &PoolSet| {
            pools.len() > active.len() && !strays && fits(situation, pools, load.demand())
        };
        let reason = if is_full {
            Reason::LoadExceeds { demand: load.demand(), capacity }
        } else if strays {
            Reason::OutOfReach
        } else {
            Reason::SegmentExceeds
        };
        Some(NewPools { pools: grow(situation, active.clone(), wider), reason })
    }

    pub fn narrow(
        &mut self,
        situation: &Situation,
        evidence: &Evidence,
        active: &PoolSet,
        crossing: Option<&Crossing>,
    ) -> Option<NewPools> {
        let demand = evidence.demand().max(evidence.load().demand());
        let worthwhile = (TUNABLES.confining.idle
            ..TUNABLES.confining.light * situation.setting.capacity_of(active))
            .contains(&demand)
            && !mostly_out_of_reach(situation, evidence)
            && self.back_off.allows(situation.now);
        let fewer = worthwhile
            .then(|| fewest(situation, demand, crossing))
            .filter(|pools| pools.len() < active.len())
            .filter(|pools| crossing.is_none_or(|it| is_cheapest(it, pools, active)));
        // A lull must outlast the moving that it causes.
        let elsewhere =
            |pools| situation.cluster.segment_bytes.saturating_sub(held_by(situation, pools));
        let moving = situation.setting.time_to_move(fewer.as_ref().map_or(Bytes::ZERO, elsewhere));
        let long = TUNABLES.confining.narrow_after.max(2 * moving);
        if !self.light.lasts(fewer.is_some(), situation.now, long) {
            return None;
        }
        (self.light, self.narrowed_at) = (Streak::default(), situation.now);
        fewer.map(|pools| {
            let capacity = situation.setting.capacity_of(&pools);
            NewPools { pools, reason: Reason::LoadFits { demand, capacity } }
        })
    }
}

/// Fewer nodes share less, but can take backends away from their packets.
fn is_cheapest(crossing: &Crossing, fewer: &PoolSet, active: &PoolSet) -> bool {
    let otherwise = crossing.with_packets(active).unwrap_or(f64::MAX);
    pays(crossing.confined(fewer), otherwise.min(crossing.left_alone(active)))
}

/// Of equally few and equally near nodes, those that get nearly all packets, or else those that
/// hold most of the segment already.
pub fn fewest(situation: &Situation, demand: f64, crossing: Option<&Crossing>) -> PoolSet {
    (situation.setting.all_pools().iter())
        .map(|seed| grow(situation, PoolSet::single(seed), |pools| fits(situation, pools, demand)))
        .min_by_key(|pools| {
            let memory = situation.setting.memory_of(pools);
            let memory = PoolSet::from(&memory);
            let reach: u32 = pools.iter().map(|pool| distance_to(situation, pool, &memory)).sum();
            let lacks_packets = crossing.is_none_or(|it| it.arriving_in(pools) < 0.9);
            (pools.len(), reach, lacks_packets, std::cmp::Reverse(held_by(situation, pools)))
        })
        .unwrap_or_default()
}

/// How much of the segment is in these pools' memory.
fn held_by(situation: &Situation, pools: &PoolSet) -> Bytes {
    situation.setting.memory_of(pools).iter().map(|node| situation.cluster.bytes_on(node)).sum()
}

/// Adds the nearest pools, one at a time, until `enough` or there are no more.
fn grow(situation: &Situation, mut pools: PoolSet, enough: impl Fn(&PoolSet) -> bool) -> PoolSet {
    let mut others: Vec<PoolId> = situation.setting.all_pools().difference(&pools).iter().collect();
    others.sort_by_cached_key(|&pool| distance_to(situation, pool, &pools));
    for pool in others {
        if enough(&pools) {
            break;
        }
        pools.insert(pool);
    }
    pools
}

fn distance_to(situation: &Situation, from: PoolId, pools: &PoolSet) -> u32 {
    pools.iter().map(|to| situation.setting.distance(from, to)).sum()
}

fn fits(situation: &Situation, pools: &PoolSet, demand: f64) -> bool {
    demand <= TUNABLES.confining.light * situation.setting.capacity_of(pools)
        && holds_memory(situation, pools, TUNABLES.confining.memory)
}

fn holds_memory(situation: &Situation, pools: &PoolSet, usable_share: f64) -> bool {
    let space: Bytes =
        situation.setting.memory_of(pools).iter().map(|node| situation.space_on(node)).sum();
    situation.cluster.segment_bytes.0 as f64 <= usable_share * space.0 as f64
}

/// Connections that end within a second run on every node, wherever the memory is, and backends
/// that are pinned by hand stay where they are.
pub fn mostly_out_of_reach(situation: &Situation, evidence: &Evidence) -> bool {
    let by_hand = evidence.members.iter().filter(|member| member.by_hand.is_some());
    let by_hand: f64 = by_hand.map(|member| member.demand).sum();
    let ours = evidence.demand() - by_hand;
    situation.cluster.transient_load > ours.max(0.25) || by_hand > ours.max(TUNABLES.confining.idle)
}
