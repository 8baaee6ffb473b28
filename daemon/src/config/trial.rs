//! Beginning, renewing and ending a trial of two policies.

use std::time::{Instant, UNIX_EPOCH};

use numasteer_model::policy::Policy;
use numasteer_model::protocol::{Refusal, RefusalKind};
use numasteer_model::status::HostState;
use numasteer_model::trial::{Lease, Side, TERM};

use super::lease::Trial;
use super::saved::Adjustments;
use super::{Config, loading, tunes_differently};

impl Config {
    pub fn begin_trial(
        &mut self,
        sources: &[String; 2],
        is_benchmark: bool,
    ) -> Result<Lease, Refusal> {
        self.end_lapsed_trial();
        if self.trial.is_some() {
            return Err(
                RefusalKind::Busy.because("another live comparison or benchmark is under way")
            );
        }
        let load_both = |adjustments: &Adjustments| {
            let load = |source: &str| match is_benchmark {
                true => loading::load(source, adjustments.clone()),
                false => loading::load_beside(source, adjustments, &self.running.policy),
            };
            Ok::<_, Refusal>([load(&sources[0])?, load(&sources[1])?])
        };
        let candidates = load_both(&self.running.adjustments)?;
        let [a, b] = [0, 1].map(|side| &candidates[side].policy);
        let mut notes = Vec::new();
        let overridden =
            Vec::from_iter(self.running.adjustments.overrides.keys().cloned()).join(", ");
        if !overridden.is_empty() {
            let plain = load_both(&Adjustments::default());
            if a == b && plain.is_ok_and(|[a, b]| a.policy != b.policy) {
                return Err(RefusalKind::BadInput.because(format!(
                    "what `set` gave ({overridden}) holds under both policies, and leaves no \
                     difference; `numasteerctl reset` drops it"
                )));
            }
            notes.push(format!("what `set` gave holds under both policies: {overridden}"));
        }
        if a.defaults.host != b.defaults.host && !self.tunes_host() {
            notes.push(
                "their `host` sections are not compared: the daemon leaves the host alone".into(),
            );
        }
        // By the clock, so that a lease from before a restart is never taken for this one.
        let id = UNIX_EPOCH.elapsed().unwrap_or_default().as_micros() as u64;
        let lease = Lease::new(id, [a, b], notes);
        self.trial = Some(Trial {
            lease: id,
            candidates,
            is_benchmark,
            side: None,
            until: Instant::now() + TERM,
        });
        Ok(lease)
    }

    /// Returns whether that was a change.
    pub fn hold_trial(&mut self, lease: u64, side: Side) -> Result<bool, Refusal> {
        self.end_lapsed_trial();
        let ended = "the trial has ended: the policy was changed, or the lease was not renewed";
        let trial = self.trial.as_ref().filter(|trial| trial.lease == lease);
        let trial = trial.ok_or_else(|| RefusalKind::Failed.because(ended))?;
        let (is_change, next) = (trial.side != Some(side), &trial.candidates[side as usize]);
        if is_change {
            if self.tunes_host() && tunes_differently(self.policy(), &next.policy) {
                self.host.apply(&next.policy)?;
            }
            log::info!(event = "trial"; "{} is in force, on trial", next.source);
        }
        if let Some(trial) = &mut self.trial {
            (trial.side, trial.until) = (Some(side), Instant::now() + TERM);
        }
        Ok(is_change)
    }

    /// Before an engine starts. That ends a live trial, and is part of a benchmark.
    pub fn prepare_engine_start(&mut self) -> Vec<String> {
        if !self.trial.as_ref().is_some_and(|trial| trial.is_benchmark) {
            return self.tune_for_launch();
        }
        let notes = if self.tunes_host() { self.tune_again() } else { Vec::new() };
        // The lease cannot be renewed while huge pages are being reserved.
        if let Some(trial) = &mut self.trial {
            trial.until = Instant::now() + TERM;
        }
        notes
    }

    pub fn release_trial(&mut self, lease: u64) {
        if self.trial.as_ref().is_some_and(|trial| trial.lease == lease) {
            self.end_trial();
        }
    }

    pub fn has_lapsed_trial(&self) -> bool {
        self.trial.as_ref().is_some_and(|trial| Instant::now() >= trial.until)
    }

    pub fn end_lapsed_trial(&mut self) {
        if self.has_lapsed_trial() {
            self.end_trial();
        }
    }

    pub fn end_trial(&mut self) {
        let trial = self.trial.take();
        let Some(tried) = trial.as_ref().and_then(Trial::in_force) else { return };
        if self.tunes_host() && tunes_differently(&tried.policy, &self.running.policy) {
            self.tune_again();
        }
        log::info!(event = "trial"; "the trial is over, and {} is in force", self.running.source);
    }

    /// Those on trial, or else the running ones.
    pub fn policy(&self) -> &Policy {
        &self.trial.as_ref().and_then(Trial::in_force).unwrap_or(&self.running).policy
    }

    pub(super) fn trial_notice(&self) -> Option<String> {
        let trial = self.trial.as_ref()?;
        let (tried, live) =
            (&trial.in_force()?.source, if trial.is_benchmark { "" } else { " --live" });
        Some(format!("{tried} is in force for now, while `bench compare{live}` tries it"))
    }

    pub(super) fn tunes_host(&self) -> bool {
        matches!(self.host.state(), HostState::Applied | HostState::Failed)
    }
}
