//! The guard's second: a child that stops the standby if the guard is killed.
//!
//! `restore_command` does that too, but a standby whose replay is paused or delayed never runs it.

use std::fs::File;
use std::io;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;

use super::facts::recorded_copy;
use super::messages::{Orders, Task};
use super::stopping::stop;
use crate::standby::server::guard;
use crate::threads::wait;

/// The kernel closes a dead process's files one after another.
const FOR_THE_LOCK: Duration = Duration::from_secs(1);

/// It wakes when the returned child's input is closed, however this process ends.
pub fn start(state_dir: &Path, orders: &Orders) -> anyhow::Result<Child> {
    let words = Orders { task: Task::Second, ..orders.clone() }.command(state_dir)?;
    let mut second = Command::new(&words[0]);
    second.args(&words[1..]).stdin(Stdio::piped()).spawn().context("starting the guard's second")
}

pub fn run(state_dir: &Path) -> anyhow::Result<()> {
    // systemd sends this to what is left of a unit, which is when the work begins.
    signal_hook::flag::register(signal_hook::consts::SIGTERM, Arc::default())?;
    io::copy(&mut io::stdin(), &mut io::sink())?;
    let Ok(lock) = File::open(guard::lock_file(state_dir)) else { return Ok(()) };
    let has_no_guard = wait(FOR_THE_LOCK, || lock.try_lock_shared().is_ok());
    let server = recorded_copy(state_dir).ok().and_then(|copy| copy.server());
    if let Some(server) = server.filter(|_| has_no_guard) {
        log::warn!("the standby stops, since it has no guard");
        stop(server.process, false);
    }
    Ok(())
}
