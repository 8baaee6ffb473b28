//! One PgBouncer for each node.

use numasteer_model::{facts, series};

use crate::controller::{Controller, Start};

pub mod keeper_process;
pub mod pgbouncer;
mod report;
mod worker;

pub const CONTROLLER: Controller = Controller {
    name: "poolers",
    start: Start::ForEachCluster(worker::start),
    may_block: true,
    release: worker::release,
    series: |status| series::per_cluster(status, report::series),
    facts: |status| facts::per_cluster(status, report::facts),
    text: |_| Vec::new(),
};
