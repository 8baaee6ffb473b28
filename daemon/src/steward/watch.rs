//! One running server: each tick observes it, decides, and hands the plan to those that act on it.

use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use anyhow::Result;
use numasteer_linux::steering::maps::Segment;
use numasteer_model::bounds::Bounds;
use numasteer_model::placement::{Plan, Setting, Snapshot, default_budget};
use numasteer_model::policy::{Policy, Strategy};
use numasteer_model::status::{Measures, Report};
use numasteer_model::{Bytes, Pid};
use numasteer_postgres::discover::Postmaster;

use super::act::imprint::Imprint;
use super::act::mover::Mover;
use super::act::pinner::Pinner;
use super::observe::machine::Machine;
use super::observe::memory_limits::MemoryLimits;
use super::observe::observer::Observer;
use super::steering::Steering;
use super::{history, report};

pub struct Watch {
    pub server: Postmaster,
    pub observer: Observer,
    pub pinner: Pinner,
    pub plan: Plan,
    pub limitations: Vec<String>,
    imprint: Imprint,
    resolved: Option<Resolved>,
    /// These two last as long as one segment does.
    memory: Option<(Mover, MemoryLimits)>,
    may_move: bool,
}

struct Resolved {
    from: (Arc<Policy>, Bounds, Bytes),
    setting: Setting,
    /// How the operator's limits, or the machine, narrow the policy.
    notes: Vec<String>,
}

impl Watch {
    pub fn new(server: Postmaster, state_dir: &Path) -> Self {
        Self {
            observer: Observer::new(&server),
            pinner: Pinner::default(),
            plan: Plan::default(),
            limitations: Vec::new(),
            imprint: Imprint::open(state_dir, server.process),
            resolved: None,
            memory: None,
            may_move: false,
            server,
        }
    }

    /// For when CPUs have come or gone, or the watchdog may have freed the backends.
    pub fn start_afresh(&mut self) {
        self.resolved = None;
        complain_of(self.pinner.start_afresh(&mut self.imprint));
    }

    /// Leaves nothing of ours on the server. Its pages stay where they are.
    pub fn let_go(&mut self) {
        (self.plan, self.may_move) = (Plan::default(), false);
        complain_of(self.pinner.free(&mut self.imprint));
        complain_of(self.imprint.reset_segment_policy());
    }

    /// After an error the caller must [`let_go`](Self::let_go): nobody is watching the pools.
    pub fn tick(&mut self, steering: &mut Steering, policy: &Arc<Policy>) -> Result<Report> {
        (self.may_move, self.limitations) = (false, Vec::new());
        let segment = Segment::find(self.server.pid)?;
        let (_, limits) = match &mut self.memory {
            Some(known) if *known.0.segment() == segment => known,
            other => other.insert((Mover::new(segment.clone()), MemoryLimits::of(&segment))),
        };
        let cpus = self.pinner.allowed_cpus(&mut self.imprint)?.clone();
        let from = (policy.clone(), Bounds { cpus, memory: limits.nodes()? }, segment.size());
        let mut setting = self.resolve(&steering.machine, from)?;
        let cpus = self.pinner.reachable_cpus();
        let mut snapshot = self.observer.observe(segment, steering, policy, &setting, &cpus)?;
        self.limitations.extend(self.observer.limitations());
        self.leave_operators_pins(steering, &snapshot);
        // Confining workers without their memory would do harm.
        if setting.topology.nodes.len() > 1 && !self.can_place_pages(&setting) {
            setting.placement.strategy = Strategy::Off;
        }
        snapshot.settled = self.is_settled(&setting);
        if steering.paused {
            self.let_go();
        } else {
            self.plan = steering.controller.decide(&setting, &snapshot, steering.started.elapsed());
            self.act(steering, &setting, &snapshot);
        }
        self.limitations.extend(self.pinner.by_hand.describe());
        let decided = !self.plan.events.is_empty();
        self.observer.attention.observe(&snapshot, decided, steering.started.elapsed());
        self.record(steering, &snapshot);
        Ok(report::with_engine(steering, self, policy, &setting, &snapshot))
    }

    /// Runs a batch if one is due, and returns when the next one is.
    pub fn move_pages(&mut self, steering: &mut Steering) -> Option<Instant> {
        let mover = self.memory.as_mut().filter(|_| self.may_move).map(|(mover, _)| mover);
        if mover.as_ref().is_none_or(|mover| !mover.is_on_first_pass()) {
            steering.board.prepared.set(Some(self.server.process));
        }
        let budget = self.resolved.as_ref()?.setting.placement.move_budget;
        let (pace, now) = (steering.controller.pace(), steering.started.elapsed());
        mover?.work(&mut steering.allowance, &self.observer.map, budget, pace, now)
    }

