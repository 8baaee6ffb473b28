//! Which of one server's pages move next, and when: the segment's, a backend's or a file's.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use numasteer_model::observation::Cluster;
use numasteer_model::placement::Plan;
use numasteer_model::{NodeId, NodeSet, Pid};

use super::files::Files;
use super::sweep::{Geometry, Sweep};

const AFTER_FAILURE: Duration = Duration::from_secs(5);
const SHORTEST_REST: Duration = Duration::from_millis(10);
/// How soon a backend's heap follows it, however long the segment's rest.
const FOLLOW_WITHIN: Duration = Duration::from_millis(100);
/// The share of one CPU that moving private pages may take.
const HEAP_DUTY: f64 = 0.5;
const FILES_DUTY: f64 = 0.25;
/// How far above its floor the remote share must be to look for buffers that changed hands.
const ASTRAY: f64 = 0.08;
/// In CPUs: a backend that runs more has its heap brought first.
const BUSY: f64 = 0.01;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Job {
    Heaps,
    Segment,
    Files,
}

/// Lives as long as one segment does.
pub struct Moves {
    pub sweep: Sweep,
    pub files: Files,
    /// Backends whose private pages have yet to follow them.
    heaps: BTreeMap<Pid, NodeId>,
    busy: BTreeSet<Pid>,
    /// The share of the budget, and of the usual CPU time, that it may take. At 0 nothing moves.
    pub pace: f64,
    /// Whether the server is steady, with its remote share at the floor. No pass need check that.
    looks_right: bool,
    next_batch: Duration,
}

/// The nodes over which untouched pages are to be interleaved. Huge pages have no such policy.
pub fn segment_policy(plan: &Plan, has_huge_pages: bool) -> Option<&NodeSet> {
    plan.pages.as_ref().map(|pages| &*pages.spread).filter(|it| !it.is_empty() && !has_huge_pages)
}

impl Moves {
    pub fn new(geometry: Geometry) -> Self {
        Self {
            sweep: Sweep::new(geometry),
            files: Files::default(),
            heaps: BTreeMap::new(),
            busy: BTreeSet::new(),
            pace: 0.0,
            looks_right: false,
            next_batch: Duration::ZERO,
        }
    }

    /// Returns whether a brisk pass begins, in which each page may be dearer than in the last.
    pub fn aim(
        &mut self,
        plan: &Plan,
        pace: f64,
        is_steady: bool,
        seen: &Cluster,
        now: Duration,
    ) -> bool {
        // New small pages follow the segment's policy, so a plan for them alone needs no pass.
        let pages = plan.pages.as_ref();
        let pages = pages.filter(|it| !it.moves_nothing() || self.sweep.geometry.places_untouched);
        let floor = self.floor(plan).map_or(1.0, |(floor, _)| floor);
        let astray = plan.borrowed.is_empty()
            && seen.remote_share.is_some_and(|remote| remote > floor + ASTRAY);
        self.looks_right = is_steady && !astray;
        let was_hurrying = self.sweep.is_hurrying();
        self.sweep.aim(pages, astray, now);
        let had_files = self.files.has_work();
        let copied_from = plan.pages.iter().filter(|_| seen.reads_files);
        self.files.aim(copied_from.flat_map(|pages| pages.busy_relations()), now);
        if !had_files && self.files.has_work() {
            self.next_batch = self.next_batch.min(now + FOLLOW_WITHIN);
        }
        let busy = seen.backends.iter().filter(|backend| backend.load.running > BUSY);
        self.busy = busy.map(|backend| backend.pid).collect();
        self.pace = if plan.pages.is_some() { pace } else { 0.0 };
        let begins = !was_hurrying && self.sweep.is_hurrying();
        self.next_batch = if begins { now } else { self.next_batch };
        begins
    }

    /// Queues the heaps of backends that have just `joined` a pool, and drops those in none.
    pub fn follow(
        &mut self,
        joined: Vec<(Pid, NodeId)>,
        is_pinned: impl Fn(Pid) -> bool,
        now: Duration,
    ) {
        if !joined.is_empty() {
            self.next_batch = self.next_batch.min(now + FOLLOW_WITHIN);
        }
        self.heaps.extend(joined);
        self.heaps.retain(|&pid, _| is_pinned(pid));
    }

