//! Freeing what the records list: at a start and a stop, from the watchdog, and with no daemon.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
pub use numasteer_linux::ledger::Cause;
use numasteer_postgres::lineup;

use crate::registry::REGISTRY;

/// Frees the host and every cluster that a daemon has had, whatever the policy is now.
pub fn everything(state_dir: &Path, cause: Cause) -> Result<()> {
    in_dirs(&lineup::state_dirs(state_dir), cause)
}

/// One that fails keeps no other from being freed.
pub(super) fn in_dirs(dirs: &[PathBuf], cause: Cause) -> Result<()> {
    let mut failures = Vec::new();
    for controller in REGISTRY {
        for dir in dirs {
            let released = (controller.release)(dir, cause).context(controller.name);
            failures.extend(released.err().map(|why| format!("{why:#}")));
        }
    }
    ensure!(failures.is_empty(), "could not free {}", failures.join("; "));
    Ok(())
}
