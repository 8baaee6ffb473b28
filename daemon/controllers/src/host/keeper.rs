//! The host section while the daemon runs: applying it, watching for drift, rolling back.

use std::path::{Path, PathBuf};
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use numasteer_linux::tuning::{Root, TuningError};
use numasteer_model::host::drift::BackOff;
use numasteer_model::host::{ApplyReport, RollbackReport};
use numasteer_model::policy::{ClusterPolicy, Drift, EngineMode, Policy};
use numasteer_model::protocol::{Refusal, RefusalKind};
use numasteer_model::status::{HostState, HostStatus};

use super::needs::{self, Demand};
use super::{Tuner, latency};

/// How long PostgreSQL may take to say what it needs.
const ENGINE_PATIENCE: Duration = Duration::from_secs(40);

pub struct HostKeeper {
    host: Tuner,
    state_dir: PathBuf,
    status: HostStatus,
    /// As last applied.
    policy: ClusterPolicy,
    demand: Demand,
    applied: ApplyReport,
    latency_limit: Option<latency::Held>,
    back_off: BackOff,
    started: Instant,
}

impl HostKeeper {
    pub fn new(state_dir: &Path, state: HostState) -> Self {
        let detail = (state == HostState::Unmanaged).then(|| "started with --no-host".into());
        Self {
            host: Tuner::new(Root::live(), state_dir),
            state_dir: state_dir.into(),
            status: HostStatus { state, detail, ..HostStatus::default() },
            policy: ClusterPolicy::default(),
            demand: Demand::default(),
            applied: ApplyReport::default(),
            latency_limit: None,
            back_off: BackOff::default(),
            started: Instant::now(),
        }
    }

    pub fn status(&self) -> &HostStatus {
        &self.status
    }

    pub fn state(&self) -> HostState {
        self.status.state
    }

    /// Whether the last apply lacked something that a running engine can tell.
    pub fn awaits_engine(&self, policies: &Policy) -> bool {
        let (policy, needs) = (&policies.defaults, &self.demand.needs);
        // Another manager may put settings on the command line, which only a running server shows.
        let was_sized_unseen = policy.host.huge_pool().is_some()
            && policy.engine.mode == EngineMode::Attach
            && needs.running.is_none();
        self.state() == HostState::Applied
            && policy.host.depends_on_engine()
            && (policies.has_clusters || needs.data_dir.is_none() || was_sized_unseen)
    }

    /// On a failure the host, and its status, are as they were.
    pub fn apply(&mut self, policies: &Policy) -> Result<ApplyReport, Refusal> {
        let (policy, demand) = self.ask_engines(policies)?;
        let policy = demand.fitted(&policy);
        let mut report = self.host.apply(&policy, &demand.needs).map_err(refusal)?;
        report.notes.extend_from_slice(&demand.left_out);
        if let Err(why) = demand.remember() {
            log::warn!("cannot keep the servers' sizes for when they are down: {why}");
        }
        let mut skipped = report.skipped_reasons();
        let held = latency::hold(&Root::live(), &policy);
        skipped.extend(held.as_ref().err().map(ToString::to_string));
        self.latency_limit = held.ok().flatten();
        for row in &report.changed {
            let was = row.current.as_deref().unwrap_or("unknown");
            log::info!(
                event = "setting", key = row.key, before = was, after = row.wanted;
                "set {} to {}; it was {was}", row.key, row.wanted
            );
        }
        for why in skipped.iter().filter(|why| !self.status.skipped.contains(why)) {
            log::warn!(event = "skipped"; "skipped {why}");
        }
        let detail = (!report.notes.is_empty()).then(|| report.notes.join("; "));
        self.enter(HostState::Applied, detail);
        self.status.settings = report.watched.len();
        self.status.skipped = skipped;
        (self.policy, self.demand) = (policy, demand);
        (self.applied, self.back_off) = (report.clone(), BackOff::default());
        Ok(report)
    }

    /// Records that the running policy's host section is not in force.
    pub fn note_failure(&mut self, why: &Refusal) {
        log::error!(event = "host_failed"; "the host settings were not applied: {why}");
        self.enter(HostState::Failed, Some(why.to_string()));
    }

    pub fn roll_back(&mut self) -> Result<RollbackReport, Refusal> {
        let report = self.host.rollback(&needs::pool_users(&self.state_dir)).map_err(refusal)?;
        for row in &report.restored {
            log::info!(
                event = "restored", key = row.key, after = row.original;
                "restored {} to {}", row.key, row.original
            );
        }
        if self.state() != HostState::Unmanaged {
            self.enter(HostState::RolledBack, None);
        }
        self.latency_limit = None;
        Ok(report)
    }

    fn enter(&mut self, state: HostState, detail: Option<String>) {
        let corrections = self.status.corrections;
        self.status = HostStatus { state, detail, corrections, ..HostStatus::default() };
    }

    pub fn check_drift(&mut self) {
        if self.state() != HostState::Applied {
            return;
        }
        let found = self.host.drift(&self.applied);
        for drift in found.iter().filter(|drift| !self.status.drift.contains(drift)) {
            let now = drift.current.as_deref().unwrap_or("unknown");
            log::warn!(
                event = "drift", key = drift.key;
                "something set {} to {now}; the policy wants {}", drift.key, drift.wanted
            );
        }
        self.status.drift = found;
        if self.policy.host.drift == Drift::Correct {
            self.correct_drift();
        }
    }

    fn correct_drift(&mut self) {
        let drifted = self.status.drift.iter().map(|drift| drift.key.as_str());
        let keys = self.back_off.due(drifted, self.started.elapsed());
        if keys.is_empty() {
            return;
        }
        let listed = keys.join(", ");
        match self.host.correct(&self.policy, &self.demand.needs, &keys) {
            Ok(report) if report.changed.is_empty() => {}
            Ok(_) => {
                self.status.corrections += 1;
                log::info!(event = "corrected"; "corrected {listed}");
            }
            Err(error) => log::warn!(event = "host_failed"; "cannot correct {listed}: {error}"),
        }
        for key in keys.iter().filter(|key| self.back_off.has_given_up(key)) {
            log::warn!(event = "drift", key; "{key} keeps changing; from now on it is only reported");
        }
        self.status.drift = self.host.drift(&self.applied);
    }

    fn ask_engines(&self, policy: &Policy) -> Result<(ClusterPolicy, Demand), Refusal> {
        let (answer, answered) = mpsc::channel();
        let (policy, state_dir) = (policy.clone(), self.state_dir.clone());
        let ask = move || _ = answer.send(Demand::of_all(&policy, &state_dir));
        thread::Builder::new().spawn(ask).map_err(|error| RefusalKind::Failed.because(error))?;
        let needs = answered.recv_timeout(ENGINE_PATIENCE).map_err(|_| {
            RefusalKind::Failed.because("PostgreSQL did not say in time how much memory it needs")
        })?;
        needs.map_err(|error| RefusalKind::Failed.because(error))
    }
}

pub fn refusal(error: TuningError) -> Refusal {
    if error.is_bad_policy() { RefusalKind::BadInput } else { RefusalKind::Failed }.because(error)
}
