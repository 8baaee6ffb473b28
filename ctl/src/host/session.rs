//! The host that a command is about: this one, or a captured one.

use std::fs::File;
use std::ops::Deref;
use std::path::Path;

use anyhow::{Context, Result, bail};
use flate2::read::GzDecoder;
use numasteer_controllers::host::Tuner;
use numasteer_controllers::host::needs::Demand;
use numasteer_linux::tuning::policy_files::{Loaded, Loader, Writers};
use numasteer_linux::tuning::{Root, TuningError, topology};
use numasteer_model::host::{ApplyReport, Plan, Verification};
use numasteer_model::layout::Layout;
use numasteer_model::policy::{ClusterPolicy, EngineMode, Policy};
use numasteer_model::status::EngineNeeds;
use tempfile::TempDir;

use crate::CommonOptions;
use crate::failure::BadInput;

pub struct Session<'a> {
    pub options: &'a CommonOptions,
    pub root: Root,
    pub host: EngineHost,
    /// Where `--root` was unpacked, if it is an archive.
    unpacked: Option<TempDir>,
}

impl<'a> Session<'a> {
    pub fn open(options: &'a CommonOptions) -> Result<Self> {
        let bad_root = |why: String| BadInput(format!("--root: {why}"));
        let archive = options.root.as_deref().filter(|path| path.is_file());
        let unpacked =
            archive.map(unpack).transpose().map_err(|why| bad_root(format!("{why:#}")))?;
        let root = match unpacked.as_ref().map(TempDir::path).or(options.root.as_deref()) {
            Some(dir) => Root::at(dir).map_err(|why| bad_root(why.to_string()))?,
            None => Root::live(),
        };
        let host = EngineHost(Tuner::new(root.clone(), &options.state_dir));
        Ok(Self { options, host, root, unpacked })
    }

    pub fn load(&self, source: &str) -> Result<Loaded> {
        self.load_from(source, Writers::Anyone)
    }

    /// The top level is checked against the host as it is planned; each cluster is checked here.
    pub fn load_from(&self, source: &str, writers: Writers) -> Result<Loaded> {
        let loaded = Loader::new([], writers).load(source, &self.root).map_err(failure)?;
        if loaded.policy.has_clusters || !loaded.policy.neighbours.is_empty() {
            let topology = topology::read(&self.root)?.without_our_limits();
            loaded.policy.neighbours_on(&topology).map_err(|error| failure(error.into()))?;
            for policy in loaded.policy.each() {
                Layout::resolve(policy, &topology).map_err(|error| failure(error.into()))?;
            }
        }
        Ok(loaded)
    }

    pub fn refuse_archive(&self) -> Result<()> {
        if self.unpacked.is_some() {
            bail!(BadInput("--root: an archive cannot be changed; unpack it first".into()));
        }
        Ok(())
    }

    /// Asks PostgreSQL, where the policy's host section depends on it. The servers of this
    /// machine say nothing about a captured one.
    pub fn needs(&self, policies: &Policy) -> Result<(ClusterPolicy, Demand)> {
        let launches = policies.each().all(|policy| policy.engine.mode == EngineMode::Launch);
        if !self.root.is_live() && !launches && policies.defaults.host.depends_on_engine() {
            let reason = Some("a captured host has no server to ask".into());
            let data_dir = policies.each().find_map(|policy| policy.engine.data_dir.clone());
            return Ok((
                policies.defaults.clone(),
                EngineNeeds { data_dir, reason, ..Default::default() }.into(),
            ));
        }
        let (policy, mut demand) = Demand::of_all(policies, &self.options.state_dir)?;
        demand.needs.running.take_if(|_| !self.root.is_live());
        Ok((policy, demand))
    }
}

/// A host that is tuned for its engines, whose page size counts where the policy names none.
pub struct EngineHost(Tuner);

impl EngineHost {
    pub fn plan(&self, (policy, engines): &(ClusterPolicy, Demand)) -> Result<Plan, TuningError> {
        let mut plan = self.0.plan(&engines.fitted(policy), &engines.needs)?;
        plan.warnings.extend_from_slice(&engines.left_out);
        Ok(plan)
    }

    pub fn apply(
        &self,
        (policy, engines): &(ClusterPolicy, Demand),
    ) -> Result<ApplyReport, TuningError> {
        let mut report = self.0.apply(&engines.fitted(policy), &engines.needs)?;
        report.notes.extend_from_slice(&engines.left_out);
        Ok(report)
    }

    pub fn verify(
        &self,
        (policy, engines): &(ClusterPolicy, Demand),
    ) -> Result<Verification, TuningError> {
        self.0.verify(&engines.fitted(policy), &engines.needs)
    }
}

impl Deref for EngineHost {
    type Target = Tuner;

    fn deref(&self) -> &Tuner {
        &self.0
    }
}

/// Gives a bad policy its exit status.
pub fn failure(error: TuningError) -> anyhow::Error {
    if error.is_bad_policy() { BadInput(error.to_string()).into() } else { error.into() }
}

fn unpack(archive: &Path) -> Result<TempDir> {
    let dir = tempfile::tempdir()?;
    let file = File::open(archive).with_context(|| archive.display().to_string())?;
    tar::Archive::new(GzDecoder::new(file)).unpack(dir.path()).with_context(|| {
        format!("{} is neither a directory nor a snapshot's .tar.gz", archive.display())
    })?;
    Ok(dir)
}
