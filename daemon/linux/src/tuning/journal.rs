//! Keeps the undo journal in the state directory, under a lock.

use std::fs::{DirBuilder, File};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use numasteer_model::host::journal::{Journal, VERSION};

use super::{Root, policy_files};
use crate::{Context, Result, durable};

const LOCK: &str = "journal.lock";
pub(super) const STALE: &str =
    "the journal was from before the last boot, which reset every setting; it is dropped";

#[derive(Clone, Debug)]
pub(super) struct Store {
    root: Root,
    dir: PathBuf,
    path: PathBuf,
}

/// The journal while no other apply or rollback can run. The lock goes with the process.
pub(super) struct Locked<'a> {
    store: &'a Store,
    pub journal: Journal,
    pub was_stale: bool,
    stored: Journal,
    _lock: File,
}

impl Store {
    pub fn new(root: &Root, state_dir: &Path) -> Self {
        // A captured tree has its own journal, or its values could be rolled back onto this host.
        let tree = root.path("").into_os_string().into_encoded_bytes();
        let hash =
            tree.iter().fold(0u64, |hash, byte| hash.wrapping_mul(1_000_003) ^ u64::from(*byte));
        let name = if root.is_live() {
            "journal.json".into()
        } else {
            format!("journal-{hash:016x}.json")
        };
        Self { root: root.clone(), dir: state_dir.into(), path: state_dir.join(name) }
    }

    pub fn exists(&self) -> Result<bool> {
        self.path.try_exists().at(&self.path)
    }

    /// Whether there is a journal, or an apply that is about to write one.
    pub fn is_in_use(&self) -> Result<bool> {
        let is_locked = File::open(self.dir.join(LOCK)).is_ok_and(|lock| lock.try_lock().is_err());
        Ok(is_locked || self.exists()?)
    }

    /// For those who only look: a journal that is stale or closed to them is as none.
    pub fn peek(&self) -> Journal {
        self.read().map(|(journal, _)| journal).unwrap_or_default()
    }

    pub fn lock(&self) -> Result<Locked<'_>> {
        let place = format!("keeping the undo journal in {} (see --state-dir)", self.dir.display());
        DirBuilder::new().recursive(true).mode(0o755).create(&self.dir).doing(&place)?;
        if self.root.is_live() {
            // Whoever can write the journal chooses what root writes to the kernel.
            policy_files::check_path(if self.exists()? { &self.path } else { &self.dir })
                .doing(&place)?;
        }
        let mut options = File::options();
        options.create(true).append(true).mode(0o600).custom_flags(libc::O_NOFOLLOW);
        let lock = options.open(self.dir.join(LOCK)).doing(&place)?;
        lock.lock().doing(&place)?;
        let (journal, was_stale) = self.read()?;
        if was_stale {
            durable::remove(&self.path)?;
        }
        Ok(Locked { store: self, stored: journal.clone(), journal, was_stale, _lock: lock })
    }

    fn read(&self) -> Result<(Journal, bool)> {
        let boot_id = self.root.read("proc/sys/kernel/random/boot_id").ok();
        let is_stale = |journal: &Journal| {
            journal.boot_id.is_some() && boot_id.is_some() && journal.boot_id != boot_id
        };
        match durable::load::<Journal>(&self.path, VERSION)? {
            Some(journal) if !is_stale(&journal) => Ok((journal, false)),
            stale => Ok((Journal { boot_id, ..Journal::default() }, stale.is_some())),
        }
    }
}

impl Locked<'_> {
    /// Returns once the journal is on disk.
    pub fn save(&mut self) -> Result<()> {
        if self.journal == self.stored {
            return Ok(());
        } else if self.journal.is_empty() {
            durable::remove(&self.store.path)?;
        } else {
            durable::store(&self.store.path, VERSION, &self.journal)?;
        }
        self.stored = self.journal.clone();
        Ok(())
    }
}
