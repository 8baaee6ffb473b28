//! Streaming over the segment, a slice at a time, and moving the pages that are out of place.
//!
//! A new plan gets brisk passes until one finds little. After that, passes follow the buffers that
//! eviction hands to other relations, and grow rarer and slower for as long as they find nothing.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use numasteer_linux::steering::Moved;
use numasteer_linux::steering::maps::Segment;
use numasteer_model::placement::{Mixing, PageMove, PagePlan, moves_in_slice, range_of};
use numasteer_model::{NodeId, NodeSet};
use numasteer_postgres::buffers::BufferMap;

use super::batch::Batch;
use crate::steward::observe::touches::Map;

const SMALL_PAGES_A_SLICE: u64 = 512;
const HUGE_PAGES_A_SLICE: u64 = 64;
/// A page with more buffers than this is judged by an even sample of them.
const BUFFERS_A_PAGE: u64 = 256;
/// The share of one CPU that a pass may take: for a new plan, to follow eviction, for a few
/// relations' new homes, and to check.
const BRISK: f64 = 0.6;
const FOLLOWING: f64 = 0.25;
const REFINING: f64 = 0.02;
const CHECKING: f64 = 0.004;
const REST: (Duration, Duration) = (Duration::from_secs(2), Duration::from_secs(600));
const REST_WHILE_ASTRAY: Duration = Duration::from_secs(20);

pub struct Sweep {
    plan: Option<Arc<PagePlan>>,
    cursor: u64,
    /// Pages still to look at in this pass.
    to_visit: u64,
    queue: VecDeque<(u64, NodeId)>,
    untouched: VecDeque<(u64, NodeId)>,
    out_of_place: u64,
    left_behind: u64,
    /// Since the plan last changed.
    passes: u32,
    rest: Duration,
    pass_ended: Instant,
    counting: Mixing,
    /// As of the last whole pass under this plan.
    pub mixing: Option<Mixing>,
    pub duty: f64,
    pub settled: bool,
}

impl Sweep {
    pub fn new() -> Self {
        Self {
            plan: None,
            cursor: 0,
            to_visit: 0,
            queue: VecDeque::new(),
            untouched: VecDeque::new(),
            out_of_place: 0,
            left_behind: 0,
            passes: 0,
            rest: REST.0,
            pass_ended: Instant::now(),
            counting: Mixing::default(),
            mixing: None,
            duty: BRISK,
            settled: false,
        }
    }

    /// `astray` says that samples show more remote accesses than the plan should leave.
    pub fn aim(&mut self, plan: Option<&Arc<PagePlan>>, segment: &Segment, astray: bool) {
        let refined = self
            .plan
            .as_ref()
            .zip(plan)
            .is_some_and(|(old, new)| old != new && old.has_outline_of(new));
        if refined && self.settled {
            // Single relations change homes all day, and that is no reason for a brisk pass.
            (self.plan, self.to_visit) = (plan.cloned(), segment.pages());
            self.duty = self.duty.max(REFINING);
        } else if self.plan.as_ref() != plan {
            let mixing = self.mixing.take().filter(|_| plan.is_some_and(|plan| plan.has_homes()));
            let to_visit = if plan.is_some() { segment.pages() } else { 0 };
            *self =
                Self { plan: plan.cloned(), cursor: self.cursor, to_visit, mixing, ..Self::new() };
        }
        let Some(plan) = &self.plan else { return };
        let astray = astray && plan.has_homes();
        let rest = if astray { self.rest.min(REST_WHILE_ASTRAY) } else { self.rest };
        if !self.has_work() && self.pass_ended.elapsed() >= rest {
            self.to_visit = segment.pages();
        }
        if astray {
            self.duty = self.duty.max(FOLLOWING);
        }
    }

    pub fn has_work(&self) -> bool {
        self.to_visit > 0 || !self.queue.is_empty() || !self.untouched.is_empty()
    }

    pub fn is_hurrying(&self) -> bool {
        self.has_work() && self.duty >= FOLLOWING
    }

    pub fn has_made_a_pass(&self) -> bool {
        self.passes > 0
    }

    pub fn work(&mut self, batch: &mut Batch, segment: &Segment, map: &Map) -> Result<()> {
        let Some(plan) = self.plan.clone() else { return Ok(()) };
        while self.has_work() && batch.has_time() {
            if let Some((page, node)) = self.untouched.pop_front() {
                let allocate =
                    || segment.allocate_huge_pages(&[page], node).map(|()| Moved::default());
                batch.call(1, segment.page_size, allocate)?;
            } else if self.queue.is_empty() {
                self.look_at_next_slice(&plan, segment, map)?;
            } else {
                self.left_behind += batch
                    .run(&mut self.queue, segment.page_size, |moves| migrate(segment, moves))?;
            }
            if !self.has_work() {
                self.end_pass(&plan, segment);
            }
        }
        Ok(())
    }

