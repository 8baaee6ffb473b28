//! The one feed of what a server's processes are doing. It changes nothing.

mod feed;
mod report;
mod worker;

pub use self::feed::Feed;
use crate::controller::{Controller, Start};

pub const CONTROLLER: Controller = Controller {
    name: report::NAME,
    start: Start::ForEachCluster(worker::start),
    // It waits for the server to prove the segment's layout, and for every sample by SQL.
    may_block: true,
    release: |_, _| Ok(()),
    series: |_| Vec::new(),
    facts: |_| Vec::new(),
    text: report::text,
};
