//! One running server: a tick of observing and deciding, and the batches between ticks.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use numasteer_linux::steering::maps::Segment;
use numasteer_model::placement::{Plan, Setting, Snapshot};
use numasteer_model::policy::{Policy, Strategy};
use numasteer_model::status::{EngineState, Measures, Report};
use numasteer_model::{NodeId, NodeSet, Pid};
use numasteer_postgres::discover::Postmaster;

use super::act::batch::Batch;
use super::act::heaps::Heaps;
use super::act::imprint::Imprint;
use super::act::pinner::Pinner;
use super::act::sweep::Sweep;
use super::observe::observer::Observer;
use super::steering::Steering;
use super::{history, report};

/// A server that ran before we came may have its pages well placed, by an earlier daemon. They
/// are left alone for as long as it takes to see that.
const FIRST_LOOK: Duration = Duration::from_secs(15);
const AFTER_MOVE_FAILURE: Duration = Duration::from_secs(5);
/// The share of one CPU that moving private pages may take.
const HEAP_DUTY: f64 = 0.5;
/// How far above its floor the remote share must be to look for buffers that changed hands.
const ASTRAY: f64 = 0.08;

pub struct Watch {
    pub server: Postmaster,
    pub observer: Observer,
    pub pinner: Pinner,
    pub sweep: Sweep,
    pub plan: Plan,
    pub limitations: Vec<String>,
    imprint: numasteer_linux::Result<Imprint>,
    /// For the policy that it was resolved from; with it, what had to give.
    setting: Option<(Arc<Policy>, Setting, Option<String>)>,
    heaps: Heaps,
    busy: BTreeSet<Pid>,
    /// The nodes of the segment's memory policy, as last set.
    interleaved: NodeSet,
    hands_off_until: Instant,
    next_batch: Instant,
    move_failure: Option<String>,
    may_move: bool,
}

impl Watch {
    pub fn new(server: Postmaster, state_dir: &Path) -> Self {
        let now = Instant::now();
        let age = std::time::UNIX_EPOCH
            .elapsed()
            .unwrap_or_default()
            .as_secs()
            .saturating_sub(server.process.unix_start_time());
        Self {
            observer: Observer::new(&server),
            pinner: Pinner::default(),
            sweep: Sweep::new(),
            plan: Plan::default(),
            limitations: Vec::new(),
            imprint: Imprint::open(state_dir, server.process),
            setting: None,
            heaps: Heaps::default(),
            busy: BTreeSet::new(),
            interleaved: NodeSet::new(),
            hands_off_until: if age > 2 * FIRST_LOOK.as_secs() { now + FIRST_LOOK } else { now },
            next_batch: now,
            move_failure: None,
            may_move: false,
            server,
        }
    }

    pub fn note_new_hardware(&mut self) {
        self.setting = None;
        self.pinner.distrust();
        self.observer.reopen_sampler();
    }

    pub fn let_go(&mut self) {
        if let Ok(imprint) = &mut self.imprint
            && let Err(why) = self.pinner.free(imprint)
        {
            log::error!("could not free the engine's CPUs: {why}");
        }
    }

    pub fn tick(
        &mut self,
        steering: &mut Steering,
        policy: &Arc<Policy>,
        state: EngineState,
    ) -> Result<Report> {
        (self.may_move, self.limitations) = (false, Vec::new());
        if steering.paused {
            self.stand_down();
        }
        let segment = Segment::find(self.server.pid)?;
        if self.observer.segment.as_ref() != Some(&segment) {
            (self.sweep, self.interleaved) = (Sweep::new(), NodeSet::new());
        }
        let mut setting = self.resolve(steering, policy).inspect_err(|_| self.stand_down())?;
        let mut snapshot = self.observer.observe(segment.clone(), steering, policy, &setting)?;
        self.limitations.extend(self.observer.limitations());
        // Confining workers without their memory would do harm.
        if self.observer.cannot_reach_pages() && setting.topology.nodes.len() > 1 {
            setting.placement.strategy = Strategy::Off;
        }
        snapshot.settled = self.is_settled(&setting);
        if state == EngineState::Prewarming {
            snapshot.transient_load = 0.0;
        }
        if !steering.paused {
            self.plan = steering.controller.decide(&setting, &snapshot, steering.started.elapsed());
            self.act(steering, &setting, &snapshot, &segment);
        }
        self.record(steering, &snapshot);
        self.note_prepared(steering);
        Ok(report::with_engine(steering, self, policy, &setting, &snapshot))
    }

