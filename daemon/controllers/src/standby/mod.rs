//! A copy of a cluster on another node, for reads.

use numasteer_model::{facts, series};

use crate::controller::{Controller, Start};

pub mod guard_process;
mod report;
pub mod server;
pub mod supervisor;
mod worker;

/// A standby is its cluster's engine, so the engine's thread drives the [`supervisor`].
pub const CONTROLLER: Controller = Controller {
    name: "standby",
    start: Start::ForEachCluster(worker::start),
    may_block: false,
    release: worker::release,
    series: |status| series::per_cluster(status, report::series),
    facts: |status| facts::per_cluster(status, report::facts),
    text: |_| Vec::new(),
};
