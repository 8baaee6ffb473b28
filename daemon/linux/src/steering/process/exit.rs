//! How a process that is not our child has ended. Linux tells that from 6.15.

use std::os::fd::AsRawFd;

use nix::sys::signal::Signal;
use numasteer_model::Pid;

use crate::steering::pidfd::Pidfd;

/// A descriptor for the process. It keeps none of its memory or files alive.
pub struct ExitWatch(Pidfd);

impl ExitWatch {
    /// `None` if it has ended, or on a kernel that answers no questions through a descriptor.
    pub fn of(pid: Pid) -> Option<Self> {
        let watch = Self(Pidfd::open(pid).ok()?);
        watch.info().map(|_| watch)
    }

    /// Known once its parent has reaped it.
    pub fn killed_by(&self) -> Option<Signal> {
        let info = self.info().filter(|it| it.mask & u64::from(libc::PIDFD_INFO_EXIT) != 0)?;
        let signal = libc::WIFSIGNALED(info.exit_code).then(|| libc::WTERMSIG(info.exit_code))?;
        Signal::try_from(signal).ok()
    }

    fn info(&self) -> Option<libc::pidfd_info> {
        // SAFETY: it holds only integers.
        let mut info: libc::pidfd_info = unsafe { std::mem::zeroed() };
        info.mask = libc::PIDFD_INFO_EXIT.into();
        // SAFETY: the request carries the size of `info`, and the kernel writes no more than that.
        let result =
            unsafe { libc::ioctl(self.0.as_raw_fd(), libc::PIDFD_GET_INFO, &raw mut info) };
        (result == 0).then_some(info)
    }
}