    /// Runs a batch if one is due, and returns when the next one is.
    pub fn move_pages(&mut self, steering: &mut Steering) -> Option<Instant> {
        let (Some(segment), Some((_, setting, _))) = (&self.observer.segment, &self.setting) else {
            return None;
        };
        if !self.may_move || !(self.sweep.has_work() || self.heaps.has_work(|_| true)) {
            return None;
        }
        if Instant::now() < self.next_batch {
            return Some(self.next_batch);
        }
        steering.allowance.pacing.refill(setting.placement.move_budget, steering.started.elapsed());
        let mut batch = Batch::begin(&mut steering.allowance);
        // Busy backends' heaps come first, then buffers that are out of place, then idle heaps.
        let is_busy = |pid| self.busy.contains(&pid);
        let heaps_next = self.heaps.has_work(is_busy)
            || self.heaps.has_work(|_| true)
                && (self.sweep.has_made_a_pass() || !self.sweep.has_work());
        let (duty, outcome) = if heaps_next {
            self.heaps.work(&mut batch, is_busy);
            (HEAP_DUTY, Ok(()))
        } else {
            (self.sweep.duty, self.sweep.work(&mut batch, segment, &self.observer.map))
        };
        let rest = batch.end().mul_f64(1.0 / duty - 1.0).max(Duration::from_millis(10));
        self.next_batch = Instant::now() + if outcome.is_ok() { rest } else { AFTER_MOVE_FAILURE };
        self.move_failure = outcome.err().map(|why| format!("pages are not moving: {why:#}"));
        self.note_prepared(steering);
        Some(self.next_batch)
    }

    pub fn is_settled(&self, setting: &Setting) -> bool {
        setting.topology.nodes.len() == 1 || self.plan.pages.is_none() || self.sweep.settled
    }

    fn stand_down(&mut self) {
        self.let_go();
        self.heaps = Heaps::default();
        (self.plan.pools, self.plan.borrowed, self.plan.tenants) = Default::default();
    }

    fn resolve(&mut self, steering: &Steering, policy: &Arc<Policy>) -> Result<Setting> {
        let (_, setting, compromise) =
            match self.setting.take().filter(|(from, ..)| Arc::ptr_eq(from, policy)) {
                Some(resolved) => self.setting.insert(resolved),
                None => {
                    let allowed = self.imprint.as_ref().ok().and_then(Imprint::original_cpus);
                    let (setting, compromise) =
                        steering.machine.setting(policy, allowed).map_err(|why| anyhow!(why))?;
                    self.setting.insert((policy.clone(), setting, compromise))
                }
            };
        self.limitations.extend(compromise.clone());
        self.limitations.extend(
            setting.layout.no_pinning.iter().map(|why| format!("no backend is pinned: {why}")),
        );
        Ok(setting.clone())
    }

