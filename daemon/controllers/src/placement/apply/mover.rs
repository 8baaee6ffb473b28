//! Moving one server's pages, and telling the kernel where its new ones go.

use std::time::{Duration, Instant};

use anyhow::Result;
use numasteer_linux::steering::maps::Segment;
use numasteer_linux::steering::{Moved, load, transparent};
use numasteer_model::{Bytes, NodeId, NodeSet, Rate};

use super::batch::Batch;
use super::files;
use super::heaps::Heaps;
use super::huge;
use super::pages::Pages;
use super::undo::Undo;
use crate::placement::observe::touches::SegmentMap;
use crate::placement::reconcile::allowance::Allowance;
use crate::placement::reconcile::moves::{Job, Moves};
use crate::placement::reconcile::sweep::{Step, Sweep};

const SIZE_AGAIN: Duration = Duration::from_secs(60);

/// Lives as long as one segment does.
pub struct Mover {
    pub moves: Moves,
    pages: Pages,
    /// Where the segment may have transparent huge pages among its small ones.
    huge: Option<Pages>,
    /// That of most of its pages.
    usual_size: Bytes,
    sized_at: Option<Instant>,
    heaps: Heaps,
    /// The nodes of the segment's memory policy, as last set.
    interleaved: NodeSet,
    failure: Option<String>,
}

impl Mover {
    pub fn new(segment: Segment) -> Self {
        let huge_size = transparent::page_size().filter(|_| !segment.has_huge_pages());
        let huge = huge_size.map(|size| Pages { size, segment: segment.clone() });
        let pages = Pages { size: segment.page_size, segment };
        Self {
            moves: Moves::new(pages.geometry()),
            usual_size: pages.size,
            pages,
            huge,
            sized_at: None,
            heaps: Heaps::default(),
            interleaved: NodeSet::default(),
            failure: None,
        }
    }

    pub fn segment(&self) -> &Segment {
        &self.pages.segment
    }

    /// Larger than the segment's own where most of that is on transparent huge pages.
    pub fn page_size(&self) -> Bytes {
        self.usual_size
    }

    /// Has the pages that nobody has touched yet land on these nodes in turn.
    pub fn set_segment_policy(
        &mut self,
        nodes: Option<&NodeSet>,
        undo: &mut Undo,
    ) -> numasteer_linux::Result<()> {
        let Some(nodes) = nodes else { return undo.reset_segment_policy() };
        if *nodes != self.interleaved || !undo.changed().segment_policy {
            undo.declare(|changed| changed.segment_policy = true)?;
            self.segment().interleave_new_pages(nodes)?;
            self.interleaved = nodes.clone();
        }
        Ok(())
    }

    /// Runs one batch, and returns what the kernel confirmed moving. `clock` began at the time
    /// that `reconcile` calls zero.
    pub fn run(
        &mut self,
        job: Job,
        allowance: &mut Allowance,
        map: &SegmentMap,
        budget: Rate,
        clock: Instant,
    ) -> Bytes {
        let paced = Rate(Bytes((budget.0.0 as f64 * self.moves.pace) as u64));
        allowance.pacing.refill(paced, clock.elapsed());
        let (duty, mut batch) = (self.moves.duty(job), Batch::begin(allowance));
        let outcome = match job {
            Job::Segment => self.sweep(&mut batch, map, budget, clock),
            Job::Heaps => {
                self.heaps.work(&mut batch, &mut self.moves);
                Ok(())
            }
            Job::Files => {
                files::work(&mut batch, &mut self.moves.files, self.pages.segment.postmaster);
                Ok(())
            }
        };
        let (took, moved) = batch.end();
        self.moves.rest(took, duty, outcome.is_err(), clock.elapsed());
        allowance.rest_after(took, clock.elapsed());
        self.failure = outcome.err().map(|why| format!("pages are not moving: {why:#}"));
        moved
    }

    pub fn failure(&self) -> Option<String> {
        self.failure.clone().or_else(|| {
            let nodes = self.moves.sweep.refused_by.as_ref()?;
            let has_none_spare = |node: &NodeId| {
                load::free_huge_pages(*node, self.segment().page_size).is_ok_and(|free| free == 0)
            };
            Some(refusal(self.usual_size, nodes, &nodes.iter().filter(has_none_spare).collect()))
        })
    }

    /// The kernel can gather small pages into larger ones at any time. Those of the largest size are
    /// found one by one; one of the sizes between holds for the whole segment.
    pub fn learn_page_size(&mut self) {
        let Some(huge) = &self.huge else { return };
        if self.sized_at.is_some_and(|at| at.elapsed() < SIZE_AGAIN) {
            return;
        }
        self.sized_at = Some(Instant::now());
        match self.segment().moving_size() {
            Ok(size) => self.usual_size = size,
            Err(why) => log::debug!("cannot look for transparent huge pages: {why}"),
        }
        if self.usual_size > self.pages.size && self.usual_size < huge.size {
            self.pages.size = self.usual_size;
            self.moves.sweep = Sweep::new(self.pages.geometry());
        }
    }

    fn sweep(
        &mut self,
        batch: &mut Batch,
        map: &SegmentMap,
        budget: Rate,
        clock: Instant,
    ) -> Result<()> {
        let (sweep, pages) = (&mut self.moves.sweep, &self.pages);
        while batch.has_time()
            && let Some(plan) = sweep.present_plan().cloned()
            && let Some(step) = sweep.next_step()
        {
            match step {
                Step::Look(slice) => {
                    let small = match &self.huge {
                        Some(huge) => huge::look(huge, pages, &slice, &plan, map, sweep)?,
                        None => vec![slice.clone()],
                    };
                    let mut homes = vec![None; (slice.end - slice.start) as usize];
                    for run in small {
                        let places =
                            (run.start - slice.start) as usize..(run.end - slice.start) as usize;
                        homes
                            .splice(places, pages.homes(run, &plan, map, &mut sweep.found.mixing)?);
                    }
                    if homes.iter().any(Option::is_some) {
                        sweep.saw(slice.start, &pages.nodes(slice, map)?, homes);
                    }
                }
                Step::Allocate((page, node)) => {
                    let allocate = || pages.segment.allocate_huge_pages(&[page], node);
                    batch.call(1, pages.size, || allocate().map(|()| Moved::default()))?;
                }
                Step::MoveHuge => {
                    let huge = self.huge.as_ref().unwrap_or(pages);
                    let (found, parts) = (&mut sweep.found, huge.size.0 / pages.size.0);
                    let migrate = |moves: &[_]| {
                        huge.migrate(moves)
                            .inspect(|moved| found.refused(moved.refused * parts, moves))
                    };
                    let left_behind = batch.run(&mut sweep.huge_queue, huge.size, migrate)?;
                    found.left_behind += left_behind * parts;
                }
                Step::Move => {
                    let found = &mut sweep.found;
                    found.left_behind += batch.run(&mut sweep.queue, pages.size, |moves| {
                        pages.migrate(moves).inspect(|moved| found.refused(moved.refused, moves))
                    })?;
                }
            }
            sweep.end_pass_if_done(budget, clock.elapsed());
        }
        Ok(())
    }
}

fn refusal(size: Bytes, nodes: &NodeSet, none_spare: &NodeSet) -> String {
    let size = size.human();
    match none_spare.is_empty() {
        true => format!(
            "the kernel refuses to move pages of {size} to node {nodes}: they are in use for I/O, \
             or no free memory of that size is left there"
        ),
        false => format!(
            "pages of {size} cannot move to node {none_spare}, which has no spare huge page of \
             that size; add some to its nr_hugepages"
        ),
    }
}