    pub fn mover(&self) -> Option<&Mover> {
        self.memory.as_ref().map(|(mover, _)| mover)
    }

    pub fn is_settled(&self, setting: &Setting) -> bool {
        let nothing_to_move = setting.topology.nodes.len() == 1 || self.plan.pages.is_none();
        nothing_to_move || self.mover().is_some_and(Mover::is_settled)
    }

    fn resolve(
        &mut self,
        machine: &Machine,
        from: (Arc<Policy>, Bounds, Bytes),
    ) -> Result<Setting> {
        let (policy, bounds, segment) = &from;
        self.resolved.take_if(|Resolved { from: known, .. }| {
            !Arc::ptr_eq(&known.0, policy) || (&known.1, &known.2) != (bounds, segment)
        });
        let resolved = match self.resolved.take() {
            Some(known) => known,
            None => {
                let (mut setting, compromise) = machine.setting(policy, Some(bounds))?;
                if !policy.states_move_budget() {
                    setting.placement.move_budget = default_budget(*segment);
                }
                let no_pinning = setting.layout.no_pinning.as_ref();
                let no_pinning = no_pinning.map(|why| format!("no backend is pinned: {why}"));
                let notes = [bounds.describe(&machine.topology), compromise, no_pinning];
                Resolved { setting, notes: notes.into_iter().flatten().collect(), from }
            }
        };
        self.limitations.extend_from_slice(&resolved.notes);
        Ok(self.resolved.insert(resolved).setting.clone())
    }

    fn leave_operators_pins(&mut self, steering: &mut Steering, snapshot: &Snapshot) {
        let backends: Vec<Pid> = snapshot.backends.iter().map(|backend| backend.pid).collect();
        complain_of(self.pinner.check(&backends, &mut self.imprint));
        let by_hand = self.pinner.by_hand.masks().iter().map(|(&pid, cpus)| {
            (pid, cpus.iter().filter_map(|cpu| steering.machine.node_of(cpu)).collect())
        });
        steering.controller.leave_alone(by_hand.collect());
    }

    fn can_place_pages(&mut self, setting: &Setting) -> bool {
        let limits = self.memory.as_ref().filter(|_| setting.placement.strategy != Strategy::Off);
        let obstacle = limits.and_then(|(_, limits)| limits.obstacle(&setting.layout.memory_nodes));
        self.limitations.extend(obstacle.as_ref().map(|why| format!("no page moves: {why}")));
        obstacle.is_none() && !self.observer.cannot_reach_pages()
    }

    fn act(&mut self, steering: &mut Steering, setting: &Setting, snapshot: &Snapshot) {
        let (plan, several_nodes) = (&self.plan, setting.topology.nodes.len() > 1);
        let changes = several_nodes && (plan.pages.is_some() || !plan.pools.is_empty());
        if (changes || setting.layout.limits_cpus)
            && let Err(why) = steering.watchdog.start(&steering.board.state_dir)
        {
            self.let_go();
            return self.limitations.push(format!("nothing is pinned or moved: {why:#}"));
        }
        let pinned = self.pinner.apply(plan, &setting.layout, &mut self.imprint);
        self.limitations
            .extend(pinned.as_ref().err().map(|why| format!("backends are not pinned: {why}")));
        let Some((mover, limits)) = self.memory.as_mut().filter(|_| several_nodes) else { return };
        mover.aim(plan, snapshot, &mut steering.allowance);
        // Under an operator's memory policy, new pages and backends' own go where that says.
        if !limits.has_policy() {
            if let Err(why) = mover.guide_new_pages(plan, &mut self.imprint) {
                self.limitations.push(format!("new pages are not interleaved: {why}"));
            }
            mover.follow(&pinned.unwrap_or_default(), |pid| self.pinner.pool_of(pid), setting);
        }
        if plan.pages.is_none() {
            return;
        }
        let full = steering.allowance.full.iter();
        let full = full.map(|node| format!("node {node} is full, so no page moves there"));
        self.limitations.extend(full.chain(mover.failure()));
        let pause = if steering.machine.under_memory_pressure(Instant::now()) {
            Some("the host is short of memory, so no page moves for now")
        } else if steering.controller.pace() == 0.0 {
            Some("throughput fell while pages moved, so they rest until the guard knows why")
        } else {
            None
        };
        self.may_move = pause.is_none();
        self.limitations.extend(pause.map(String::from));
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
}

fn complain_of(outcome: numasteer_linux::Result<()>) {
    if let Err(why) = outcome {
        log::error!("could not take a change to the server back: {why}");
    }
}
