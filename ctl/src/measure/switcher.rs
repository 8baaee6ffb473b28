//! Putting policies in force for a while, through the daemon, and putting things back.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, bail};
use numasteer_linux::tuning::{Root, TuningError, policy_files, topology};
use numasteer_model::layout::Layout;
use numasteer_model::policy::{EngineMode, Policy, shipped};
use numasteer_model::protocol::{Applied, EngineAction, HostState, Request, Status};
use numasteer_model::status::EngineState;
use numasteer_postgres::discover::Postmaster;
use numasteer_postgres::launch;
use serde_json::Value;

use super::interrupt::Interrupt;
use super::own_daemon::{IDLE_POLICY, OwnDaemon};
use crate::CommonOptions;
use crate::failure::BadInput;
use crate::live::client;

/// Prewarming a large server takes minutes.
const ENGINE_PATIENCE: Duration = Duration::from_secs(1800);
const POOLER_PATIENCE: Duration = Duration::from_secs(30);

#[derive(clap::Args)]
pub struct SwitchArgs {
    /// For policies: let the running daemon restart its engine where they differ in settings
    #[arg(long)]
    allow_restart: bool,
    /// For policies, with no daemon running: skip their host sections
    #[arg(long)]
    pub no_host: bool,
}

impl SwitchArgs {
    /// Whether a daemon that runs can switch policies as asked.
    pub fn check(&self, status: &Status) -> anyhow::Result<()> {
        if self.no_host && status.host.state != HostState::Unmanaged {
            bail!(BadInput("--no-host cannot hold for the daemon that is running".into()));
        }
        Ok(())
    }
}

pub struct Candidate {
    /// An absolute path or a shipped name.
    pub source: String,
    policy: Policy,
}

impl Candidate {
    pub fn load(source: &str) -> anyhow::Result<Self> {
        let check = || {
            let policy =
                policy_files::Loader::default().load(source, &Root::live())?.policies.defaults;
            Layout::resolve(&policy, &topology::read(&Root::live())?)?;
            Ok::<_, TuningError>(policy)
        };
        let policy = check().map_err(|error| match error.is_bad_policy() {
            true => anyhow::Error::from(BadInput(error.to_string())),
            false => error.into(),
        })?;
        let source = match shipped::text(source) {
            Some(_) => source.into(),
            None => std::path::absolute(source)?.display().to_string(),
        };
        Ok(Self { source, policy })
    }

    fn launches(&self, state_dir: &Path) -> Option<PathBuf> {
        let policy = &self.policy;
        (policy.engine.mode == EngineMode::Launch).then(|| launch::data_dir(policy, state_dir))
    }
}

pub struct Switcher<'a> {
    socket: PathBuf,
    interrupt: &'a Interrupt,
    may_restart: bool,
    restarted: bool,
    found: Found,
}

/// What ran before the comparison.
enum Found {
    Daemon { source: String, rolled_back: bool },
    Nothing(OwnDaemon),
}

impl<'a> Switcher<'a> {
    pub fn begin(
        candidates: &[Candidate; 2],
        args: &SwitchArgs,
        options: &CommonOptions,
        interrupt: &'a Interrupt,
    ) -> anyhow::Result<Self> {
        let (socket, found) = match client::call_if_running(&options.socket, &Request::Status)? {
            Some(status) => {
                check_running_daemon(candidates, args, &status)?;
                let rolled_back = status.host.state == HostState::RolledBack;
                (
                    options.socket.clone(),
                    Found::Daemon { source: status.policy_source, rolled_back },
                )
            }
            None => {
                let dir = std::path::absolute(options.state_dir.join("compare"))?;
                check_without_daemon(candidates, &dir)?;
                let daemon = OwnDaemon::start(dir, IDLE_POLICY, args.no_host, interrupt)?;
                (daemon.socket(), Found::Nothing(daemon))
            }
        };
        let may_restart = args.allow_restart || matches!(found, Found::Nothing(_));
        Ok(Self { socket, interrupt, may_restart, restarted: false, found })
    }

