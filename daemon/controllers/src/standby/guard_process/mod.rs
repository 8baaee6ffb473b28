//! `numasteerd --guard-standby`: the process without which no standby is copied or runs.
//!
//! It runs as the database's user, for one run of the primary. It relays the replication stream,
//! holds the slot, watches the disk, and stops the standby once no daemon asks for its report.

mod duty;
mod facts;
mod messages;
mod relay;
mod second;
mod session;
mod stopping;

use std::ffi::{CString, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use anyhow::Context;
use nix::unistd::{initgroups, setgid, setuid};
use numasteer_postgres::account::Account;

use self::facts::recorded_copy;
pub use self::messages::{Ending, Orders, Report, Task};

pub fn run(state_dir: &Path, arguments: Vec<OsString>) -> anyhow::Result<()> {
    let text = arguments.first().context("--guard-standby takes one argument")?;
    let orders: Orders = serde_json::from_slice(text.as_bytes())?;
    let owner = Account::named(&orders.user)?;
    let is_a_guard = matches!(orders.task, Task::Copy { .. } | Task::Guard);
    let _second = is_a_guard.then(|| second::start(state_dir, &orders)).transpose()?;
    // It is started as root, since this program may lie where that user cannot reach it.
    if !owner.is_current() {
        initgroups(&CString::new(&*owner.name)?, owner.gid)?;
        setgid(owner.gid)?;
        setuid(owner.uid)?;
    }
    match orders.task {
        Task::Discard { last_server } => {
            Ok(recorded_copy(state_dir)?.discard(&orders.primary_dir, last_server)?)
        }
        Task::Second => second::run(state_dir),
        Task::Copy { .. } | Task::Guard => duty::guard(state_dir, orders, owner),
    }
}
