//! Locality never costs CPU: a pool whose workers wait borrows the nearest node that idles.

use std::collections::BTreeMap;
use std::time::Duration;

use super::change::{Action, Change, Reason};
use super::evidence::Evidence;
use super::situation::Situation;
use super::snapshot::Load;
use super::streak::Streak;
use crate::back_off::BackOff;
use crate::tunables::{TUNABLES, seconds};
use crate::{NodeId, NodeSet};

#[derive(Clone, Debug, Default)]
pub struct Loans(BTreeMap<NodeId, Borrower>);

#[derive(Clone, Debug, Default)]
struct Borrower {
    borrowed: NodeSet,
    starved: Streak,
    sated: Streak,
    returned_at: Option<Duration>,
    keep: BackOff,
}

impl Loans {
    /// `lenders` are the nodes that may lend, each with the CPUs that other clusters want there.
    pub fn update(
        &mut self,
        situation: &Situation,
        evidence: &Evidence,
        active: &NodeSet,
        lenders: impl Iterator<Item = (NodeId, f64)>,
    ) -> Vec<Change> {
        let mut loads: BTreeMap<NodeId, Load> =
            lenders.map(|(node, running)| (node, Load { running, waiting: 0.0 })).collect();
        for member in &evidence.members {
            if let Some(load) = member.pool.and_then(|pool| loads.get_mut(&pool)) {
                *load += member.load;
            }
        }
        self.0.retain(|&pool, borrower| {
            active.contains(pool) && borrower.borrowed.iter().all(|node| loads.contains_key(&node))
        });
        let mut events = Vec::new();
        for pool in active.iter() {
            let borrower = self.0.entry(pool).or_default();
            events.extend(
                borrower
                    .borrow(situation, pool, &loads)
                    .or_else(|| borrower.give_back(situation, pool, &loads)),
            );
        }
        events
    }

    pub fn borrowed(&self) -> BTreeMap<NodeId, NodeSet> {
        let loans = self.0.iter().filter(|(_, borrower)| !borrower.borrowed.is_empty());
        loans.map(|(&pool, borrower)| (pool, borrower.borrowed.clone())).collect()
    }
}

impl Borrower {
    fn borrow(
        &mut self,
        situation: &Situation,
        pool: NodeId,
        loads: &BTreeMap<NodeId, Load>,
    ) -> Option<Change> {
        let setting = situation.setting;
        let idles = |node: NodeId| {
            situation.node(node).idle >= TUNABLES.loans.idle * setting.capacity(node)
        };
        let waiting = loads[&pool].waiting;
        let reach = self.borrowed.union(&NodeSet::single(pool));
        // Waiting beside idle CPUs of its own is wake-up delay, which more CPUs do not cure.
        let starved = waiting
            > TUNABLES.loans.waiting.0 + TUNABLES.loans.waiting.1 * setting.capacity(pool)
            && !reach.iter().all(idles);
        // So is the idle time of a node whose own workers want all of it: a loan would end at once.
        let has_spare = |node: NodeId| {
            idles(node)
                && loads[&node].demand() < TUNABLES.loans.needed_back * setting.capacity(node)
        };
        let mut lenders: Vec<NodeId> = loads
            .keys()
            .copied()
            .filter(|&node| starved && !reach.contains(node) && has_spare(node))
            .collect();
        if !self.starved.lasts(!lenders.is_empty(), situation.now, TUNABLES.loans.widen_after) {
            return None;
        }
        lenders.sort_by_key(|&node| setting.distance(pool, node));
        let (mut taken, mut gained) = (NodeSet::new(), 0.0);
        for node in lenders {
            if gained < waiting {
                taken.insert(node);
                gained += situation.node(node).idle;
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
        pool: NodeId,
        loads: &BTreeMap<NodeId, Load>,
    ) -> Option<Change> {
        let fills = |node: NodeId, share: f64| {
            loads[&node].demand() >= share * situation.setting.capacity(node)
        };
        let fits_again = !fills(pool, TUNABLES.loans.fits_again);
        let unwanted: NodeSet = self
            .borrowed
            .iter()
            .filter(|&node| fits_again || fills(node, TUNABLES.loans.needed_back))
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