    fn look_at_next_slice(&mut self, plan: &PagePlan, segment: &Segment, map: &Map) -> Result<()> {
        let length =
            if segment.has_huge_pages() { HUGE_PAGES_A_SLICE } else { SMALL_PAGES_A_SLICE };
        // The same bounds in every pass, and a whole number of turns round the nodes.
        let length = length.next_multiple_of(plan.spread.len().max(1) as u64);
        let start = self.cursor % segment.pages() / length * length;
        let pages = start..(start + length).min(segment.pages());
        self.cursor = pages.end;
        self.to_visit = self.to_visit.saturating_sub(pages.end - pages.start);

        let nodes = map.nodes_of(segment, pages.clone())?;
        let mut homes = match map {
            _ if !plan.has_homes() => vec![Some(&plan.spread); nodes.len()],
            Map::Buffers { buffers, .. } => {
                homes_by_buffer(plan, pages, segment, buffers, &mut self.counting)?
            }
            Map::Ranges { .. } => {
                let range = |page| {
                    range_of(page * segment.page_size.0, segment.size(), segment.page_size).0
                };
                pages.map(|page| Some(plan.home_of(range(page)))).collect()
            }
            Map::Awaited => vec![None; nodes.len()],
        };
        // An untouched small page will follow the segment's policy; a huge page has none to follow.
        for (home, node) in homes.iter_mut().zip(&nodes) {
            *home = home.filter(|_| node.is_some() || segment.has_huge_pages());
        }
        for PageMove { page, from, to } in moves_in_slice(start, &homes, &nodes) {
            self.out_of_place += 1;
            if from.is_some() { &mut self.queue } else { &mut self.untouched }
                .push_back((page, to));
        }
        Ok(())
    }

    fn end_pass(&mut self, plan: &PagePlan, segment: &Segment) {
        let (found, stuck) =
            (std::mem::take(&mut self.out_of_place), std::mem::take(&mut self.left_behind));
        self.passes += 1;
        self.pass_ended = Instant::now();
        self.mixing = Some(std::mem::take(&mut self.counting));
        self.settled = found <= segment.pages() / 500;
        // Work that keeps coming back is eviction if relations have homes, and futile otherwise.
        let fruitful = !self.settled && stuck <= found / 2 && (self.passes < 3 || plan.has_homes());
        (self.duty, self.rest) = match fruitful {
            true if self.passes < 2 => (BRISK, Duration::ZERO),
            true => (FOLLOWING, Duration::ZERO),
            false => (
                if self.settled { CHECKING } else { FOLLOWING },
                (2 * self.rest).clamp(REST.0, REST.1),
            ),
        };
        if fruitful {
            self.to_visit = segment.pages();
        }
    }
}

fn migrate(segment: &Segment, moves: &[(u64, NodeId)]) -> numasteer_linux::Result<Moved> {
    let pages = || moves.iter().map(|(page, _)| *page);
    segment.slice(pages().min().unwrap_or(0)..pages().max().unwrap_or(0) + 1)?.migrate(moves)
}

fn homes_by_buffer<'a>(
    plan: &'a PagePlan,
    pages: Range<u64>,
    segment: &Segment,
    map: &BufferMap,
    mixing: &mut Mixing,
) -> Result<Vec<Option<&'a Arc<NodeSet>>>> {
    let offsets =
        |pages: Range<u64>| pages.start * segment.page_size.0..pages.end * segment.page_size.0;
    let stride = (segment.page_size.0 / map.block_size()).div_ceil(BUFFERS_A_PAGE).max(1);
    let indexes: Vec<u64> =
        map.buffers_in(&offsets(pages.clone())).step_by(stride as usize).collect();
    let held = map.read(segment, &indexes)?;
    let home = |page: u64| {
        let page = offsets(page..page + 1);
        let inside = map.buffers_in(&page);
        let places = indexes.partition_point(|&index| index < inside.start)
            ..indexes.partition_point(|&index| index < inside.end);
        let overlap = |at: usize| {
            let buffer = map.offsets_of(indexes[at]);
            (held[at], buffer.end.min(page.end) - buffer.start.max(page.start))
        };
        plan.home_of_page(places.map(overlap), mixing)
    };
    Ok(pages.map(home).collect())
}
