//! Keeps the undo journal in the state directory, under a lock.

use std::fs::{self, DirBuilder, File};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use nix::libc;
use numasteer_linux::tuning::{Root, policy_files};
use numasteer_linux::{Context, Error, Result, durable};
use numasteer_model::host::journal::{Journal, VERSION};

const LOCK: &str = "journal.lock";
pub(super) const STALE: &str =
    "the journal was from before the last boot, which reset every setting; it is dropped";
const LOST: &str = "Settings that it no longer lists stay as they are: a reboot resets them, or \
                    set them by hand (the daemon's log has the earlier values).";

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
    /// What to tell the operator, if `journal` is only what was left of a damaged one.
    pub loss: Option<String>,
    stored: Journal,
    _lock: File,
}

struct Found {
    journal: Journal,
    was_stale: bool,
    /// Why `journal` is only the start of the file.
    damage: Option<Error>,
}

impl Store {
    pub fn dir(&self) -> &Path {
        &self.dir
    }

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
        self.read().map(|found| found.journal).unwrap_or_default()
    }

    /// Why no apply can run until the operator has seen to the journal, if so.
    pub fn damage(&self) -> Option<String> {
        Some(self.refusal(&self.read().ok()?)?.to_string())
    }

    /// Refuses a damaged journal: an apply would take its own earlier values for originals.
    pub fn lock(&self) -> Result<Locked<'_>> {
        let (lock, found) = self.lock_and_read()?;
        self.refusal(&found).map_or_else(|| Ok(self.locked(lock, found)), Err)
    }

    /// Gives what is left of a damaged journal, if anything is.
    pub fn lock_salvaging(&self) -> Result<Locked<'_>> {
        let (lock, found) = self.lock_and_read()?;
        match self.refusal(&found) {
            Some(refusal) if found.journal.is_empty() => Err(refusal),
            _ => Ok(self.locked(lock, found)),
        }
    }

    fn refusal(&self, found: &Found) -> Option<Error> {
        let remedy = match found.journal.is_empty() {
            true => format!("No original is left in it. {LOST} Then delete the file."),
            false => "Run `numasteerctl rollback` to restore what is left of it.".into(),
        };
        let why =
            format!("the undo journal is damaged ({}). {remedy}", found.damage.as_ref()?.cause);
        Some(Error::invalid(self.path.display(), why))
    }

    fn locked(&self, lock: File, Found { journal, was_stale, damage }: Found) -> Locked<'_> {
        let loss = damage.map(|damage| {
            let aside = durable::keep_aside(&self.path, "damaged");
            let kept = aside.map(|it| format!(", and is kept as {}", it.display()));
            let kept = kept.unwrap_or_default();
            format!("The undo journal is damaged ({}){kept}. {LOST}", damage.cause)
        });
        Locked { store: self, stored: journal.clone(), journal, was_stale, loss, _lock: lock }
    }

    fn lock_and_read(&self) -> Result<(File, Found)> {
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
        let found = self.read()?;
        if found.was_stale {
            durable::remove(&self.path)?;
        }
        Ok((lock, found))
    }

    fn read(&self) -> Result<Found> {
        let boot_id = self.root.read("proc/sys/kernel/random/boot_id").ok();
        let is_stale = |journal: &Journal| {
            journal.boot_id.is_some() && boot_id.is_some() && journal.boot_id != boot_id
        };
        let (stored, damage) = match durable::load::<Journal>(&self.path, VERSION) {
            Err(error) if durable::is_damage(&error) => {
                (Some(Journal::salvage(&fs::read(&self.path).at(&self.path)?)), Some(error))
            }
            loaded => (loaded?, None),
        };
        Ok(match stored {
            Some(journal) if !is_stale(&journal) => Found { journal, was_stale: false, damage },
            stale => {
                let journal = Journal { boot_id, ..Journal::default() };
                Found { journal, was_stale: stale.is_some(), damage: None }
            }
        })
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
