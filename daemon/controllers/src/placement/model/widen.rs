//! Locality never costs CPU: a pool whose workers wait borrows the nearest one that idles.

use std::collections::BTreeMap;
use std::time::Duration;

use super::change::{Action, Change, Reason};
use super::evidence::Evidence;
use super::samples::Load;
use super::situation::Situation;
use super::streak::Streak;
use crate::back_off::BackOff;
use crate::tunables::{TUNABLES, seconds};
use crate::{PoolId, PoolSet};

#[derive(Clone, Debug, Default)]
pub struct Loans(BTreeMap<PoolId, Borrower>);

#[derive(Clone, Debug, Default)]
struct Borrower {
    borrowed: PoolSet,
    starved: Streak,
    sated: Streak,
    returned_at: Option<Duration>,
    keep: BackOff,
}

impl Loans {
    /// `lenders` are the pools that may lend, each with the CPUs that other clusters want there.
    pub fn update(
        &mut self,
        situation: &Situation,
        evidence: &Evidence,
        active: &PoolSet,
        lenders: impl Iterator<Item = (PoolId, f64)>,
    ) -> Vec<Change> {
        let mut loads: BTreeMap<PoolId, Load> =
            lenders.map(|(lender, running)| (lender, Load { running, waiting: 0.0 })).collect();
        for member in &evidence.members {
            if let Some(load) = member.pool.and_then(|pool| loads.get_mut(&pool)) {
                *load += member.load;
            }
        }
        self.0.retain(|&pool, borrower| {
            active.contains(pool)
                && borrower.borrowed.iter().all(|lender| loads.contains_key(&lender))
        });
        let mut changes = Vec::new();
        for pool in active.iter() {
            let borrower = self.0.entry(pool).or_default();
            changes.extend(
                borrower
                    .borrow(situation, pool, &loads)
                    .or_else(|| borrower.give_back(situation, pool, &loads)),
            );
        }
        changes
    }

    pub fn borrowed(&self) -> BTreeMap<PoolId, PoolSet> {
        let loans = self.0.iter().filter(|(_, borrower)| !borrower.borrowed.is_empty());
        loans.map(|(&pool, borrower)| (pool, borrower.borrowed.clone())).collect()
    }
}

impl Borrower {
    fn borrow(
        &mut self,
        situation: &Situation,
        pool: PoolId,
        loads: &BTreeMap<PoolId, Load>,
    ) -> Option<Change> {
        let setting = situation.setting;
        let idles = |lender: PoolId| {
            situation.idle(lender) >= TUNABLES.loans.idle * setting.capacity(lender)
        };
        let waiting = loads[&pool].waiting;
        let reach = self.borrowed.union(&PoolSet::single(pool));
        // Waiting beside idle CPUs of its own is wake-up delay, which more CPUs do not cure.
        let starved = waiting
            > TUNABLES.loans.waiting.0 + TUNABLES.loans.waiting.1 * setting.capacity(pool)
            && !reach.iter().all(idles);
        // So is the idle time of a node whose own workers want all of it: a loan would end at once.
        let has_spare = |lender: PoolId| {
            idles(lender)
                && loads[&lender].demand() < TUNABLES.loans.needed_back * setting.capacity(lender)
        };
        let mut lenders: Vec<PoolId> = loads
            .keys()
            .copied()
            .filter(|&lender| starved && !reach.contains(lender) && has_spare(lender))
            .collect();
        if !self.starved.lasts(!lenders.is_empty(), situation.now, TUNABLES.loans.widen_after) {
            return None;
        }
        lenders.sort_by_key(|&lender| setting.distance(pool, lender));
        let (mut taken, mut gained) = (PoolSet::new(), 0.0);
        for lender in lenders {
            if gained < waiting {
                taken.insert(lender);
                gained += situation.idle(lender);
            }
        }
        if self.returned_at.is_some_and(|returned| situation.now < returned + seconds(30)) {
            self.keep.fail(situation.now, TUNABLES.loans.keep);
        }
        (self.starved, self.sated) = Default::default();
        self.borrowed = self.borrowed.union(&taken);
        Some(Change::firm(
            Action::Borrow { pool, from: taken },
            Reason::Waited { waiting, idle: gained },
        ))
    }

    fn give_back(
        &mut self,
        situation: &Situation,
        pool: PoolId,
        loads: &BTreeMap<PoolId, Load>,
    ) -> Option<Change> {
        let fills = |lender: PoolId, share: f64| {
            loads[&lender].demand() >= share * situation.setting.capacity(lender)
        };
        let fits_again = !fills(pool, TUNABLES.loans.fits_again);
        let unwanted: PoolSet = self
            .borrowed
            .iter()
            .filter(|&lender| fits_again || fills(lender, TUNABLES.loans.needed_back))
            .collect();
        if !self.sated.lasts(!unwanted.is_empty(), situation.now, TUNABLES.loans.narrow_after)
            || !self.keep.allows(situation.now)
        {
            return None;
        }
        (self.sated, self.returned_at) = (Streak::default(), Some(situation.now));
        self.borrowed = self.borrowed.difference(&unwanted);
        let reason = if fits_again { Reason::FitsAgain } else { Reason::NeededBack };
        Some(Change::firm(Action::GiveBack { pool, to: unwanted }, reason))
    }
}
