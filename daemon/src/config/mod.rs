//! The running policy, and every way of changing it: load, check, apply, and only then swap.

pub mod files;
mod lease;
mod loading;
pub mod saved;
mod trial;

use std::collections::BTreeSet;
use std::path::PathBuf;

use numasteer_controllers::host::keeper::HostKeeper;
use numasteer_controllers::host::rivals;
use numasteer_linux::tuning::Root;
use numasteer_model::Pid;
use numasteer_model::host::{ApplyReport, RollbackReport};
use numasteer_model::policy::{ClusterPolicy, EngineMode, Policy, Strategy};
use numasteer_model::protocol::{Applied, Refusal, RefusalKind};
use numasteer_model::status::{ClusterStatus, HostState, Status};

use self::files::{Fingerprint, Sources};
use self::lease::Trial;
use self::loading::CheckedPolicy;
pub use self::loading::load_plain;
use self::saved::{Adjustments, LastApply, Saved};
use crate::Cli;

pub struct Config {
    state_dir: PathBuf,
    started_with: String,
    running: CheckedPolicy,
    /// In force in its place. Any change of the operator's ends it.
    trial: Option<Trial>,
    host: HostKeeper,
    /// The running policy's files, and any others that a refused reload looked for.
    watched: Sources,
    /// Those files at the last attempt to load them.
    tried: Fingerprint,
    last_reload_error: Option<String>,
    /// Saved state that could not be used at the start.
    complaints: Vec<String>,
    has_rival: bool,
    /// The servers that ran at the last check. The host may be tuned again for another.
    met_engines: BTreeSet<Pid>,
}

/// Whether the operator asked for the host to be tuned, or only changed the policy.
#[derive(Clone, Copy, PartialEq)]
pub enum Tuning {
    Ordered,
    IfChanged,
}

impl Config {
    /// Tunes the host. Only a bad policy is an error: a host that refuses is reported.
    pub fn start(cli: &Cli, plain: CheckedPolicy) -> Result<Self, Refusal> {
        let mut complaints = Vec::new();
        let started_with = plain.source.clone();
        let session = Some(LastApply::load(&cli.state_dir, &mut complaints))
            .filter(|last| last.boot_id == boot_id() && last.started_with == started_with);
        let resumed = session.as_ref().and_then(|last| load_plain(&last.source).ok());
        let saved = Adjustments::load(&cli.state_dir, &mut complaints);
        let running = loading::salvage(resumed.unwrap_or(plain), saved, &mut complaints);
        complaints.iter().for_each(|why| log::warn!(event = "saved_state"; "{why}"));
        let state = match session {
            _ if cli.no_host => HostState::Unmanaged,
            Some(last) if last.rolled_back => HostState::RolledBack,
            _ => HostState::Failed,
        };
        let mut host = HostKeeper::new(&cli.state_dir, state);
        if state == HostState::Failed {
            match host.apply(&running.policy) {
                Err(bad) if bad.kind == RefusalKind::BadInput && !running.is_adjusted() => {
                    return Err(bad);
                }
                Err(why) => host.note_failure(&why),
                Ok(_) => {}
            }
        }
        Ok(Self {
            state_dir: cli.state_dir.clone(),
            started_with,
            watched: running.sources.clone(),
            tried: running.fingerprint.clone(),
            running,
            trial: None,
            host,
            last_reload_error: None,
            complaints,
            has_rival: false,
            met_engines: BTreeSet::new(),
        })
    }

    pub fn adjustments(&self) -> &Adjustments {
        &self.running.adjustments
    }

    pub fn sources(&self) -> &Sources {
        &self.watched
    }

    /// The part of the status that is known here.
    pub fn status(&self) -> Status {
        let Adjustments { overrides, pins, .. } = self.running.adjustments.clone();
        let mut status = Status {
            state_dir: self.state_dir.clone(),
            policy_source: self.running.source.clone(),
            overrides,
            no_cluster: ClusterStatus { pins, ..ClusterStatus::default() },
            host: self.host.status().clone(),
            last_reload_error: self.last_reload_error.clone(),
            ..Status::default()
        };
        status.first_mut().limitations.clone_from(&self.complaints);
        status.first_mut().limitations.extend(self.trial_notice());
        status.first_mut().limitations.extend(self.has_rival.then(|| {
            "numad moves the same processes and pages: `systemctl disable --now numad`".into()
        }));
        status
    }

    /// Says whether anything changed, and what there is to know about the host.
    pub fn adjust(
        &mut self,
        change: impl FnOnce(&mut Adjustments),
    ) -> Result<(bool, Vec<String>), Refusal> {
        let before = self.running.adjustments.clone();
        let mut after = before.clone();
        change(&mut after);
        let is_change = after != before;
        let next = loading::load(&self.running.source, after)?;
        next.adjustments.save(&self.state_dir).map_err(|error| {
            RefusalKind::Failed.because(format!("nothing was changed: cannot save {error}"))
        })?;
        let notes = self.swap(next, Tuning::IfChanged).inspect_err(|_| {
            if let Err(error) = before.save(&self.state_dir) {
                log::error!(
                    "a refused override stays saved until the next `set` or `reset`: {error}"
                );
            }
        })?;
        self.complaints.clear();
        Ok((is_change, notes))
    }

    pub fn files_have_changed(&self) -> bool {
        self.tried != self.watched.fingerprint()
    }

