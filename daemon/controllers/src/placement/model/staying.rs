//! Behind a card that follows, a backend has its packets anywhere. But a full server's scheduler
//! keeps moving backends between nodes, and all that they have cached crosses after them.
//!
//! Holding them saves little, so it is done only while it can cost no CPU.

use super::change::Reason;
use super::evidence::{Evidence, Member};
use super::samples::Load;
use super::situation::Situation;
use super::streak::Streak;
use crate::back_off::BackOff;
use crate::tunables::TUNABLES;
use crate::{PoolId, PoolSet};

#[derive(Clone, Debug, Default)]
pub struct Staying {
    is_full: Streak,
    is_full_no_more: Streak,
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
        let load = evidence.busy_flows().map(|(member, _)| member.load).sum();
        let is_full = may
            && evidence.card.follows()
            && !situation.setting.has_cache_pools()
            && self.back_off.allows(now)
            && fills(load, situation.setting.capacity_of(pools), tunables.start);
        self.is_full.lasts(is_full, now, tunables.start_after).then(|| {
            (self.is_full, self.is_full_no_more) = Default::default();
            Reason::BackendsWander
        })
    }

    /// It ends when any one pool has room, or gives much of its time to other processes.
    pub fn stop(
        &mut self,
        situation: &Situation,
        evidence: &Evidence,
        pools: &PoolSet,
    ) -> Option<Reason> {
        let (tunables, now) = (&TUNABLES.staying, situation.now);
        let is_full = |pool: PoolId| {
            let held = evidence.members.iter().filter(|member| member.pool == Some(pool));
            fills(held.map(|it| it.load).sum(), situation.setting.capacity(pool), tunables.keep)
        };
        if evidence.card.hashes {
            return Some(Reason::PacketsStay);
        }
        self.is_full_no_more.lasts(!pools.iter().all(is_full), now, tunables.stop_after).then(
            || {
                self.back_off.fail(now, tunables.back_off);
                Reason::NotFull
            },
        )
    }
}

fn fills(load: Load, capacity: f64, (running, demand): (f64, f64)) -> bool {
    load.running >= running * capacity && load.demand() >= demand * capacity
}

/// Each starts in the pool where it is, so that none moves for the sake of staying.
pub fn seat(members: &mut [Member]) {
    for member in members.iter_mut().filter(|member| member.pool.is_none()) {
        member.pool = member.flow.and_then(|flow| flow.arrives_in);
    }
}
