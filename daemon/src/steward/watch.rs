//! One running server: each tick observes it, decides, and hands the plan to those that act on it.

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant, UNIX_EPOCH};

use anyhow::{Result, anyhow};
use numasteer_linux::steering::maps::Segment;
use numasteer_model::placement::{Plan, Setting, Snapshot};
use numasteer_model::policy::{Policy, Strategy};
use numasteer_model::status::{Measures, Report};
use numasteer_postgres::discover::Postmaster;

use super::act::imprint::Imprint;
use super::act::mover::Mover;
use super::act::pinner::Pinner;
use super::observe::observer::Observer;
use super::steering::Steering;
use super::{history, report};

pub struct Watch {
    pub server: Postmaster,
    pub observer: Observer,
    pub pinner: Pinner,
    pub plan: Plan,
    pub limitations: Vec<String>,
    imprint: numasteer_linux::Result<Imprint>,
    resolved: Option<Resolved>,
    mover: Option<Mover>,
    may_move: bool,
}

struct Resolved {
    from: Arc<Policy>,
    setting: Setting,
    /// What had to give, if CPUs that the policy counts on are gone.
    compromise: Option<String>,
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
            mover: None,
            may_move: false,
            server,
        }
    }

    pub fn note_new_hardware(&mut self) {
        self.resolved = None;
        self.pinner.distrust();
        self.observer.reopen_sampler();
    }

    pub fn let_go(&mut self) {
        (self.plan.pools, self.plan.borrowed, self.plan.tenants) = Default::default();
        if let Ok(imprint) = &mut self.imprint
            && let Err(why) = self.pinner.free(imprint)
        {
            log::error!("could not free the engine's CPUs: {why}");
        }
    }

    /// After an error the caller must [`let_go`](Self::let_go): nobody is watching the pools.
    pub fn tick(&mut self, steering: &mut Steering, policy: &Arc<Policy>) -> Result<Report> {
        (self.may_move, self.limitations) = (false, Vec::new());
        let segment = Segment::find(self.server.pid)?;
        if self.mover.as_ref().is_none_or(|mover| mover.segment != segment) {
            let started = UNIX_EPOCH + Duration::from_secs(self.server.process.unix_start_time());
            self.mover = Some(Mover::new(segment.clone(), started.elapsed().unwrap_or_default()));
        }
        let mut setting = self.resolve(steering, policy)?;
        let mut snapshot = self.observer.observe(segment, steering, policy, &setting)?;
        self.limitations.extend(self.observer.limitations());
        // Confining workers without their memory would do harm.
        if self.observer.cannot_reach_pages() && setting.topology.nodes.len() > 1 {
            setting.placement.strategy = Strategy::Off;
        }
        snapshot.settled = self.is_settled(&setting);
        if steering.paused {
            self.let_go();
        } else {
            self.plan = steering.controller.decide(&setting, &snapshot, steering.started.elapsed());
            self.act(steering, &setting, &snapshot);
        }
        let decided = !self.plan.events.is_empty();
        self.observer.attention.observe(&snapshot, decided, steering.started.elapsed());
        self.record(steering, &snapshot);
        Ok(report::with_engine(steering, self, policy, &setting, &snapshot))
    }

    /// Runs a batch if one is due, and returns when the next one is.
    pub fn move_pages(&mut self, steering: &mut Steering) -> Option<Instant> {
        let mover = self.mover.as_mut().filter(|_| self.may_move);
        if mover.as_ref().is_none_or(|mover| !mover.is_on_first_pass()) {
            steering.board.prepared.set(Some(self.server.process));
        }
        let budget = self.resolved.as_ref()?.setting.placement.move_budget;
        steering.allowance.pacing.refill(budget, steering.started.elapsed());
        mover?.work(&mut steering.allowance, &self.observer.map)
    }

    pub fn is_settled(&self, setting: &Setting) -> bool {
        let nothing_to_move = setting.topology.nodes.len() == 1 || self.plan.pages.is_none();
        nothing_to_move || self.mover.as_ref().is_some_and(Mover::is_settled)
    }

    pub fn floor(&self) -> Option<(f64, String)> {
        self.mover.as_ref()?.floor(&self.plan)
    }

    fn resolve(&mut self, steering: &Steering, policy: &Arc<Policy>) -> Result<Setting> {
        let resolved = match self.resolved.take().filter(|known| Arc::ptr_eq(&known.from, policy)) {
            Some(known) => known,
            None => {
                let allowed = self.imprint.as_ref().ok().and_then(Imprint::original_cpus);
                let (setting, compromise) =
                    steering.machine.setting(policy, allowed).map_err(|why| anyhow!(why))?;
                Resolved { from: policy.clone(), setting, compromise }
            }
        };
        let Resolved { setting, compromise, .. } = self.resolved.insert(resolved);
        let no_pinning =
            setting.layout.no_pinning.as_ref().map(|why| format!("no backend is pinned: {why}"));
        self.limitations.extend(compromise.clone().into_iter().chain(no_pinning));
        Ok(setting.clone())
    }

    fn act(&mut self, steering: &mut Steering, setting: &Setting, snapshot: &Snapshot) {
        let imprint = match &mut self.imprint {
            Ok(imprint) => imprint,
            Err(why) => return self.limitations.push(format!("nothing is pinned or moved: {why}")),
        };
        let pinned = self.pinner.apply(&self.plan, &setting.layout, imprint);
        self.limitations
            .extend(pinned.as_ref().err().map(|why| format!("backends are not pinned: {why}")));
        let Some(mover) = self.mover.as_mut().filter(|_| setting.topology.nodes.len() > 1) else {
            return;
        };
        if let Err(why) = mover.guide_new_pages(&self.plan, imprint) {
            self.limitations.push(format!("new pages are not interleaved: {why}"));
        }
        mover.aim(&self.plan, setting, snapshot, &mut steering.allowance);
        if self.plan.pages.is_none() {
            return;
        }
        mover.follow(&pinned.unwrap_or_default(), &self.pinner.members, setting);
        let full = steering
            .allowance
            .full
            .iter()
            .map(|node| format!("node {node} is full, so no page moves there"));
        self.limitations.extend(full.chain(mover.failure()));
        self.may_move = !steering.machine.under_memory_pressure(Instant::now());
        if !self.may_move {
            self.limitations.push("the host is short of memory, so no page moves for now".into());
        }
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
