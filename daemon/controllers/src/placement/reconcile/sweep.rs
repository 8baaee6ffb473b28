//! Going over the segment, a slice at a time, and queueing the pages that are out of place.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use numasteer_model::placement::{Mixing, PagePlan, Pass, Passes, moves_in_slice};
use numasteer_model::{Bytes, NodeId, NodeSet, Rate};

use super::allowance::PageMove;

/// The segment in the pages that really move.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Geometry {
    pub segment: Bytes,
    pub page: Bytes,
    pub pages_a_slice: u64,
    /// An untouched small page will follow the segment's policy; a huge page has none to follow.
    pub places_untouched: bool,
}

#[derive(Debug, PartialEq)]
pub enum Step {
    /// Find these pages and their homes, and tell [`Sweep::saw`].
    Look(Range<u64>),
    /// Have an untouched huge page made on this node.
    Allocate(PageMove),
    /// Work through [`Sweep::queue`].
    Move,
    /// Work through [`Sweep::huge_queue`].
    MoveHuge,
}

pub struct Sweep {
    pub geometry: Geometry,
    plan: Option<Arc<PagePlan>>,
    /// The part of a new plan that gets a pass of its own, ahead of the rest.
    first_part: Option<Arc<PagePlan>>,
    cursor: u64,
    /// Pages still to look at in this pass.
    to_visit: u64,
    /// Whether single relations have changed homes since this pass began.
    refined: bool,
    pub queue: VecDeque<PageMove>,
    /// Transparent huge pages among the small ones, numbered in their own size.
    pub huge_queue: VecDeque<PageMove>,
    untouched: VecDeque<PageMove>,
    pub found: Findings,
    /// As of the last whole pass under this plan.
    pub mixing: Option<Mixing>,
    /// The nodes to which the kernel refused the last pass more than a few busy pages.
    pub refused_by: Option<NodeSet>,
    pub passes: Passes,
    /// When this pass began or, between passes, when the last one ended.
    since: Duration,
}

#[derive(Default)]
pub struct Findings {
    out_of_place: u64,
    /// Refused, or without room.
    pub left_behind: u64,
    refused: u64,
    refused_by: NodeSet,
    pub mixing: Mixing,
}

impl Geometry {
    pub fn pages(&self) -> u64 {
        self.segment.0.div_ceil(self.page.0)
    }
}

impl Findings {
    pub fn refused(&mut self, count: u64, among: &[PageMove]) {
        if count > 0 {
            self.refused += count;
            self.refused_by = self.refused_by.union(&among.iter().map(|&(_, node)| node).collect());
        }
    }
}

impl Sweep {
    pub fn new(geometry: Geometry) -> Self {
        Self {
            geometry,
            plan: None,
            first_part: None,
            cursor: 0,
            to_visit: 0,
            refined: false,
            queue: VecDeque::new(),
            huge_queue: VecDeque::new(),
            untouched: VecDeque::new(),
            found: Findings::default(),
            mixing: None,
            refused_by: None,
            passes: Passes::default(),
            since: Duration::ZERO,
        }
    }

    /// `astray` says that samples show more remote accesses than the plan should leave.
    pub fn aim(&mut self, plan: Option<&Arc<PagePlan>>, astray: bool, now: Duration) {
        match (&self.plan, plan) {
            (old, new) if old.as_ref() == new => {}
            // The pass goes on: over a large segment, one that started again would never end.
            (Some(old), Some(new)) if old.has_outline_of(new) => {
                (self.plan, self.refined) = (plan.cloned(), true);
                self.passes.refine();
            }
            _ => {
                let mixing =
                    self.mixing.take().filter(|_| plan.is_some_and(|plan| plan.has_homes()));
                let fresh = Self::new(self.geometry);
                let first_part = plan.and_then(|plan| plan.first_part()).map(Arc::new);
                *self =
                    Self { plan: plan.cloned(), first_part, cursor: self.cursor, mixing, ..fresh };
            }
        }
        let Some(plan) = &self.plan else { return };
        let astray = astray && plan.has_homes();
        if astray && self.refused_by.is_none() {
            self.passes.hasten();
        }
        if !self.has_work() && (self.refined || now >= self.since + self.passes.rest(astray)) {
            if std::mem::take(&mut self.refined) {
                self.passes.refine();
            }
            (self.to_visit, self.since) = (self.geometry.pages(), now);
        }
    }

