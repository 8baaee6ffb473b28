//! Where backends run and where shared memory lives: observe, decide, reconcile and apply once a
//! second, and move pages in between. It never waits for PostgreSQL.

mod apply;
mod observe;
mod reconcile;
pub mod recorder;
mod report;
mod rest;
mod server;
mod status;
pub mod survey;
pub mod view;
mod worker;

use crate::controller::{Controller, Start};

/// One worker serves all clusters, since they share the nodes, the sampler and the move budget.
pub const CONTROLLER: Controller = Controller {
    name: "placement",
    start: Start::ForTheHost(worker::start),
    may_block: false,
    release: |state_dir, cause| Ok(apply::undo::release(state_dir, cause)?),
    series: report::series,
    facts: report::facts,
    text: |_| Vec::new(),
};
