//! CPU weights and CPUs for other systemd units.

mod drop_ins;
mod limits;
mod report;
mod units;
mod worker;

use crate::controller::{Controller, Start};

pub const CONTROLLER: Controller = Controller {
    name: report::NAME,
    start: Start::ForTheHost(worker::start),
    may_block: true,
    release: |state_dir, cause| Ok(drop_ins::release(state_dir, cause)?),
    series: report::series,
    facts: report::facts,
    text: report::text,
};
