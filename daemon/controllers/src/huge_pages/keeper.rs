//! Keeps one segment on huge pages, in short batches of looking and of collapsing.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use numasteer_linux::clock::thread_cpu_time;
use numasteer_linux::steering::maps::Segment;
use numasteer_linux::steering::{headroom, process};
use numasteer_model::huge_pages::{
    Chunk, Chunks, Hold, HugePagesStatus, State, Throttle, Wait, duty,
};
use numasteer_model::{Bytes, NodeId, Pid};
use numasteer_postgres::title;

use super::judge::{Judge, Verdict};
use crate::placement::view::SegmentView;
use crate::runtime::context::ClusterContext;

/// The CPU time after which a batch of looking ends.
const LOOKING: Duration = Duration::from_millis(3);
/// The same for collapsing. A batch delays the queries on its CPU however short it is, so fewer
/// and longer ones delay fewer.
const COLLAPSING: Duration = Duration::from_millis(16);
const SHORTEST_REST: Duration = Duration::from_millis(3);
const WHILE_WAITING: Duration = Duration::from_millis(500);
const WHEN_DONE: Duration = Duration::from_secs(2);

pub struct Keeper {
    size: Bytes,
    chunks: Chunks,
    throttle: Throttle,
    /// Why the queue stands still.
    waiting: Option<String>,
    /// Whether that is only for the guard's baseline.
    is_measuring: bool,
    checkpointer: Option<Pid>,
    /// The view that the guard saw last.
    observed_at: Duration,
    rests_until: Duration,
    clock: Instant,
}

impl Keeper {
    pub fn new(segment: &Segment, size: Bytes) -> Self {
        Self {
            size,
            chunks: Chunks::new(size, segment.size().0 / size.0),
            throttle: Throttle::default(),
            waiting: None,
            is_measuring: false,
            checkpointer: None,
            observed_at: Duration::ZERO,
            rests_until: Duration::ZERO,
            clock: Instant::now(),
        }
    }

    pub fn wants_readings(&self) -> bool {
        self.throttle.wants_readings()
    }

    /// Runs a batch if one is due, and returns the time until the next. It counts in `status`.
    pub fn work(
        &mut self,
        context: &ClusterContext,
        view: &SegmentView,
        status: &mut HugePagesStatus,
    ) -> Result<Duration> {
        let now = self.clock.elapsed();
        if std::mem::replace(&mut self.observed_at, view.at) != view.at {
            self.throttle.observe(view.reading, self.chunks.hottest().is_none(), now);
        }
        if now >= self.rests_until {
            let rest = self.batch(context, view, status)?;
            self.rests_until = self.clock.elapsed() + rest;
        }
        let rest = self.rests_until.saturating_sub(self.clock.elapsed());
        Ok(if self.wants_readings() { rest.min(WHILE_WAITING) } else { rest })
    }

    pub fn state(&self) -> State {
        match self.chunks.hottest() {
            Some(_) if self.waiting.is_some() && !self.is_measuring => State::Held,
            None if self.chunks.has_had_a_pass() => State::Done,
            _ => State::Collapsing,
        }
    }

    /// It goes over every chunk.
    pub fn describe(&self, status: &mut HugePagesStatus) {
        (status.usage.used_bytes, status.usage.huge_bytes) = self.chunks.used_and_huge().unzip();
        status.usage.unavailable_reason =
            (!self.chunks.has_had_a_pass()).then(|| "the first pass is under way".into());
        status.held_bytes = self.chunks.held();
        let most = status.held_bytes.iter().max_by_key(|(_, bytes)| **bytes);
        let held = most.map(|(hold, bytes)| format!("{} {hold}", bytes.human()));
        status.state = self.state();
        status.reason = self.waiting.clone().or(held.filter(|_| status.state == State::Done));
    }

    fn batch(
        &mut self,
        context: &ClusterContext,
        view: &SegmentView,
        status: &mut HugePagesStatus,
    ) -> Result<Duration> {
        let started = thread_cpu_time();
        let topology = context.host.clusters.topology()?;
        let only_node =
            topology.nodes.first().filter(|_| topology.nodes.len() == 1).map(|it| it.id);
        if self.chunks.hottest().is_none() || self.waiting.is_some() {
            self.chunks.begin_pass_if_due(view.segment.signs()?, self.clock.elapsed());
        }
        let mut duty = duty(topology.online_cpus().len(), &view.reading);
        let mut least_rest = SHORTEST_REST;
        if self.chunks.is_in_pass() {
            self.look(&Judge::new(view, self.size, only_node)?, started)?;
        } else if self.chunks.hottest().is_none() {
            self.waiting = None;
            return Ok(WHEN_DONE);
        } else {
            self.waiting = None;
            match self.pace(context, view) {
                Ok(pace) => {
                    duty *= pace;
                    least_rest = self.collapse(context, view, only_node, status, started)?;
                }
                Err(why) => (self.waiting, least_rest) = (Some(why), WHILE_WAITING),
            }
        }
        Ok((thread_cpu_time() - started).mul_f64(1.0 / duty - 1.0).max(least_rest))
    }

