//! Which pages move next, and when: the segment's or a backend's, at a bounded share of one CPU.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use numasteer_linux::steering::maps::Segment;
use numasteer_model::placement::{Plan, Setting, Snapshot};
use numasteer_model::policy::Strategy;
use numasteer_model::{NodeId, NodeSet, Pid};

use super::batch::{Allowance, Batch};
use super::heaps::Heaps;
use super::imprint::Imprint;
use super::sweep::Sweep;
use crate::steward::observe::touches::Map;

/// A server that ran before we came may have its pages well placed, by an earlier daemon. They
/// are left alone for as long as it takes to see that.
const FIRST_LOOK: Duration = Duration::from_secs(15);
const AFTER_FAILURE: Duration = Duration::from_secs(5);
/// The share of one CPU that moving private pages may take.
const HEAP_DUTY: f64 = 0.5;
/// How far above its floor the remote share must be to look for buffers that changed hands.
const ASTRAY: f64 = 0.08;

/// Lives as long as one segment does.
pub struct Mover {
    pub segment: Segment,
    sweep: Sweep,
    heaps: Heaps,
    busy: BTreeSet<Pid>,
    /// The nodes of the segment's memory policy, as last set.
    interleaved: NodeSet,
    hands_off_until: Instant,
    next_batch: Instant,
    failure: Option<String>,
}

impl Mover {
    pub fn new(segment: Segment, server_age: Duration) -> Self {
        let now = Instant::now();
        Self {
            segment,
            sweep: Sweep::new(),
            heaps: Heaps::default(),
            busy: BTreeSet::new(),
            interleaved: NodeSet::new(),
            hands_off_until: if server_age > 2 * FIRST_LOOK { now + FIRST_LOOK } else { now },
            next_batch: now,
            failure: None,
        }
    }

    /// Has the pages that nobody has touched yet land where the plan spreads things.
    pub fn guide_new_pages(
        &mut self,
        plan: &Plan,
        imprint: &mut Imprint,
    ) -> numasteer_linux::Result<()> {
        let spread =
            plan.pages.as_ref().map(|pages| NodeSet::clone(&pages.spread)).unwrap_or_default();
        if spread == self.interleaved {
            return Ok(());
        }
        if spread.is_empty() {
            imprint.reset_segment_policy()?;
        } else {
            imprint.declare(|changed| changed.segment_policy = true)?;
            self.segment.interleave_new_pages(&spread)?;
        }
        self.interleaved = spread;
        Ok(())
    }

    pub fn aim(
        &mut self,
        plan: &Plan,
        setting: &Setting,
        snapshot: &Snapshot,
        allowance: &mut Allowance,
    ) {
        let pages = plan.pages.as_ref();
        let floor = self.floor(plan).map_or(1.0, |(floor, _)| floor);
        let astray = plan.borrowed.is_empty()
            && snapshot.remote_share.is_some_and(|remote| remote > floor + ASTRAY);
        let undecided = setting.placement.strategy == Strategy::Adaptive
            && pages.is_some_and(|pages| !pages.has_homes());
        let held_back = undecided && Instant::now() < self.hands_off_until;
        let was_hurrying = self.sweep.is_hurrying();
        self.sweep.aim(pages.filter(|_| !held_back), &self.segment, astray);
        if !was_hurrying && self.sweep.is_hurrying() {
            allowance.pacing.relearn();
            self.next_batch = Instant::now();
        }
        self.busy = snapshot
            .backends
            .iter()
            .filter(|one| one.load.running > 0.01)
            .map(|one| one.pid)
            .collect();
        allowance.set_room(
            snapshot.nodes.iter().map(|(&node, state)| (node, state.room)).collect(),
            self.segment.page_size,
        );
    }

    /// Queues the heaps of those among `members` that have just joined their pool.
    pub fn follow(&mut self, joined: &[Pid], members: &BTreeMap<Pid, NodeId>, setting: &Setting) {
        let with_memory = setting
            .topology
            .nodes
            .iter()
            .filter(|node| node.has_usable_memory())
            .map(|node| node.id);
        for &pid in joined {
            if let Some(node) = members
                .get(&pid)
                .and_then(|&pool| setting.topology.nearest(pool, with_memory.clone()))
            {
                self.heaps.follow(pid, node);
                self.next_batch = self.next_batch.min(Instant::now() + Duration::from_millis(100));
            }
        }
        self.heaps.retain(|pid| members.contains_key(&pid));
    }

    /// Runs a batch if one is due, and returns when the next one is.
    pub fn work(&mut self, allowance: &mut Allowance, map: &Map) -> Option<Instant> {
        let any_heaps = self.heaps.has_work(|_| true);
        if !any_heaps && !self.sweep.has_work() {
            return None;
        }
        if Instant::now() < self.next_batch {
            return Some(self.next_batch);
        }
        let mut batch = Batch::begin(allowance);
        // Busy backends' heaps come first, then a new plan's buffers, then idle heaps.
        let is_busy = |pid| self.busy.contains(&pid);
        let (duty, outcome) =
            if self.heaps.has_work(is_busy) || any_heaps && !self.is_on_first_pass() {
                self.heaps.work(&mut batch, is_busy);
                (HEAP_DUTY, Ok(()))
            } else {
                (self.sweep.duty, self.sweep.work(&mut batch, &self.segment, map))
            };
        let rest = batch.end().mul_f64(1.0 / duty - 1.0).max(Duration::from_millis(10));
        self.next_batch = Instant::now() + if outcome.is_ok() { rest } else { AFTER_FAILURE };
        self.failure = outcome.err().map(|why| format!("pages are not moving: {why:#}"));
        Some(self.next_batch)
    }

    pub fn is_on_first_pass(&self) -> bool {
        self.sweep.has_work() && !self.sweep.has_made_a_pass()
    }

    pub fn is_settled(&self) -> bool {
        self.sweep.settled
    }

    pub fn failure(&self) -> Option<String> {
        self.failure.clone()
    }

    pub fn floor(&self, plan: &Plan) -> Option<(f64, String)> {
        let unmixed = Default::default();
        let homeless = plan.pages.as_ref().is_some_and(|pages| !pages.has_homes());
        let mixing = self.sweep.mixing.as_ref().or(homeless.then_some(&unmixed))?;
        Some(plan.reach.as_ref()?.floor(mixing))
    }
}
