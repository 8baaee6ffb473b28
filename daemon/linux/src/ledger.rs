//! Records of what has been changed on running processes, and taking those changes back.
//!
//! A record is written before each change. Taking a change back needs no write, so it works on a
//! full disk. Records are not synced: a crash of the host ends the processes too.

use std::path::Path;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::steering::process::boot_id;
use crate::{Result, durable};

/// Why changes are taken back.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    /// A daemon starts, and an earlier one may have left changes.
    Start,
    /// `numasteerctl pause`, or `rollback` through the daemon.
    Pause,
    /// The daemon has stopped answering its watchdog, and may yet wake.
    Stall,
    /// The daemon has stopped or was killed. Another may follow.
    Exit,
    /// No daemon will look after this again: the package is removed, or a cluster left the policy.
    Removal,
}

impl Cause {
    /// A daemon that wakes goes on from its records, so they must still be there.
    pub fn keeps_records(self) -> bool {
        self == Self::Stall
    }
}

/// One file of a state directory.
pub trait Record: Serialize + DeserializeOwned {
    const FILE: &str;
    const VERSION: u32;

    /// Puts the originals back, wherever the present value is still ours. Returns what can be put
    /// back only later.
    fn restore(self) -> Result<Option<Self>>;
}

/// Pids and start times mean nothing under another boot.
#[derive(Serialize, Deserialize)]
struct WithBootId<R> {
    boot_id: String,
    #[serde(flatten)]
    record: R,
}

/// Call this before making a change, and make none if it fails.
pub fn write<R: Record>(state_dir: &Path, record: &R) -> Result<()> {
    let stored = WithBootId { boot_id: boot_id()?, record };
    durable::store_for_this_boot(&state_dir.join(R::FILE), R::VERSION, &stored)
}

/// `None` if nothing has been recorded since the last boot.
pub fn read<R: Record>(state_dir: &Path) -> Result<Option<R>> {
    let (path, boot_id) = (state_dir.join(R::FILE), boot_id()?);
    let stored = durable::load_from_this_boot::<WithBootId<R>>(&path, R::VERSION)?;
    Ok(stored.filter(|it| it.boot_id == boot_id).map(|it| it.record))
}

/// Takes back what the record lists. It stays if that fails, for the next attempt.
pub fn release<R: Record>(state_dir: &Path, cause: Cause) -> Result<()> {
    let left = read::<R>(state_dir)?.map_or(Ok(None), R::restore)?;
    match left {
        _ if cause.keeps_records() => Ok(()),
        Some(left) if cause != Cause::Removal => {
            // On a full disk the old record stays, and only claims more than is true.
            let _old_one_stays = write(state_dir, &left);
            Ok(())
        }
        _ => remove::<R>(state_dir),
    }
}

/// Call this once nothing that it lists is in force.
pub fn remove<R: Record>(state_dir: &Path) -> Result<()> {
    durable::remove(&state_dir.join(R::FILE))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each release takes back one change.
    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    struct Slow {
        changes: u32,
    }

    impl Record for Slow {
        const FILE: &str = "slow.json";
        const VERSION: u32 = 1;

        fn restore(self) -> Result<Option<Self>> {
            Ok((self.changes > 1).then(|| Self { changes: self.changes - 1 }))
        }
    }

    #[test]
    fn what_cannot_be_taken_back_yet_stays_on_record_until_a_removal() {
        let left_after = |changes, cause| {
            let state = tempfile::tempdir().unwrap();
            write(state.path(), &Slow { changes }).unwrap();
            release::<Slow>(state.path(), cause).unwrap();
            read::<Slow>(state.path()).unwrap().map(|it| it.changes)
        };
        assert_eq!(left_after(1, Cause::Exit), None);
        assert_eq!(left_after(3, Cause::Exit), Some(2));
        assert_eq!(left_after(3, Cause::Stall), Some(3));
        assert_eq!(left_after(3, Cause::Removal), None);
    }
}
