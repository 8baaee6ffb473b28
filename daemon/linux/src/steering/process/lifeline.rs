//! Having the kernel end a process when this one dies or freezes. Neither needs any code of ours
//! to run at that moment.

use std::io::{self, PipeReader, PipeWriter};
use std::os::fd::{AsRawFd, RawFd};
use std::time::Duration;

use nix::errno::Errno;
use nix::sys::signal::{SigEvent, SigevNotify, Signal};

use super::Process;
use crate::{Context, Result};

/// The libc crate lacks it for glibc.
const F_SETSIG: libc::c_int = 10;

/// Kills a process if ours ends without having dropped this. It need not be our child.
pub struct Lifeline(PipeReader, PipeWriter);

impl Lifeline {
    /// When one end of a pipe closes, the kernel signals the owner of the other. Either may close
    /// first, so both get that owner.
    pub fn to(process: Process) -> Result<Self> {
        let tie = || -> io::Result<Self> {
            let (reader, writer) = io::pipe()?;
            let lifeline = Self(reader, writer);
            for end in lifeline.ends() {
                control(end, F_SETSIG, libc::SIGKILL)?;
                control(end, libc::F_SETOWN, process.pid.0 as libc::c_int)?;
                control(end, libc::F_SETFL, libc::O_ASYNC)?;
            }
            // The pid may have passed to another process before the kernel looked it up.
            if process.is_alive() { Ok(lifeline) } else { Err(Errno::ESRCH.into()) }
        };
        tie().doing(format_args!("tying process {} to this one", process.pid))
    }

    fn ends(&self) -> [RawFd; 2] {
        [self.0.as_raw_fd(), self.1.as_raw_fd()]
    }
}

impl Drop for Lifeline {
    fn drop(&mut self) {
        for end in self.ends() {
            let _ = control(end, libc::F_SETOWN, 0);
        }
    }
}

fn control(file: RawFd, command: libc::c_int, value: libc::c_int) -> io::Result<()> {
    // SAFETY: each of the commands used here takes a plain integer.
    Ok(Errno::result(unsafe { libc::fcntl(file, command, value) }).map(drop)?)
}

/// A timer that kills this process, even a stopped one. It stays set until the process ends.
pub struct KillTimer(libc::timer_t);

impl KillTimer {
    pub fn new() -> Result<Self> {
        let kill = SigevNotify::SigevSignal { signal: Signal::SIGKILL, si_value: 0 };
        let mut event = SigEvent::new(kill).sigevent();
        let mut timer = std::ptr::null_mut();
        // SAFETY: both pointers are to locals that outlive the call.
        let result = unsafe { libc::timer_create(libc::CLOCK_MONOTONIC, &mut event, &mut timer) };
        Errno::result(result).doing("creating a timer")?;
        Ok(Self(timer))
    }

    /// Replaces the time that was set before.
    pub fn set(&self, from_now: Duration) -> Result<()> {
        let time = |it: Duration| *nix::sys::time::TimeSpec::from(it).as_ref();
        let once = libc::itimerspec { it_interval: time(Duration::ZERO), it_value: time(from_now) };
        // SAFETY: the timer is never deleted, and the old setting may be left unasked for.
        let result = unsafe { libc::timer_settime(self.0, 0, &once, std::ptr::null_mut()) };
        Errno::result(result).map(drop).doing("setting a timer")
    }
}
