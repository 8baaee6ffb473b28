//! Stopping the standby, whether or not it answers.

use std::time::Duration;

use nix::sys::signal::Signal;
use numasteer_linux::steering::process::{self, Process};
use numasteer_model::Pid;

use crate::threads::wait;

const AFTER_A_KILL: Duration = Duration::from_secs(20);

/// Each way of stopping refuses new logins at once, unless the server is frozen.
pub fn stop(server: Process, is_urgent: bool) {
    let steps = [(Signal::SIGINT, 8), (Signal::SIGQUIT, 2)];
    for (signal, seconds) in steps.into_iter().skip(is_urgent.into()) {
        let _ = server.signal(signal);
        if wait(Duration::from_secs(seconds), || !server.is_alive()) {
            return;
        }
    }
    let children: Vec<Pid> = process::children(server.pid).unwrap_or_default();
    let family: Vec<_> = children.into_iter().flat_map(Process::find).chain([server]).collect();
    family.iter().for_each(|process| drop(process.signal(Signal::SIGKILL)));
    wait(AFTER_A_KILL, || !family.iter().any(Process::is_alive));
}
