//! `standby.json`: what shows that a directory is the very copy that we made.

use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, UNIX_EPOCH};

use numasteer_linux::steering::process::{self, Process};
use numasteer_linux::{Context, durable};
use numasteer_postgres::Result;
use serde::{Deserialize, Serialize};

const FILE: &str = "standby.json";
const VERSION: u32 = 2;

pub const CONTROL: &str = "global/pg_control";
pub const SIGNAL: &str = "standby.signal";

/// Written before the first byte of a copy, and only for a directory that was empty.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Record {
    pub data_dir: PathBuf,
    pub system_id: i64,
    /// Format 1 has none, and none of the fields after `copier`.
    pub directory: Option<Identity>,
    /// The pg_basebackup of format 1, which ran with no guard.
    pub copier: Option<Process>,
    /// What pg_basebackup was told to write in `backup_label`.
    #[serde(default)]
    pub label: String,
    pub seal: Option<Seal>,
    /// The last run of the primary that was seen to have all that the copy has.
    pub source: Option<Run>,
    /// It was found under a record of format 1, so nothing shows that we made it.
    #[serde(default)]
    pub is_adopted: bool,
}

/// What no restore, copy or reuse of a name carries over. Inode numbers alone are reused at once.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Identity {
    inode: u64,
    /// Some file systems do not keep it.
    pub born: Option<Duration>,
}

/// Taken when the copy is complete. Promotion removes the signal file, and it cannot be put back.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Seal {
    pub control: Identity,
    signal: Identity,
    /// Moving the file away and back changes this.
    signal_changed: (i64, i64),
}

/// One run of a server. Its files cannot be restored while it lasts.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Run {
    pub process: Process,
    boot_id: String,
}

impl Record {
    pub fn load(state_dir: &Path) -> Result<Option<Self>> {
        Ok(durable::load(&state_dir.join(FILE), VERSION)?)
    }

    /// The guard reads it as the database's user, whatever our umask.
    pub fn store(&self, state_dir: &Path) -> Result<()> {
        let path = state_dir.join(FILE);
        durable::store(&path, VERSION, self)?;
        Ok(fs::set_permissions(&path, fs::Permissions::from_mode(0o644)).at(&path)?)
    }
}

impl Identity {
    pub fn of(path: &Path) -> Option<Self> {
        let about = fs::metadata(path).ok()?;
        let born = about.created().ok().and_then(|at| at.duration_since(UNIX_EPOCH).ok());
        Some(Self { inode: about.ino(), born })
    }
}

impl Seal {
    pub fn of(data_dir: &Path) -> Option<Self> {
        let signal = data_dir.join(SIGNAL);
        let about = fs::metadata(&signal).ok()?;
        Some(Self {
            control: Identity::of(&data_dir.join(CONTROL))?,
            signal: Identity::of(&signal)?,
            signal_changed: (about.ctime(), about.ctime_nsec()),
        })
    }
}

impl Run {
    pub fn of(process: Process) -> Result<Self> {
        Ok(Self { process, boot_id: process::boot_id()? })
    }

    pub fn is_alive(&self) -> bool {
        self.process.is_alive() && process::boot_id().is_ok_and(|now| now == self.boot_id)
    }
}