    /// What this pass goes by.
    pub fn present_plan(&self) -> Option<&Arc<PagePlan>> {
        self.first_part.as_ref().or(self.plan.as_ref())
    }

    pub fn has_work(&self) -> bool {
        self.to_visit > 0
            || [&self.queue, &self.huge_queue, &self.untouched].iter().any(|it| !it.is_empty())
    }

    pub fn is_hurrying(&self) -> bool {
        self.has_work() && self.passes.is_hurrying()
    }

    pub fn is_on_first_pass(&self) -> bool {
        self.has_work() && !self.passes.has_made_one()
    }

    pub fn is_settled(&self) -> bool {
        self.plan.is_none() || self.passes.is_settled()
    }

    /// Follow each step with [`end_pass_if_done`](Self::end_pass_if_done).
    pub fn next_step(&mut self) -> Option<Step> {
        let plan = self.plan.as_ref().filter(|_| self.has_work())?;
        if let Some(untouched) = self.untouched.pop_front() {
            return Some(Step::Allocate(untouched));
        } else if !self.queue.is_empty() {
            return Some(Step::Move);
        } else if !self.huge_queue.is_empty() {
            return Some(Step::MoveHuge);
        }
        // The same bounds in every pass, and a whole number of turns round the nodes.
        let length = self.geometry.pages_a_slice.next_multiple_of(plan.spread.len().max(1) as u64);
        let start = self.cursor % self.geometry.pages() / length * length;
        self.cursor = (start + length).min(self.geometry.pages());
        self.to_visit = self.to_visit.saturating_sub(self.cursor - start);
        Some(Step::Look(start..self.cursor))
    }

    pub fn saw(
        &mut self,
        start: u64,
        nodes: &[Option<NodeId>],
        mut homes: Vec<Option<&Arc<NodeSet>>>,
    ) {
        let Some(plan) = &self.plan else { return };
        for (home, node) in homes.iter_mut().zip(nodes) {
            *home = home.filter(|_| node.is_some() || self.geometry.places_untouched);
        }
        for one in moves_in_slice(start, &homes, nodes) {
            if homes[(one.page - start) as usize].is_some_and(|home| plan.lets_move(one.from, home))
            {
                self.found.out_of_place += 1;
                let queue = if one.from.is_some() { &mut self.queue } else { &mut self.untouched };
                queue.push_back((one.page, one.to));
            }
        }
    }

    /// The same for transparent huge pages of `parts` pages each. What has no home is not one.
    pub fn saw_huge(
        &mut self,
        start: u64,
        parts: u64,
        nodes: &[Option<NodeId>],
        homes: &[Option<&Arc<NodeSet>>],
    ) {
        let Some(plan) = &self.plan else { return };
        for one in moves_in_slice(start, homes, nodes) {
            let home = homes[(one.page - start) as usize];
            if one.from.is_some() && home.is_some_and(|home| plan.lets_move(one.from, home)) {
                self.found.out_of_place += parts;
                self.huge_queue.push_back((one.page, one.to));
            }
        }
    }

    pub fn end_pass_if_done(&mut self, budget: Rate, now: Duration) {
        let Some(plan) = self.plan.as_ref().filter(|_| !self.has_work()) else { return };
        let Findings { out_of_place, left_behind, refused, refused_by, mixing } =
            std::mem::take(&mut self.found);
        if self.first_part.take().is_some() {
            return self.to_visit = self.geometry.pages();
        }
        let pass = Pass {
            segment: self.geometry.segment,
            out_of_place: Bytes(out_of_place * self.geometry.page.0),
            stuck: Bytes(left_behind * self.geometry.page.0),
            took: now - std::mem::replace(&mut self.since, now),
        };
        self.passes.record(pass, budget, plan.has_homes());
        // A few are always busy, and are found again by the next pass.
        let is_many = refused > (self.geometry.pages() / 500).max(out_of_place / 2);
        (self.refused_by, self.mixing) = (is_many.then_some(refused_by), Some(mixing));
    }
}

