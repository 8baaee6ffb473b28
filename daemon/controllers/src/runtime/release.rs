//! The one list of what the daemon holds, and how each item is freed from its records.
//!
//! A start, a stop, the watchdog, `numasteerd --release` and `rollback` without a daemon all come
//! here. A running daemon first frees from memory, in `Turns::let_go`, which goes over this list too.

use std::path::Path;

use anyhow::{Context, Result};
pub use numasteer_linux::ledger::Cause;
use numasteer_linux::steering::weights;
use numasteer_postgres::lineup;

use crate::neighbours::limits;
use crate::placement::apply::undo;
use crate::poolers::worker;
use crate::standby::server::{self, readers};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Controller {
    /// CPU masks, cpusets and the segment's memory policy.
    Pins,
    Weights,
    Standby,
    Poolers,
    Neighbours,
}

impl Controller {
    /// Those that wait for another program come last.
    pub const ALL: [Self; 5] =
        [Self::Pins, Self::Weights, Self::Standby, Self::Poolers, Self::Neighbours];

    /// `dir` is a cluster's state directory, or the daemon's. No write to it may be needed.
    fn release(self, dir: &Path, cause: Cause) -> Result<()> {
        match (self, cause) {
            (Self::Pins, _) => undo::release(dir, cause)?,
            (Self::Weights, _) => weights::release(dir, cause)?,
            // A new daemon adopts these as they are.
            (Self::Standby | Self::Poolers, Cause::Start) => {}
            (Self::Standby, Cause::Removal) => server::retire(dir)?,
            (Self::Standby, _) => readers::withdraw(dir)?,
            (Self::Poolers, _) => worker::release(dir, cause == Cause::Removal)?,
            (Self::Neighbours, _) => limits::release(dir, cause)?,
        }
        Ok(())
    }

    fn is_per_cluster(self) -> bool {
        self != Self::Neighbours
    }
}

/// Frees the host and every cluster that a daemon has had, whatever the policy is now.
pub fn everything(state_dir: &Path, cause: Cause) -> Result<()> {
    let clusters = lineup::state_dirs(state_dir);
    let host = [state_dir.to_owned()];
    let steps = Controller::ALL.into_iter().flat_map(|controller| {
        let dirs = if controller.is_per_cluster() { &clusters[..] } else { &host[..] };
        dirs.iter().map(move |dir| (controller, dir.as_path()))
    });
    run(steps, cause)
}

pub fn cluster(dir: &Path, cause: Cause) -> Result<()> {
    let controllers = Controller::ALL.into_iter().filter(|it| it.is_per_cluster());
    run(controllers.map(|controller| (controller, dir)), cause)
}

/// One that fails keeps no other from being freed.
fn run<'a>(steps: impl Iterator<Item = (Controller, &'a Path)>, cause: Cause) -> Result<()> {
    let failures: Vec<String> = steps
        .filter_map(|(controller, dir)| {
            let name = format!("{controller:?}").to_lowercase();
            controller.release(dir, cause).with_context(|| format!("freeing the {name}")).err()
        })
        .map(|why| format!("{why:#}"))
        .collect();
    anyhow::ensure!(failures.is_empty(), failures.join("; "));
    Ok(())
}
