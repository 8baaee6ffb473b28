//! Kernel settings and the huge page pool.

mod apply;
pub mod evidence;
mod files;
mod journal;
pub mod keeper;
mod latency;
pub mod needs;
mod probe;
mod report;
pub mod rivals;
pub mod rollback;
pub mod snapshot;
mod survey;
pub mod tuned;
mod tuner;

pub use self::tuner::Tuner;
use crate::controller::{Controller, Start};

/// It has no worker: a policy comes into force only once its settings have been applied, so the
/// daemon drives the [`keeper`] as it loads one.
pub const CONTROLLER: Controller = Controller {
    name: "host",
    start: Start::NoWorker,
    may_block: true,
    // The settings are meant to outlast the daemon. Only `rollback` restores them, from the journal.
    release: |_, _| Ok(()),
    series: report::series,
    facts: report::facts,
    text: |_| Vec::new(),
};
