//! Getting the engine and its poolers ready for the policy that is on trial under pgbench.

use std::time::Duration;

use anyhow::{Context, bail};
use numasteer_model::policy::{ClusterPolicy, EngineMode};
use numasteer_model::protocol::{EngineAction, Request};
use numasteer_model::status::{EngineState, Status};
use serde_json::Value;

use super::candidate::Candidate;
use super::interrupt::Interrupt;
use super::trial::Daemon;
use crate::failure::BadInput;
use crate::live::client;

/// Prewarming a large server takes minutes.
const ENGINE_PATIENCE: Duration = Duration::from_secs(1800);
const POOLER_PATIENCE: Duration = Duration::from_secs(30);

pub struct Engine<'a> {
    daemon: &'a Daemon,
    interrupt: &'a Interrupt,
    may_restart: bool,
    has_restarted: bool,
}

impl<'a> Engine<'a> {
    pub fn new(daemon: &'a Daemon, interrupt: &'a Interrupt, allow_restart: bool) -> Self {
        let may_restart = allow_restart || matches!(daemon, Daemon::Own(_));
        Self { daemon, interrupt, may_restart, has_restarted: false }
    }

    /// Returns once the engine and the poolers take connections, with the status under `candidate`.
    pub fn prepare_for(&mut self, candidate: &Candidate) -> anyhow::Result<Status> {
        if let Some(key) =
            self.wait_for_engine(&candidate.policy.defaults)?.first().engine.pending_restart.first()
        {
            if !self.may_restart {
                let source = &candidate.source;
                bail!(BadInput(format!("{key} in {source} needs a restart: give --allow-restart")));
            }
            self.has_restarted = true;
            self.restart()?;
            self.wait_for_engine(&candidate.policy.defaults)?;
        }
        Ok(Status { policy_source: candidate.source.clone(), ..self.wait_for_poolers(candidate)? })
    }

    /// After the trial: gives the server the settings of the daemon's own policy again.
    pub fn restore(&self) -> anyhow::Result<()> {
        let restore = || {
            if self.has_restarted
                && !self.daemon.status()?.first().engine.pending_restart.is_empty()
            {
                self.restart()?;
            }
            anyhow::Ok(())
        };
        restore()
            .context("the server may have the compared settings; run `numasteerctl engine restart`")
    }

    fn restart(&self) -> anyhow::Result<Value> {
        client::call(&self.daemon.socket(), &Request::Engine { action: EngineAction::Restart })
    }

    fn wait_for_engine(&self, policy: &ClusterPolicy) -> anyhow::Result<Status> {
        let running = self.interrupt.wait_for(ENGINE_PATIENCE, || {
            let status = self.daemon.status()?;
            let engine = &status.first().engine;
            let why = engine.detail.as_deref().unwrap_or("see the daemon's log");
            match (engine.state, policy.engine.mode) {
                (_, mode) if mode != engine.mode => Ok(None),
                (EngineState::Running, _) | (_, EngineMode::None) => Ok(Some(status)),
                (EngineState::Failed, _) => bail!("the engine failed: {why}"),
                (EngineState::Stopped, _) if engine.detail.is_some() => {
                    bail!("no engine runs: {why}")
                }
                _ => Ok(None),
            }
        })?;
        running.context("the engine did not start")
    }

    fn wait_for_poolers(&self, candidate: &Candidate) -> anyhow::Result<Status> {
        let mut reason = None;
        let settled = self.interrupt.wait_for(POOLER_PATIENCE, || {
            let status = self.daemon.status()?;
            let poolers = &status.first().poolers;
            reason = poolers.iter().find_map(|pooler| pooler.reason.clone());
            let wanted = candidate.policy.defaults.pools.pooler.as_ref().map(|pooler| pooler.port);
            let ready = poolers.first().map(|pooler| pooler.port) == wanted
                && poolers.iter().all(|pooler| pooler.pid.is_some() && pooler.reason.is_none());
            Ok(ready.then_some(status))
        })?;
        let reason = reason.as_deref().unwrap_or("an override from `set` may be in the way");
        settled
            .with_context(|| format!("the poolers are not as {} says: {reason}", candidate.source))
    }
}
