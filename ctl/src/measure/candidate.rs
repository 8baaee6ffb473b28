//! The two policies of a comparison, and whether they can be tried here.

use std::path::{Path, PathBuf};

use anyhow::bail;
use numasteer_linux::tuning::{Root, TuningError, policy_files, topology};
use numasteer_model::layout::Layout;
use numasteer_model::policy::{ClusterPolicy, EngineMode, shipped};
use numasteer_model::protocol::{HostState, Status};
use numasteer_postgres::discover::Postmaster;
use numasteer_postgres::launch;

use crate::failure::BadInput;

#[derive(clap::Args)]
pub struct TrialArgs {
    /// For policies: let the running daemon restart its engine where they differ in settings
    #[arg(long)]
    pub allow_restart: bool,
    /// For policies, with no daemon running: skip their host sections
    #[arg(long)]
    pub no_host: bool,
}

impl TrialArgs {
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
    pub policy: ClusterPolicy,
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

/// A comparison never starts, stops or swaps the cluster of a daemon that it found running.
pub fn check_running_daemon(
    candidates: &[Candidate; 2],
    args: &TrialArgs,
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

pub fn check_without_daemon(
    [first, second]: &[Candidate; 2],
    state_dir: &Path,
) -> anyhow::Result<()> {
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
