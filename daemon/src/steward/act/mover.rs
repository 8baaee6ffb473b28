//! Which pages move next, and when: the segment's or a backend's, at a bounded share of one CPU.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use numasteer_linux::steering::maps::Segment;
use numasteer_model::placement::{Plan, Setting, Snapshot};
use numasteer_model::{Bytes, NodeId, NodeSet, Pid, Rate};

use super::batch::{Allowance, Batch};
use super::heaps::Heaps;
use super::imprint::Imprint;
use super::pages::Pages;
use super::sweep::Sweep;
use crate::steward::observe::touches::Map;

const SIZE_AGAIN: Duration = Duration::from_secs(60);
const AFTER_FAILURE: Duration = Duration::from_secs(5);
/// The share of one CPU that moving private pages may take.
const HEAP_DUTY: f64 = 0.5;
/// How far above its floor the remote share must be to look for buffers that changed hands.
const ASTRAY: f64 = 0.08;

/// Lives as long as one segment does.
pub struct Mover {
    pages: Pages,
    sized_at: Option<Instant>,
    sweep: Sweep,
    heaps: Heaps,
    busy: BTreeSet<Pid>,
    /// The nodes of the segment's memory policy, as last set.
    interleaved: NodeSet,
    next_batch: Instant,
    failure: Option<String>,
}

impl Mover {
    pub fn new(segment: Segment) -> Self {
        Self {
            pages: Pages { size: segment.page_size, segment },
            sized_at: None,
            sweep: Sweep::new(),
            heaps: Heaps::default(),
            busy: BTreeSet::new(),
            interleaved: NodeSet::new(),
            next_batch: Instant::now(),
            failure: None,
        }
    }

    pub fn segment(&self) -> &Segment {
        &self.pages.segment
    }

    /// Larger than the segment's own where that is on transparent huge pages.
    pub fn page_size(&self) -> Bytes {
        self.pages.size
    }

    /// Has the pages that nobody has touched yet land where the plan spreads things.
    pub fn guide_new_pages(
        &mut self,
        plan: &Plan,
        imprint: &mut Imprint,
    ) -> numasteer_linux::Result<()> {
        let spread =
            plan.pages.as_ref().map(|pages| NodeSet::clone(&pages.spread)).unwrap_or_default();
        if spread.is_empty() || self.segment().has_huge_pages() {
            return imprint.reset_segment_policy();
        }
        if spread != self.interleaved || !imprint.changed().segment_policy {
            imprint.declare(|changed| changed.segment_policy = true)?;
            self.segment().interleave_new_pages(&spread)?;
            self.interleaved = spread;
        }
        Ok(())
    }

    pub fn aim(&mut self, plan: &Plan, snapshot: &Snapshot, allowance: &mut Allowance) {
        self.learn_page_size();
        // New small pages follow the segment's policy, so a plan for them alone needs no pass.
        let pages = plan.pages.as_ref();
        let pages = pages.filter(|pages| !pages.moves_nothing() || self.segment().has_huge_pages());
        let floor = self.floor(plan).map_or(1.0, |(floor, _)| floor);
        let astray = plan.borrowed.is_empty()
            && snapshot.remote_share.is_some_and(|remote| remote > floor + ASTRAY);
        let was_hurrying = self.sweep.is_hurrying();
        self.sweep.aim(pages, &self.pages, astray);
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
            self.pages.size,
        );
    }

    /// Queues the heaps of the backends that have just joined their pool.
    pub fn follow(
        &mut self,
        joined: &[Pid],
        pool_of: impl Fn(Pid) -> Option<NodeId>,
        setting: &Setting,
    ) {
        let with_memory = setting
            .topology
            .nodes
            .iter()
            .filter(|node| node.has_usable_memory())
            .map(|node| node.id);
        for &pid in joined {
            if let Some(node) =
                pool_of(pid).and_then(|pool| setting.topology.nearest(pool, with_memory.clone()))
            {
                self.heaps.follow(pid, node);
                self.next_batch = self.next_batch.min(Instant::now() + Duration::from_millis(100));
            }
        }
        self.heaps.retain(|pid| pool_of(pid).is_some());
    }

    /// Runs a batch if one is due, and returns when the next one is. It takes the share `pace` of
    /// the budget and of the usual CPU time.
    pub fn work(
        &mut self,
        allowance: &mut Allowance,
        map: &Map,
        budget: Rate,
        pace: f64,
        now: Duration,
    ) -> Option<Instant> {
        allowance.pacing.refill(Rate(Bytes((budget.0.0 as f64 * pace) as u64)), now);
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
                (self.sweep.passes.duty(), self.sweep.work(&mut batch, &self.pages, map, budget))
            };
        let rest = batch.end().mul_f64(1.0 / (duty * pace) - 1.0).max(Duration::from_millis(10));
        self.next_batch = Instant::now() + if outcome.is_ok() { rest } else { AFTER_FAILURE };
        self.failure = outcome.err().map(|why| format!("pages are not moving: {why:#}"));
        Some(self.next_batch)
    }

    pub fn is_on_first_pass(&self) -> bool {
        self.sweep.has_work() && !self.sweep.passes.has_made_one()
    }

    pub fn is_settled(&self) -> bool {
        self.sweep.is_settled()
    }

    pub fn failure(&self) -> Option<String> {
        self.failure.clone().or_else(|| self.sweep.refusal.clone())
    }

    pub fn floor(&self, plan: &Plan) -> Option<(f64, String)> {
        let unmixed = Default::default();
        let homeless = plan.pages.as_ref().is_none_or(|pages| !pages.has_homes());
        let mixing = self.sweep.mixing.as_ref().or(homeless.then_some(&unmixed))?;
        Some(plan.reach.as_ref()?.floor(mixing))
    }

    /// The kernel can gather small pages into transparent huge ones at any time. Once it has, they
    /// are all moved as such.
    fn learn_page_size(&mut self) {
        let small = self.pages.size == self.segment().page_size;
        if !small || self.sized_at.is_some_and(|at| at.elapsed() < SIZE_AGAIN) {
            return;
        }
        self.sized_at = Some(Instant::now());
        match self.segment().moving_size() {
            Ok(size) if size != self.pages.size => {
                (self.pages.size, self.sweep) = (size, Sweep::new())
            }
            Ok(_) => {}
            Err(why) => log::debug!("cannot look for transparent huge pages: {why}"),
        }
    }
}
