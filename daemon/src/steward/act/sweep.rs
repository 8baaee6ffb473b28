//! Streaming over the segment, a slice at a time, and moving the pages that are out of place.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use anyhow::Result;
use numasteer_linux::steering::{Moved, load};
use numasteer_model::placement::{Mixing, PageMove, PagePlan, Pass, Passes, moves_in_slice};
use numasteer_model::{Bytes, NodeId, NodeSet, Rate};

use super::batch::Batch;
use super::pages::Pages;
use crate::steward::observe::touches::Map;

pub struct Sweep {
    plan: Option<Arc<PagePlan>>,
    cursor: u64,
    /// Pages still to look at in this pass.
    to_visit: u64,
    /// Whether single relations have changed homes since this pass began.
    refined: bool,
    queue: VecDeque<(u64, NodeId)>,
    untouched: VecDeque<(u64, NodeId)>,
    found: Findings,
    /// As of the last whole pass under this plan.
    pub mixing: Option<Mixing>,
    pub refusal: Option<String>,
    pub passes: Passes,
    /// When this pass began or, between passes, when the last one ended.
    since: Instant,
}

#[derive(Default)]
struct Findings {
    out_of_place: u64,
    left_behind: u64,
    refused: u64,
    refused_by: NodeSet,
    mixing: Mixing,
}

impl Sweep {
    pub fn new() -> Self {
        Self {
            plan: None,
            cursor: 0,
            to_visit: 0,
            refined: false,
            queue: VecDeque::new(),
            untouched: VecDeque::new(),
            found: Findings::default(),
            mixing: None,
            refusal: None,
            passes: Passes::default(),
            since: Instant::now(),
        }
    }

    /// `astray` says that samples show more remote accesses than the plan should leave.
    pub fn aim(&mut self, plan: Option<&Arc<PagePlan>>, pages: &Pages, astray: bool) {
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
                *self = Self { plan: plan.cloned(), cursor: self.cursor, mixing, ..Self::new() };
            }
        }
        let Some(plan) = &self.plan else { return };
        let astray = astray && plan.has_homes();
        if astray && self.refusal.is_none() {
            self.passes.hasten();
        }
        if !self.has_work() && (self.refined || self.since.elapsed() >= self.passes.rest(astray)) {
            if std::mem::take(&mut self.refined) {
                self.passes.refine();
            }
            (self.to_visit, self.since) = (pages.count(), Instant::now());
        }
    }

    pub fn has_work(&self) -> bool {
        self.to_visit > 0 || !self.queue.is_empty() || !self.untouched.is_empty()
    }

    pub fn is_hurrying(&self) -> bool {
        self.has_work() && self.passes.is_hurrying()
    }

    pub fn is_settled(&self) -> bool {
        self.plan.is_none() || self.passes.is_settled()
    }

    pub fn work(
        &mut self,
        batch: &mut Batch,
        pages: &Pages,
        map: &Map,
        budget: Rate,
    ) -> Result<()> {
        let Some(plan) = self.plan.clone() else { return Ok(()) };
        while self.has_work() && batch.has_time() {
            if let Some((page, node)) = self.untouched.pop_front() {
                let allocate =
                    || pages.segment.allocate_huge_pages(&[page], node).map(|()| Moved::default());
                batch.call(1, pages.size, allocate)?;
            } else if self.queue.is_empty() {
                self.look_at_next_slice(&plan, pages, map)?;
            } else {
                let found = &mut self.found;
                found.left_behind += batch.run(&mut self.queue, pages.size, |moves| {
                    let moved = pages.migrate(moves)?;
                    if moved.refused > 0 {
                        found.refused += moved.refused;
                        let targets: NodeSet = moves.iter().map(|&(_, node)| node).collect();
                        found.refused_by = found.refused_by.union(&targets);
                    }
                    Ok(moved)
                })?;
            }
            if !self.has_work() {
                self.end_pass(&plan, pages, budget);
            }
        }
        Ok(())
    }

    fn look_at_next_slice(&mut self, plan: &PagePlan, pages: &Pages, map: &Map) -> Result<()> {
        // The same bounds in every pass, and a whole number of turns round the nodes.
        let length = pages.a_slice().next_multiple_of(plan.spread.len().max(1) as u64);
        let start = self.cursor % pages.count() / length * length;
        let slice = start..(start + length).min(pages.count());
        self.cursor = slice.end;
        self.to_visit = self.to_visit.saturating_sub(slice.end - slice.start);

        let nodes = pages.nodes(slice.clone(), map)?;
        let mut homes = pages.homes(slice, plan, map, &mut self.found.mixing)?;
        // An untouched small page will follow the segment's policy; a huge page has none to follow.
        for (home, node) in homes.iter_mut().zip(&nodes) {
            *home = home.filter(|_| node.is_some() || pages.segment.has_huge_pages());
        }
        for PageMove { page, from, to } in moves_in_slice(start, &homes, &nodes) {
            if homes[(page - start) as usize].is_some_and(|home| plan.lets_move(from, home)) {
                self.found.out_of_place += 1;
                if from.is_some() { &mut self.queue } else { &mut self.untouched }
                    .push_back((page, to));
            }
        }
        Ok(())
    }

    fn end_pass(&mut self, plan: &PagePlan, pages: &Pages, budget: Rate) {
        let found = std::mem::take(&mut self.found);
        let pass = Pass {
            segment: pages.segment.size(),
            out_of_place: Bytes(found.out_of_place * pages.size.0),
            stuck: Bytes(found.left_behind * pages.size.0),
            took: std::mem::replace(&mut self.since, Instant::now()).elapsed(),
        };
        self.passes.record(pass, budget, plan.has_homes());
        let has_none_spare = |node: &NodeId| {
            load::free_huge_pages(*node, pages.segment.page_size).is_ok_and(|free| free == 0)
        };
        let empty: NodeSet = found.refused_by.iter().filter(has_none_spare).collect();
        self.refusal = refusal(&found, pages.count(), pages.size, &empty);
        self.mixing = Some(found.mixing);
    }
}

