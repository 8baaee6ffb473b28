//! Locality never costs CPU: a pool whose workers wait borrows the nearest node that idles.

use std::collections::BTreeMap;
use std::time::Duration;

use super::evidence::Evidence;
use super::plan::Event;
use super::snapshot::Load;
use super::streak::{BackOff, Streak, seconds};
use super::world::{World, name_nodes};
use crate::{NodeId, NodeSet};

/// Workers wait when their waiting is this many CPUs, plus this share of the pool's.
const WAITING: (f64, f64) = (0.1, 0.05);
/// A node idles when this share of its CPUs does.
const IDLE: f64 = 0.2;
/// A loan ends when the borrower needs less than this share of its own CPUs,
const FITS_AGAIN: f64 = 0.7;
/// or the lender's workers want this share of theirs.
const NEEDED_BACK: f64 = 0.95;
const WIDEN_AFTER: Duration = seconds(2);
const NARROW_AFTER: Duration = seconds(4);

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
    pub fn update(&mut self, world: &World, evidence: &Evidence, active: &NodeSet) -> Vec<Event> {
        let mut loads: BTreeMap<NodeId, Load> =
            active.iter().map(|node| (node, Load::default())).collect();
        for member in &evidence.members {
            if let Some(load) = member.pool.and_then(|pool| loads.get_mut(&pool)) {
                *load += member.load;
            }
        }
        self.0
            .retain(|&pool, borrower| active.contains(pool) && borrower.borrowed.is_subset(active));
        let mut events = Vec::new();
        for pool in active.iter() {
            let borrower = self.0.entry(pool).or_default();
            events.extend(
                borrower
                    .borrow(world, pool, &loads)
                    .or_else(|| borrower.give_back(world, pool, &loads)),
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
        world: &World,
        pool: NodeId,
        loads: &BTreeMap<NodeId, Load>,
    ) -> Option<Event> {
        let setting = world.setting;
        let idles = |node: NodeId| world.node(node).idle >= IDLE * setting.capacity(node);
        let waiting = loads[&pool].waiting;
        let reach = self.borrowed.union(&NodeSet::single(pool));
        // Waiting beside idle CPUs of its own is wake-up delay, which more CPUs do not cure.
        let starved =
            waiting > WAITING.0 + WAITING.1 * setting.capacity(pool) && !reach.iter().all(idles);
        let mut lenders: Vec<NodeId> = loads
            .keys()
            .copied()
            .filter(|&node| starved && !reach.contains(node) && idles(node))
            .collect();
        if !self.starved.lasts(!lenders.is_empty(), world.now, WIDEN_AFTER) {
            return None;
        }
        lenders.sort_by_key(|&node| setting.topology.distance(pool, node));
        let (mut taken, mut gained) = (NodeSet::new(), 0.0);
        for node in lenders {
            if gained < waiting {
                taken.insert(node);
                gained += world.node(node).idle;
            }
        }
        if self.returned_at.is_some_and(|returned| world.now < returned + seconds(30)) {
            self.keep.fail(world.now, seconds(10));
        }
        (self.starved, self.sated) = Default::default();
        self.borrowed = self.borrowed.union(&taken);
        Some(Event::firm(
            format!("widen the pool of node {pool} to {}", name_nodes(&taken)),
            format!("its workers waited for {waiting:.1} CPUs while {gained:.1} were idle there"),
        ))
    }

    fn give_back(
        &mut self,
        world: &World,
        pool: NodeId,
        loads: &BTreeMap<NodeId, Load>,
    ) -> Option<Event> {
        let fills = |node: NodeId, share: f64| {
            loads[&node].demand() >= share * world.setting.capacity(node)
        };
        let fits_again = !fills(pool, FITS_AGAIN);
        let unwanted: NodeSet =
            self.borrowed.iter().filter(|&node| fits_again || fills(node, NEEDED_BACK)).collect();
        if !self.sated.lasts(!unwanted.is_empty(), world.now, NARROW_AFTER)
            || !self.keep.allows(world.now)
        {
            return None;
        }
        (self.sated, self.returned_at) = (Streak::default(), Some(world.now));
        self.borrowed = self.borrowed.difference(&unwanted);
        let reason = if fits_again {
            "its own CPUs are enough again"
        } else {
            "the workers there need those CPUs"
        };
        Some(Event::firm(
            format!("take the pool of node {pool} off {}", name_nodes(&unwanted)),
            reason.into(),
        ))
    }
}