    fn act(
        &mut self,
        steering: &mut Steering,
        setting: &Setting,
        snapshot: &Snapshot,
        segment: &Segment,
    ) {
        let imprint = match &mut self.imprint {
            Ok(imprint) => imprint,
            Err(why) => return self.limitations.push(format!("nothing is pinned or moved: {why}")),
        };
        let joined =
            self.pinner.apply(&self.plan, &setting.layout, imprint).unwrap_or_else(|why| {
                self.limitations.push(format!("backends are not pinned: {why}"));
                Vec::new()
            });
        if setting.topology.nodes.len() == 1 {
            return;
        }
        let pages = self.plan.pages.as_ref();
        let spread = pages.map(|pages| NodeSet::clone(&pages.spread)).unwrap_or_default();
        if spread != self.interleaved {
            let set = match pages {
                Some(_) => (imprint.declare(|changed| changed.segment_policy = true))
                    .and_then(|()| segment.interleave_new_pages(&spread)),
                None => imprint.reset_segment_policy(),
            };
            match set {
                Ok(()) => self.interleaved = spread,
                Err(why) => self.limitations.push(format!("new pages are not interleaved: {why}")),
            }
        }

        let floor = self.floor().map_or(1.0, |(floor, _)| floor);
        let astray = self.plan.borrowed.is_empty()
            && snapshot.remote_share.is_some_and(|remote| remote > floor + ASTRAY);
        let undecided = setting.placement.strategy == Strategy::Adaptive
            && pages.is_some_and(|pages| !pages.has_homes());
        let held_back = undecided && Instant::now() < self.hands_off_until;
        let had_work = self.sweep.is_hurrying();
        self.sweep.aim(pages.filter(|_| !held_back), segment, astray);
        if !had_work && self.sweep.is_hurrying() {
            steering.allowance.pacing.relearn();
            self.next_batch = Instant::now();
        }
        self.follow_with_heaps(&joined, setting, snapshot);
        self.open_allowance(steering, snapshot);
    }

    fn follow_with_heaps(&mut self, joined: &[Pid], setting: &Setting, snapshot: &Snapshot) {
        let with_memory = || {
            setting
                .topology
                .nodes
                .iter()
                .filter(|node| node.has_usable_memory())
                .map(|node| node.id)
        };
        for &pid in joined.iter().filter(|_| self.plan.pages.is_some()) {
            let node = self
                .pinner
                .members
                .get(&pid)
                .and_then(|&pool| setting.topology.nearest(pool, with_memory()));
            node.into_iter().for_each(|node| self.heaps.follow(pid, node));
            self.next_batch = self.next_batch.min(Instant::now() + Duration::from_millis(100));
        }
        self.heaps.retain(|pid| self.pinner.members.contains_key(&pid));
        self.busy = snapshot
            .backends
            .iter()
            .filter(|one| one.load.running > 0.01)
            .map(|one| one.pid)
            .collect();
    }

    fn open_allowance(&mut self, steering: &mut Steering, snapshot: &Snapshot) {
        let room: BTreeMap<NodeId, _> =
            snapshot.nodes.iter().map(|(&node, state)| (node, state.room)).collect();
        let allowance = &mut steering.allowance;
        let page_size =
            self.observer.segment.as_ref().map(|segment| segment.page_size).unwrap_or_default();
        allowance.full = allowance
            .full
            .iter()
            .filter(|node| room.get(node).is_none_or(|room| *room < page_size))
            .collect();
        allowance.room = room;
        self.limitations.extend(
            allowance
                .full
                .iter()
                .map(|node| format!("node {node} is full, so no page moves there")),
        );
        self.limitations.extend(self.move_failure.clone());
        self.may_move = !steering.machine.under_memory_pressure();
        if !self.may_move {
            self.limitations.push("the host is short of memory, so no page moves for now".into());
        }
    }

    pub fn floor(&self) -> Option<(f64, String)> {
        let unmixed = Default::default();
        let homeless = self.plan.pages.as_ref().is_some_and(|pages| !pages.has_homes());
        let mixing = self.sweep.mixing.as_ref().or(homeless.then_some(&unmixed))?;
        Some(self.plan.reach.as_ref()?.floor(mixing))
    }

    fn record(&mut self, steering: &Steering, snapshot: &Snapshot) {
        let waiting = snapshot.backends.iter().map(|backend| backend.load.waiting).sum();
        let cpu_wait = self.observer.backends.counts_waiting.then_some(waiting);
        let measures =
            Measures { remote_share: snapshot.remote_share, tps: snapshot.tps, cpu_wait };
        let events = std::mem::take(&mut self.plan.events);
        events.iter().for_each(history::log);
        steering.board.history.with(|history| {
            history.measure(measures, snapshot.settled, Instant::now());
            events.into_iter().for_each(|event| history.record(event, measures, Instant::now()));
        });
    }

    fn note_prepared(&self, steering: &Steering) {
        if !self.may_move || !self.sweep.has_work() || self.sweep.has_made_a_pass() {
            steering.board.prepared.set(Some(self.server.process));
        }
    }
}
