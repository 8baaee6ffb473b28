//! The two policies of a comparison, and whether they can be tried here.

use std::path::{Path, PathBuf};

use anyhow::bail;
use numasteer_linux::tuning::{Root, TuningError, policy_files, topology};
use numasteer_model::layout::Layout;
use numasteer_model::policy::{EngineMode, Policy, shipped};
use numasteer_model::status::{ClusterStatus, HostState, Status};
use numasteer_postgres::discover::Postmaster;
use numasteer_postgres::launch;

use crate::failure::BadInput;

#[derive(clap::Args)]
pub struct TrialArgs {
    /// For policies: let the running daemon restart its engine, or stop its poolers or standby, where they differ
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
    pub policy: Policy,
}

impl Candidate {
    pub fn load(source: &str) -> anyhow::Result<Self> {
        let check = || {
            let policy = policy_files::Loader::default().load(source, &Root::live())?.policy;
            Layout::resolve(&policy.defaults, &topology::read(&Root::live())?)?;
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

    /// What serves clients for `cluster` now, and would not under this policy.
    fn stops(&self, cluster: &ClusterStatus) -> Option<String> {
        let policy = self.policy.of(&cluster.name);
        let port = policy.and_then(|it| it.pools.pooler.as_ref()).map(|pooler| pooler.port);
        if let Some(pooler) = cluster.poolers.first().filter(|it| Some(it.port) != port) {
            return Some(format!("the pooler on port {}", pooler.port));
        }
        let stays_a_standby = policy.is_some_and(|it| it.engine.standby_of.is_some());
        (cluster.standby.is_some() && !stays_a_standby)
            .then(|| format!("the standby {}", cluster.name))
    }

    fn launches(&self, state_dir: &Path) -> Option<PathBuf> {
        let policy = &self.policy.defaults;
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
    for (candidate, cluster) in
        candidates.iter().flat_map(|it| status.clusters.iter().map(move |cluster| (it, cluster)))
    {
        if let Some(what) = candidate.stops(cluster).filter(|_| !args.allow_restart) {
            let source = &candidate.source;
            bail!(BadInput(format!(
                "{source} would stop {what}, and drop clients: give --allow-restart"
            )));
        }
    }
    if status.first().paused {
        bail!(BadInput("the daemon is paused, so no policy would act: run `resume`".into()));
    }
    let engine = &status.first().engine;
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
