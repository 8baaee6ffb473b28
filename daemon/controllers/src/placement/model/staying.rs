//! Behind a card that follows, a backend has its packets anywhere. But a full server's scheduler
//! keeps moving backends between nodes, and all that they have cached crosses after them.
//!
//! Holding them saves little, so it is done only while it can cost no CPU.

use super::change::Reason;
use super::evidence::{Evidence, Member};
use super::samples::Load;
use super::situation::Situation;
use super::streak::Streak;
use crate::PoolSet;
use crate::back_off::BackOff;
use crate::tunables::TUNABLES;

#[derive(Clone, Debug, Default)]
pub struct Staying {
    is_full: Streak,
    has_room: Streak,
    is_shared: Streak,
    back_off: BackOff,
}

impl Staying {
    /// The reason to start, once backends that change nodes have filled `pools` for long enough.
    pub fn start(
        &mut self,
        situation: &Situation,
        evidence: &Evidence,
        pools: &PoolSet,
        may: bool,
    ) -> Option<Reason> {
        let (tunables, now) = (&TUNABLES.staying, situation.now);
        let capacity = situation.setting.capacity_of(pools);
        let load: Load = evidence.busy_flows().map(|(member, _)| member.load).sum();
        let is_full = may
            && evidence.card.follows()
            && !situation.setting.has_cache_pools()
            && self.back_off.allows(now)
            && load.demand() >= tunables.wanted.0 * capacity
            && load.running >= tunables.used.0 * capacity;
        self.is_full.lasts(is_full, now, tunables.start_after).then(|| {
            *self = Self { back_off: self.back_off, ..Self::default() };
            Reason::BackendsWander
        })
    }

    /// Whether a start is being waited for.
    pub fn is_near(&self) -> bool {
        self.is_full.has_begun()
    }

    /// It ends when any one pool has room, or gives much of its time to other processes.
    pub fn stop(
        &mut self,
        situation: &Situation,
        evidence: &Evidence,
        pools: &PoolSet,
    ) -> Option<Reason> {
        let (tunables, now) = (&TUNABLES.staying, situation.now);
        if evidence.card.hashes {
            return Some(Reason::PacketsStay);
        }
        let (mut has_room, mut is_shared) = (false, false);
        for pool in pools.iter() {
            let held = evidence.members.iter().filter(|member| member.pool == Some(pool));
            let (load, cpus) =
                (held.map(|it| it.load).sum::<Load>(), situation.setting.capacity(pool));
            has_room |= load.demand() < tunables.wanted.1 * cpus;
            // Moving pages takes time from the backends too, but that ends.
            is_shared |= load.running < tunables.used.1 * cpus && situation.cluster.is_settled;
        }
        let has_room = self.has_room.lasts(has_room, now, tunables.stop_after.0);
        let is_shared = self.is_shared.lasts(is_shared, now, tunables.stop_after.1);
        (has_room || is_shared).then(|| {
            self.back_off.fail(now, tunables.back_off);
            Reason::NotFull
        })
    }
}

/// Each starts in the pool where it is, so that none moves for the sake of staying.
pub fn seat(members: &mut [Member]) {
    for member in members.iter_mut().filter(|member| member.pool.is_none()) {
        member.pool = member.flow.and_then(|flow| flow.arrives_in);
    }
}
