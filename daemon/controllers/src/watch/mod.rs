//! Where the sessions' time goes, and why a server was slow. It changes nothing.

mod backends;
pub mod others;
pub mod report;
mod server;
mod surroundings;
mod worker;

use numasteer_model::{facts, series, watch};

use crate::controller::{Controller, Start};

pub const CONTROLLER: Controller = Controller {
    name: watch::NAME,
    // The clusters share one look at the host's other processes.
    start: Start::ForTheHost(worker::start),
    // /proc can keep a reader waiting just when memory or a disk is the trouble.
    may_block: true,
    release: |_, _| Ok(()),
    series: |status| series::per_cluster(status, report::series),
    facts: |status| facts::per_cluster(status, report::facts),
    text: report::text,
};
