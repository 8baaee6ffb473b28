//! What `status` says of a server.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::placement::status::SegmentStatus;
use crate::policy::EngineMode;
use crate::{Bytes, Pid};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct EngineStatus {
    pub mode: EngineMode,
    pub state: EngineState,
    /// Why the engine is in this state, where that needs saying.
    pub detail: Option<String>,
    pub pid: Option<Pid>,
    pub major_version: Option<u32>,
    pub data_dir: Option<PathBuf>,
    pub bin_dir: Option<PathBuf>,
    pub user: Option<String>,
    pub socket_dir: Option<PathBuf>,
    pub port: Option<u16>,
    /// Times that the daemon restarted a launched engine after it died.
    pub restarts: u32,
    /// Policy keys that differ from what the server was launched with.
    pub pending_restart: Vec<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum EngineState {
    /// The policy names no engine.
    #[default]
    None,
    Stopped,
    Starting,
    Prewarming,
    /// It takes connections and is prewarmed.
    Running,
    Stopping,
    /// It did not start, or died; another try follows.
    Failed,
}

/// What the host must provide for the engine that a policy describes.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct EngineNeeds {
    pub data_dir: Option<PathBuf>,
    /// The size of the shared segment at the next start, as PostgreSQL itself gives it.
    pub segment_bytes: Option<Bytes>,
    /// Why `segment_bytes` is unavailable.
    pub reason: Option<String>,
    /// The segment of the server that runs now, if one does.
    pub running: Option<SegmentStatus>,
}
