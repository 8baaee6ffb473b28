//! What the daemon tells a guard, and what the guard reports.

use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use numasteer_linux::steering::process::Process;
use numasteer_model::Bytes;
use numasteer_postgres::vacancy::Signature;
use serde::{Deserialize, Serialize};

use crate::standby::server::Primary;

/// The guard's one argument, as JSON.
#[derive(Clone, Serialize, Deserialize)]
pub struct Orders {
    pub(super) task: Task,
    pub(super) user: String,
    pub(super) primary: Process,
    pub(super) primary_dir: PathBuf,
    pub(super) bin_dir: PathBuf,
    pub(super) host: String,
    pub(super) socket_dir: PathBuf,
    pub(super) port: u16,
    pub(super) max_wal_size: Bytes,
}

#[derive(Clone, Serialize, Deserialize)]
pub enum Task {
    /// Makes the copy, and then guards it, so that the slot spans the time between.
    Copy {
        label: String,
    },
    Guard,
    /// Waits for the guard to end, and stops the standby if that did not.
    Second,
    /// Deletes the copy and ends. The daemon's sandbox may not let it write there itself.
    Discard {
        last_server: Option<Signature>,
    },
}

/// What the guard writes to each connection on its socket.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Report {
    pub primary: Option<Process>,
    /// It has had its slot, so a standby may start.
    pub is_ready: bool,
    pub is_copying: bool,
    /// Goes up whenever the primary may have read its configuration.
    pub reloads: u64,
    /// It is stopping the standby or has done so, and waits for SIGTERM.
    pub ending: Option<Ending>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Ending {
    Dismissed,
    NoDaemon,
    PrimaryRestarted,
    NoRoom(String),
    Failed(String),
}

impl Orders {
    pub fn new(task: Task, primary: &Primary) -> Self {
        let server = &primary.server;
        Self {
            task,
            user: server.owner.name.clone(),
            primary: server.process,
            primary_dir: server.data_dir.clone(),
            bin_dir: server.bin_dir.clone(),
            host: primary.host.clone(),
            socket_dir: server.endpoint().socket_dir,
            port: server.port,
            max_wal_size: primary.max_wal_size,
        }
    }

    /// The program and its arguments.
    pub fn command(&self, state_dir: &Path) -> anyhow::Result<Vec<OsString>> {
        // After an upgrade, the file that has taken our own's place.
        let us = std::env::current_exe()?.into_os_string();
        let us = us.as_bytes().strip_suffix(b" (deleted)").unwrap_or(us.as_bytes());
        Ok(vec![
            std::ffi::OsStr::from_bytes(us).into(),
            "--state-dir".into(),
            std::path::absolute(state_dir)?.into(),
            "--guard-standby".into(),
            serde_json::to_string(self)?.into(),
        ])
    }
}

impl std::fmt::Display for Ending {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(match self {
            Self::Dismissed => "it was stopped",
            Self::NoDaemon => "no daemon has been watching it",
            Self::PrimaryRestarted => "the primary has restarted",
            Self::NoRoom(why) | Self::Failed(why) => why,
        })
    }
}
