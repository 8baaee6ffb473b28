//! Cancels a query before the kernel would kill its backend, and with it every session.

mod family;
mod guard;
mod identity;
mod inspect;
pub mod report;
mod server;
mod suspects;
mod worker;

use numasteer_model::{facts, series};

pub use self::inspect::inspect;
use crate::controller::{Controller, Start};

pub const CONTROLLER: Controller = Controller {
    name: report::NAME,
    // Clusters share the host's memory, and must not each end a query for the same shortage.
    start: Start::ForTheHost(worker::start),
    may_block: false,
    // It holds nothing, and writes nothing.
    release: |_, _| Ok(()),
    series: |status| series::per_cluster(status, report::series),
    facts: |status| facts::per_cluster(status, report::facts),
    text: report::text,
};