#[cfg(test)]
pub(super) mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    pub fn geometry(pages: u64) -> Geometry {
        let page = Bytes::kib(4);
        Geometry {
            segment: Bytes(pages * page.0),
            page,
            pages_a_slice: 16,
            places_untouched: false,
        }
    }

    pub fn plan(nodes: &str) -> Arc<PagePlan> {
        Arc::new(PagePlan::spread_over(nodes.parse().unwrap()))
    }

    /// One pass, on a kernel that moves the pages that it `accepts`. Returns how many it was asked to.
    fn pass(sweep: &mut Sweep, nodes: &mut [Option<NodeId>], accepts: bool) -> usize {
        let (plan, mut asked) = (sweep.plan.clone().unwrap(), 0);
        while let Some(step) = sweep.next_step() {
            if let Step::Look(pages) = step {
                let slice = &nodes[pages.start as usize..pages.end as usize];
                sweep.saw(pages.start, slice, vec![Some(&plan.spread); slice.len()]);
            }
            while let Some(one @ (page, node)) = sweep.queue.pop_front() {
                asked += 1;
                if accepts {
                    nodes[page as usize] = Some(node)
                } else {
                    sweep.found.refused(1, &[one])
                }
            }
            sweep.end_pass_if_done(Rate(Bytes::mib(1)), sweep.since);
        }
        asked
    }

    #[test]
    fn a_plan_starts_a_pass_at_once_and_having_none_is_settled() {
        let mut sweep = Sweep::new(geometry(1 << 28));
        sweep.aim(Some(&plan("0-1")), false, Duration::ZERO);
        assert_eq!((sweep.to_visit, sweep.is_settled()), (1 << 28, false));
        sweep.aim(None, false, Duration::ZERO);
        assert_eq!((sweep.has_work(), sweep.is_settled()), (false, true));
    }

    #[test]
    fn refused_pages_are_reported_unless_they_are_a_few_busy_ones() {
        let refused_by = |pages: usize| {
            let (mut sweep, mut nodes) =
                (Sweep::new(geometry(pages as u64)), vec![Some(NodeId(1)); pages]);
            nodes[..8].fill(Some(NodeId(0)));
            sweep.aim(Some(&plan("1")), false, Duration::ZERO);
            pass(&mut sweep, &mut nodes, false);
            sweep.refused_by
        };
        assert_eq!([refused_by(64), refused_by(30_000)], [Some(NodeSet::single(NodeId(1))), None]);
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default()
        })]

        #[test]
        fn a_pass_brings_every_page_home_from_anywhere_and_the_next_moves_none(
            mut nodes in prop::collection::vec(prop::option::of((0..4u32).prop_map(NodeId)), 1..200),
            cursor in 0..200u64,
            home in prop::sample::select(&["1", "0,2", "1-3"][..]),
        ) {
            let (mut sweep, plan) = (Sweep::new(geometry(nodes.len() as u64)), plan(home));
            let untouched = nodes.iter().filter(|node| node.is_none()).count();
            sweep.cursor = cursor;
            sweep.aim(Some(&plan), false, Duration::ZERO);
            prop_assert!(pass(&mut sweep, &mut nodes, true) <= nodes.len() - untouched);
            prop_assert!(nodes.iter().flatten().all(|&node| plan.spread.contains(node)));
            prop_assert_eq!(nodes.iter().filter(|node| node.is_none()).count(), untouched);
            sweep.aim(Some(&plan), false, Duration::from_secs(600));
            prop_assert_eq!((pass(&mut sweep, &mut nodes, true), sweep.is_settled()), (0, true));
        }
    }
}