    /// Busy backends' heaps come first, then a new plan's buffers, then idle heaps, then files.
    pub fn next_job(&self) -> Option<(Duration, Job)> {
        let is_urgent = self.heaps.keys().any(|pid| self.busy.contains(pid));
        let job = match () {
            () if self.pace == 0.0 => return None,
            () if is_urgent || !self.heaps.is_empty() && !self.sweep.is_on_first_pass() => {
                Job::Heaps
            }
            () if self.files.has_work() && !self.sweep.is_on_first_pass() => Job::Files,
            () if self.looks_right && self.sweep.passes.only_checks() => return None,
            () => self.sweep.has_work().then_some(Job::Segment)?,
        };
        Some((self.next_batch, job))
    }

    pub fn is_at_rest(&self) -> bool {
        let has_more = !self.heaps.is_empty() || self.files.has_work();
        self.sweep.is_settled() && (!has_more || self.pace == 0.0)
    }

    /// One that is `under_way` is finished first.
    pub fn next_heap(&self, under_way: Option<Pid>) -> Option<(Pid, NodeId)> {
        let rank = |(pid, _): &(&Pid, _)| (Some(**pid) == under_way, self.busy.contains(pid));
        self.heaps.iter().max_by_key(rank).map(|(&pid, &node)| (pid, node))
    }

    pub fn heap_is_done(&mut self, pid: Pid) {
        self.heaps.remove(&pid);
    }

    /// What the job may take of a CPU. Ask before the batch, which may end the pass.
    pub fn duty(&self, job: Job) -> f64 {
        self.pace
            * match job {
                Job::Heaps => HEAP_DUTY,
                Job::Segment => self.sweep.passes.duty(),
                Job::Files => FILES_DUTY,
            }
    }

    pub fn rest(&mut self, batch: Duration, duty: f64, has_failed: bool, now: Duration) {
        let rest = batch.mul_f64(1.0 / duty - 1.0).max(SHORTEST_REST);
        self.next_batch = now + if has_failed { AFTER_FAILURE } else { rest };
    }

    pub fn floor(&self, plan: &Plan) -> Option<(f64, String)> {
        let unmixed = Default::default();
        let homeless = plan.pages.as_ref().is_none_or(|pages| !pages.has_homes());
        let mixing = self.sweep.mixing.as_ref().or(homeless.then_some(&unmixed))?;
        Some(plan.reach.as_ref()?.floor(mixing))
    }
}

#[cfg(test)]
mod tests {
    use super::super::sweep::tests::{geometry, plan};
    use super::*;

    const NOW: Duration = Duration::from_secs(9);

    fn aimed(pace: f64) -> Moves {
        let (mut moves, plan) =
            (Moves::new(geometry(64)), Plan { pages: Some(plan("1")), ..Plan::default() });
        assert!(moves.aim(&plan, pace, false, &Cluster::default(), NOW));
        moves
    }

    #[test]
    fn a_busy_backends_heap_goes_before_a_new_plan_and_an_idle_ones_after() {
        let mut moves = aimed(1.0);
        moves.follow([1, 2, 3].map(|pid| (Pid(pid), NodeId(1))).into(), |pid| pid != Pid(3), NOW);
        assert_eq!(moves.next_job(), Some((NOW, Job::Segment)));
        moves.busy.insert(Pid(1));
        assert_eq!(moves.next_job(), Some((NOW, Job::Heaps)));
        let next = [None, Some(Pid(2)), Some(Pid(3))].map(|it| moves.next_heap(it).unwrap().0);
        assert_eq!(next, [1, 2, 1].map(Pid));
    }

    #[test]
    fn the_guard_slows_or_stops_it_and_a_failure_is_tried_again_later() {
        let rest = |pace, has_failed| {
            let mut moves = aimed(pace);
            moves.rest(Duration::from_millis(60), moves.duty(Job::Segment), has_failed, NOW);
            (moves.next_job().unwrap().0 - NOW).as_secs_f64() * 1000.0
        };
        let rests = [rest(1.0, false), rest(0.5, false), rest(1.0, true)];
        assert_eq!(rests.map(f64::round), [40.0, 140.0, 5000.0]);
        assert_eq!(aimed(0.0).next_job(), None);
    }
}
