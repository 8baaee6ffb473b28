//! Puts a running server's shared memory on transparent huge pages.

mod inspect;
mod judge;
mod keeper;
pub mod report;
mod worker;

use numasteer_model::{facts, series};

pub use self::inspect::inspect;
use crate::controller::{Controller, Start};

pub const CONTROLLER: Controller = Controller {
    name: report::NAME,
    start: Start::ForEachCluster(worker::start),
    // The kernel may compact memory inside a call.
    may_block: true,
    // Huge pages stay, as moved pages do. Nothing else is held.
    release: |_, _| Ok(()),
    series: |status| series::per_cluster(status, report::series),
    facts: |status| facts::per_cluster(status, report::facts),
    text: report::text,
};
