//! The two files by which the daemon and the poolers' keeper talk. Each outlives the other.

use std::path::{Path, PathBuf};

use numasteer_linux::steering::process::Process;
use numasteer_linux::{Context, durable};
use numasteer_model::policy::PoolerPolicy;
use numasteer_model::poolers::PoolerStatus;
use numasteer_model::{CpuSet, NodeId, Pid};
use numasteer_postgres::Result;
use serde::{Deserialize, Serialize};

use super::files::{self, ORDERS, REPORT, Readers};

const VERSION: u32 = 1;

/// What the daemon wants.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Orders {
    pub policy: PoolerPolicy,
    /// In the order of their ports.
    pub nodes: Vec<PoolerNode>,
    /// `None` while the daemon has never seen the server.
    pub data_dir: Option<PathBuf>,
    pub sql_user: Option<String>,
    /// The daemon's `PATH`.
    pub search_path: Vec<PathBuf>,
    /// Whether the pools stay at their starting size.
    pub is_paused: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PoolerNode {
    pub node: NodeId,
    pub cpus: CpuSet,
    /// The physical cores among them.
    pub cores: usize,
}

/// What the keeper sees.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Report {
    pub poolers: Vec<NodeReport>,
    /// Whom the poolers refuse though the server would not, and why.
    pub limitations: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct NodeReport {
    pub status: PoolerStatus,
    pub processes: Vec<Process>,
    pub backends: Vec<Pid>,
    /// Backends for each database and role, unless the policy gives that.
    pub pool_size: Option<u32>,
}

/// A report means nothing once its keeper is gone, or the host has restarted.
#[derive(Serialize, Deserialize)]
pub struct SignedReport {
    pub boot_id: String,
    pub keeper: Process,
    pub report: Report,
}

#[derive(Serialize)]
struct Versioned<'a, T> {
    version: u32,
    #[serde(flatten)]
    content: &'a T,
}

impl Orders {
    /// `None` once the poolers are no longer wanted.
    pub fn load(state_dir: &Path) -> Result<Option<Self>> {
        Ok(durable::load(&files::dir(state_dir).join(ORDERS), VERSION)?)
    }

    pub fn store(&self, state_dir: &Path) -> Result<()> {
        files::create(&files::dir(state_dir))?;
        store(&files::dir(state_dir).join(ORDERS), self)
    }
}

impl SignedReport {
    pub fn load(state_dir: &Path) -> Option<Self> {
        durable::load(&files::dir(state_dir).join(REPORT), VERSION).ok().flatten()
    }

    pub fn store(&self, state_dir: &Path) -> Result<()> {
        store(&files::dir(state_dir).join(REPORT), self)
    }
}

/// Not through `durable`, which needs free space.
fn store<T: Serialize>(path: &Path, content: &T) -> Result<()> {
    let json = serde_json::to_vec(&Versioned { version: VERSION, content }).at(path)?;
    files::write(path, &json, Readers::Everyone)
}