    /// Returns once the policy's engine and poolers take connections.
    pub fn switch_to(&mut self, candidate: &Candidate) -> anyhow::Result<Status> {
        let mut pending = self.apply(&candidate.source)?;
        pending.extend(self.wait_for_engine(&candidate.policy)?.report.engine.pending_restart);
        if let Some(key) = pending.first() {
            if !self.may_restart {
                let source = &candidate.source;
                bail!(BadInput(format!("{key} in {source} needs a restart: give --allow-restart")));
            }
            self.restarted = true;
            self.restart()?;
            self.wait_for_engine(&candidate.policy)?;
        }
        self.wait_for_poolers(candidate)
    }

    pub fn undo(self) -> anyhow::Result<()> {
        let (source, rolled_back) = match self.found {
            Found::Nothing(daemon) => return daemon.undo(),
            Found::Daemon { ref source, rolled_back } => (source, rolled_back),
        };
        let put_back = || {
            if !self.apply(source)?.is_empty() && self.restarted {
                self.restart()?;
            }
            if rolled_back {
                client::call::<Value>(&self.socket, &Request::Rollback)?;
            }
            anyhow::Ok(())
        };
        put_back().with_context(|| format!("not undone; run `numasteerctl apply {source}`"))
    }

    /// Gives the keys that wait for a restart.
    fn apply(&self, source: &str) -> anyhow::Result<Vec<String>> {
        let request = Request::Apply { source: source.into() };
        Ok(client::call::<Applied<Value>>(&self.socket, &request)?.pending_restart)
    }

    fn restart(&self) -> anyhow::Result<Value> {
        client::call(&self.socket, &Request::Engine { action: EngineAction::Restart })
    }

    fn status(&self) -> anyhow::Result<Status> {
        client::call(&self.socket, &Request::Status)
    }

    fn wait_for_engine(&self, policy: &Policy) -> anyhow::Result<Status> {
        let running = self.interrupt.wait_for(ENGINE_PATIENCE, || {
            let status = self.status()?;
            let engine = &status.report.engine;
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
            let status = self.status()?;
            let poolers = &status.report.poolers;
            reason = poolers.iter().find_map(|pooler| pooler.reason.clone());
            let wanted = candidate.policy.pools.pooler.as_ref().map(|pooler| pooler.port);
            let ready = poolers.first().map(|pooler| pooler.port) == wanted
                && poolers.iter().all(|pooler| pooler.pid.is_some() && pooler.reason.is_none());
            Ok(ready.then_some(status))
        })?;
        let reason = reason.as_deref().unwrap_or("an override from `set` may be in the way");
        settled
            .with_context(|| format!("the poolers are not as {} says: {reason}", candidate.source))
    }
}

/// A comparison never starts, stops or swaps the cluster of a daemon that it found running.
fn check_running_daemon(
    candidates: &[Candidate; 2],
    args: &SwitchArgs,
    status: &Status,
) -> anyhow::Result<()> {
    args.check(status)?;
    if status.paused {
        bail!(BadInput("the daemon is paused, so no policy would act: run `resume`".into()));
    }
    let engine = &status.report.engine;
    let real = |dir: Option<PathBuf>| dir.map(|dir| dir.canonicalize().unwrap_or(dir));
    let launched = real(engine.data_dir.clone().filter(|_| engine.mode == EngineMode::Launch));
    match candidates.iter().find(|it| real(it.launches(&status.state_dir)) != launched) {
        Some(other) => bail!(BadInput(format!(
            "{} must have the running policy's engine.mode and engine.data_dir",
            other.source
        ))),
        None => Ok(()),
    }
}

fn check_without_daemon([first, second]: &[Candidate; 2], state_dir: &Path) -> anyhow::Result<()> {
    let launched = first.launches(state_dir);
    if launched != second.launches(state_dir) {
        bail!(BadInput("the policies must launch the same cluster, or both launch none".into()));
    }
    if let Some(dir) = launched
        && Postmaster::of(&dir)?.is_some()
    {
        let dir = dir.display();
        bail!(BadInput(format!("a server runs in {dir}: stop it, or start its daemon")));
    }
    Ok(())
}