    pub fn reload(&mut self, tuning: Tuning) -> Result<Vec<String>, Refusal> {
        // Taken before the reading, so that no later change is missed. A file that this reload
        // is the first to name is not in it, which brings one more reload.
        self.tried = self.watched.fingerprint();
        let before = self.running.policy.clone();
        let mut sought = self.running.sources.clone();
        let adjustments = self.running.adjustments.clone();
        let next = loading::load_noting(&self.running.source, adjustments, &mut sought.files);
        let outcome = next.and_then(|next| self.swap(next, tuning));
        match &outcome {
            Ok(_) if before == self.running.policy => {}
            Ok(_) => log::info!(event = "reload"; "reloaded {}", self.running.source),
            Err(why) => {
                if tuning == Tuning::Ordered || self.last_reload_error != Some(why.to_string()) {
                    log::error!(event = "reload_refused"; "the running policy stays: {why}");
                }
                self.watched = sought;
                self.last_reload_error = Some(why.to_string());
            }
        }
        outcome
    }

    pub fn apply(&mut self, source: &str) -> Result<Applied<ApplyReport>, Refusal> {
        let next = loading::load(source, self.running.adjustments.clone())?;
        self.end_trial();
        let previous_source = self.running.source.clone();
        let state = self.host.state();
        let report = (state != HostState::Unmanaged).then(|| self.host.apply(&next.policy));
        let report = report.transpose()?;
        for loss in next.policy.drops_from(&self.running.policy) {
            log::warn!(event = "dropped"; "{} {loss}", next.source);
        }
        self.install(next);
        let was_rolled_back = state == HostState::RolledBack;
        Ok(Applied { report, previous_source, was_rolled_back, pending_restart: Vec::new() })
    }

    pub fn is_on_trial(&self) -> bool {
        self.trial.is_some()
    }

    pub fn roll_back(&mut self) -> Result<RollbackReport, Refusal> {
        self.end_trial();
        let report = self.host.roll_back()?;
        self.save_session();
        Ok(report)
    }

    /// Before the engine starts, when the huge page pool may need another size.
    pub fn tune_for_launch(&mut self) -> Vec<String> {
        self.end_trial();
        let launches = self.policy().each().any(|it| it.engine.mode == EngineMode::Launch);
        if self.tunes_host() && launches { self.tune_again() } else { Vec::new() }
    }

    pub fn check_host(&mut self, engines: BTreeSet<Pid>) {
        if !engines.is_subset(&self.met_engines) && self.host.awaits_engine(self.policy()) {
            self.tune_again();
        }
        self.met_engines = engines;
        self.host.check_drift();
        let steers = self.policy().each().any(|policy| policy.placement.strategy != Strategy::Off);
        self.has_rival = steers && rivals::numad_runs(&Root::live());
    }

    fn swap(&mut self, next: CheckedPolicy, tuning: Tuning) -> Result<Vec<String>, Refusal> {
        self.end_trial();
        let is_change = tunes_differently(&self.running.policy, &next.policy);
        let left_alone = |why: &str| Vec::from_iter(is_change.then(|| why.to_owned()));
        let mut notes = match (self.host.state(), tuning) {
            (HostState::Unmanaged, _) => left_alone("the daemon runs with --no-host"),
            (HostState::RolledBack, Tuning::IfChanged) => {
                left_alone("the host stays rolled back until `numasteerctl reload`")
            }
            _ if is_change => host_notes(&self.host.apply(&next.policy)?),
            (_, Tuning::Ordered) => self.tune_again(),
            (_, Tuning::IfChanged) => Vec::new(),
        };
        let is_new = |it: &&ClusterPolicy| self.policy().each().all(|old| old.engine != it.engine);
        notes.extend(next.policy.each().filter(is_new).find_map(|it| it.engine.idle_keys()));
        self.install(next);
        Ok(notes)
    }

    fn tune_again(&mut self) -> Vec<String> {
        self.host.apply(&self.policy().clone()).map(|done| host_notes(&done)).unwrap_or_else(
            |why| {
                self.host.note_failure(&why);
                vec![format!("the host settings were not applied: {why}")]
            },
        )
    }

    fn install(&mut self, next: CheckedPolicy) {
        self.watched = next.sources.clone();
        self.tried = next.fingerprint.clone();
        self.running = next;
        self.last_reload_error = None;
        self.save_session();
    }

    fn save_session(&self) {
        let rolled_back = self.host.state() == HostState::RolledBack;
        let (started_with, source) = (self.started_with.clone(), self.running.source.clone());
        let session = match rolled_back || source != started_with {
            true => LastApply { boot_id: boot_id(), started_with, source, rolled_back },
            false => LastApply::default(),
        };
        if let Err(error) = session.save(&self.state_dir) {
            log::warn!("after a crash the daemon would go back to its --policy: {error}");
        }
    }
}

fn host_notes(report: &ApplyReport) -> Vec<String> {
    let skipped = report.skipped_reasons().into_iter().map(|why| format!("skipped {why}"));
    skipped.chain(report.notes.iter().cloned()).collect()
}

fn tunes_differently(old: &Policy, new: &Policy) -> bool {
    let needs = |it: &ClusterPolicy| {
        (it.engine.clone(), it.placement.nodes.clone(), it.pools.nodes.clone())
    };
    let same_needs = old.each().map(needs).eq(new.each().map(needs));
    let (old, new) = (&old.defaults.host, &new.defaults.host);
    old != new || (new.depends_on_engine() && !same_needs)
}

fn boot_id() -> String {
    numasteer_linux::steering::process::boot_id().unwrap_or_default()
}