    fn pace(&mut self, context: &ClusterContext, view: &SegmentView) -> Result<f64, String> {
        self.is_measuring = false;
        context.permit()?;
        let queued = self.chunks.queued();
        let time = context.host.clusters.budget.get().time_for(queued);
        let pace = self.throttle.pace(queued, time, &view.reading, self.clock.elapsed());
        self.is_measuring = pace == Err(Wait::Baseline);
        pace.map_err(|why| why.to_string())
    }

    fn look(&mut self, judge: &Judge, started: Duration) -> Result<()> {
        while let Some(index) = self.chunks.next_to_look_at() {
            match judge.verdict(index)? {
                Verdict::Leave(chunk, hold) => self.chunks.note(index, chunk, hold),
                Verdict::Collapse { missing, .. } => {
                    self.chunks.note(index, Chunk::Small { missing }, None);
                    self.chunks.enqueue(index, judge.heat(index)?);
                }
            }
            if thread_cpu_time() - started >= LOOKING {
                break;
            }
        }
        self.chunks.end_pass_if_done(thread_cpu_time() - started, self.clock.elapsed());
        Ok(())
    }

    /// Returns the least time to rest.
    fn collapse(
        &mut self,
        context: &ClusterContext,
        view: &SegmentView,
        only_node: Option<NodeId>,
        status: &mut HugePagesStatus,
        started: Duration,
    ) -> Result<Duration> {
        let (segment, clusters) = (&view.segment, &context.host.clusters);
        let checkpointer = self.checkpointer.take().map_or_else(|| checkpointer_of(segment), Ok)?;
        let mut collapser = segment.collapser(checkpointer)?;
        self.checkpointer = Some(checkpointer);
        let mut room = headroom::for_huge_pages(checkpointer, self.size)?;
        let judge = Judge::new(view, self.size, only_node)?;
        while let Some(index) = self.chunks.hottest() {
            // It may have changed since the pass.
            match judge.verdict(index)? {
                Verdict::Leave(chunk, hold) => self.chunks.note(index, chunk, hold),
                Verdict::Collapse { node, missing, first_moves } => {
                    let copied = self.size + Bytes(first_moves.len() as u64 * segment.page_size.0);
                    let is_brief = self.throttle.is_brief(room.needs_compaction(node));
                    if let Err(why) = room.take(node, missing) {
                        self.waiting = Some(why.to_string());
                        if why != Wait::CgroupFull && only_node.is_none() {
                            self.chunks.put_hottest_last();
                        }
                        return Ok(WHILE_WAITING);
                    } else if let Err(wait) =
                        clusters.budget.with(|it| it.take(copied, clusters.uptime()))
                    {
                        return Ok(wait.clamp(SHORTEST_REST, WHEN_DONE));
                    }
                    let is_on_node = first_moves.is_empty()
                        || segment.slice(judge.pages_of(index))?.migrate(&first_moves)?.refused
                            == 0;
                    let attempt = is_on_node
                        .then(|| collapser.collapse(index, self.size, is_brief))
                        .transpose()?;
                    let chunk = judge.state_of(index)?;
                    self.chunks.note(index, chunk, (chunk != Chunk::Huge).then_some(Hold::Busy));
                    if chunk == Chunk::Huge {
                        status.collapsed_bytes += self.size;
                    }
                    if let Some(Err(why)) =
                        attempt.map(|it| self.throttle.record(it, self.clock.elapsed()))
                    {
                        log::debug!("{}", context.cluster.says(&format!("{why}: {attempt:?}")));
                        status.back_offs += 1;
                        self.waiting = Some(why.to_string());
                        return Ok(WHILE_WAITING);
                    }
                }
            }
            self.chunks.drop_hottest();
            if thread_cpu_time() - started >= COLLAPSING || context.why_suspended().is_some() {
                break;
            }
        }
        Ok(SHORTEST_REST)
    }
}

/// Pages are made in its mapping. It lives as long as the segment, is in the server's cgroup, and
/// maps much of the buffers anyway. In the postmaster's they would draw the OOM killer to it.
fn checkpointer_of(segment: &Segment) -> Result<Pid> {
    let is_it = |pid: &Pid| process::title(*pid).is_ok_and(|it| title::is_checkpointer(&it));
    process::children(segment.postmaster)?.into_iter().find(is_it).context("no checkpointer runs")
}