/// Why a pass left pages behind. A few are always busy, and are found again by the next.
fn refusal(found: &Findings, pages: u64, size: Bytes, none_spare: &NodeSet) -> Option<String> {
    if found.refused <= (pages / 500).max(found.out_of_place / 2) {
        return None;
    }
    let (size, nodes) = (size.human(), &found.refused_by);
    Some(match none_spare.is_empty() {
        true => format!(
            "the kernel refuses to move pages of {size} to node {nodes}: they are in use for I/O, \
             or no free memory of that size is left there"
        ),
        false => format!(
            "pages of {size} cannot move to node {none_spare}, which has no spare huge page of \
             that size; add some to its nr_hugepages"
        ),
    })
}

#[cfg(test)]
mod tests {
    use numasteer_linux::steering::maps::Segment;
    use numasteer_model::Pid;

    use super::*;

    #[test]
    fn refused_gigabyte_pages_are_explained_and_a_few_busy_ones_are_not() {
        let node = NodeSet::single(NodeId(1));
        let found = |refused| Findings {
            out_of_place: 8,
            refused,
            refused_by: node.clone(),
            ..Findings::default()
        };
        let why = refusal(&found(8), 64, Bytes::gib(1), &node).unwrap();
        assert!(why.contains("1 GB cannot move to node 1, which has no spare huge page"), "{why}");
        assert_eq!(refusal(&found(1), 64, Bytes::gib(1), &node), None);
        assert_eq!(refusal(&found(8), 30_000, Bytes::kib(4), &NodeSet::new()), None);
    }

    #[test]
    fn a_plan_starts_a_pass_at_once_and_having_none_is_settled() {
        let size = Bytes::kib(4);
        let segment = Segment {
            postmaster: Pid(1),
            addresses: 0..1 << 40,
            inode: 1,
            page_size: size,
            code: 0..0,
        };
        let (pages, mut sweep) = (Pages { segment, size }, Sweep::new());
        sweep.aim(Some(&Arc::new(PagePlan::spread_over("0-1".parse().unwrap()))), &pages, false);
        assert_eq!((sweep.to_visit, sweep.is_settled()), (1 << 28, false));
        sweep.aim(None, &pages, false);
        assert_eq!((sweep.has_work(), sweep.is_settled()), (false, true));
    }
}
