//! CPU weights for kinds of backend.

mod family;
mod keeper;
mod report;
pub mod text;
mod usage;
mod worker;

use numasteer_linux::steering::weights;
use numasteer_model::{facts, series};

use crate::controller::{Controller, Start};

pub const CONTROLLER: Controller = Controller {
    name: "classes",
    start: Start::ForEachCluster(worker::start),
    may_block: false,
    release: |state_dir, cause| Ok(weights::release(state_dir, cause)?),
    series: |status| series::per_cluster(status, report::series),
    facts: |status| facts::per_cluster(status, report::facts),
    text: text::blocks,
};
