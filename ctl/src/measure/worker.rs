//! Commands that start or change something run in a second process, the worker. If the first is
//! killed outright, the kernel interrupts the worker, which then cleans up as it does after Ctrl-C.

use std::env;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitCode};

use anyhow::{Context, Result};
use nix::sys::signal::{SigSet, Signal, kill, raise};
use nix::unistd::{Pid, getppid};
use numasteer_linux::steering::identity;
use signal_hook::consts::{SIGCHLD, SIGHUP, SIGINT, SIGTERM, SIGTSTP};
use signal_hook::iterator::Signals;

/// Holds the pid of the worker's parent.
const PARENT: &str = "NUMASTEER_WORKER_OF";

/// Runs `work` if this is the worker. Otherwise it starts one with the same arguments, and waits.
pub fn run(work: impl FnOnce() -> Result<ExitCode>) -> Result<ExitCode> {
    if env::var(PARENT) == Ok(getppid().to_string()) {
        // It is not in the terminal's foreground group, and may write there all the same.
        SigSet::from(Signal::SIGTTOU).thread_block()?;
        return work();
    }
    let mut signals = Signals::new([SIGCHLD, SIGHUP, SIGINT, SIGTERM, SIGTSTP])?;
    // Under another name and in another group, so that a kill by name or of a shell's job spares it.
    let mut command = Command::new("/proc/self/exe");
    command.arg0("numasteer-worker").args(env::args_os().skip(1)).process_group(0);
    command.env(PARENT, std::process::id().to_string());
    identity::end_with_parent(&mut command);
    let mut worker = command.spawn().context("starting the worker process")?;
    let pid = Pid::from_raw(worker.id().try_into()?);
    loop {
        if let Some(status) = worker.try_wait()? {
            if let Some(signal) = status.signal() {
                signal_hook::low_level::emulate_default_handler(signal)?;
            }
            return Ok(ExitCode::from(status.code().unwrap_or(1) as u8));
        }
        for signal in signals.wait() {
            match signal {
                SIGCHLD => {}
                SIGTSTP => {
                    kill(pid, Signal::SIGSTOP)?;
                    raise(Signal::SIGSTOP)?;
                    kill(pid, Signal::SIGCONT)?;
                }
                _ => kill(pid, Signal::try_from(signal)?)?,
            }
        }
    }
}
