//! The host that a command is about: this one, or a captured one.

use std::fs::File;
use std::ops::Deref;
use std::path::Path;

use anyhow::{Context, Result, bail};
use flate2::read::GzDecoder;
use numasteer_linux::tuning::policy_files::{self, Loaded};
use numasteer_linux::tuning::{Host, Root, TuningError};
use numasteer_model::host::{ApplyReport, Plan, Verification};
use numasteer_model::policy::{EngineMode, Policy};
use numasteer_model::status::EngineNeeds;
use numasteer_postgres::needs::Demand;
use tempfile::TempDir;

use crate::Options;
use crate::failure::BadInput;

pub struct Session<'a> {
    pub options: &'a Options,
    pub root: Root,
    pub host: EngineHost,
    /// Where `--root` was unpacked, if it is an archive.
    unpacked: Option<TempDir>,
}

impl<'a> Session<'a> {
    pub fn open(options: &'a Options) -> Result<Self> {
        let bad_root = |why: String| BadInput(format!("--root: {why}"));
        let archive = options.root.as_deref().filter(|path| path.is_file());
        let unpacked =
            archive.map(unpack).transpose().map_err(|why| bad_root(format!("{why:#}")))?;
        let root = match unpacked.as_ref().map(TempDir::path).or(options.root.as_deref()) {
            Some(dir) => Root::at(dir).map_err(|why| bad_root(why.to_string()))?,
            None => Root::live(),
        };
        let host = EngineHost(Host::new(root.clone(), &options.state_dir));
        Ok(Self { options, host, root, unpacked })
    }

    pub fn load(&self, source: &str) -> Result<Loaded> {
        policy_files::load(source, &self.root, &[]).map_err(failure)
    }

    pub fn refuse_archive(&self) -> Result<()> {
        if self.unpacked.is_some() {
            bail!(BadInput("--root: an archive cannot be changed; unpack it first".into()));
        }
        Ok(())
    }

    /// Asks PostgreSQL, where the policy's host section depends on it. The servers of this
    /// machine say nothing about a captured one.
    pub fn needs(&self, policy: &Policy) -> Result<Demand> {
        if !policy.host.depends_on_engine() {
            return Ok(Demand::default());
        }
        if !self.root.is_live() && policy.engine.mode != EngineMode::Launch {
            let reason = Some("a captured host has no server to ask".into());
            let data_dir = policy.engine.data_dir.clone();
            return Ok(EngineNeeds { data_dir, reason, ..Default::default() }.into());
        }
        let mut demand = Demand::of(policy, &self.options.state_dir)?;
        demand.needs.running.take_if(|_| !self.root.is_live());
        Ok(demand)
    }
}

/// A host that is tuned for an engine, whose page size counts where the policy names none.
pub struct EngineHost(Host);

impl EngineHost {
    pub fn plan(&self, policy: &Policy, engine: &Demand) -> Result<Plan, TuningError> {
        self.0.plan(&engine.fitted(policy), &engine.needs)
    }

    pub fn apply(&self, policy: &Policy, engine: &Demand) -> Result<ApplyReport, TuningError> {
        self.0.apply(&engine.fitted(policy), &engine.needs)
    }

    pub fn verify(&self, policy: &Policy, engine: &Demand) -> Result<Verification, TuningError> {
        self.0.verify(&engine.fitted(policy), &engine.needs)
    }
}

impl Deref for EngineHost {
    type Target = Host;

    fn deref(&self) -> &Host {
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
