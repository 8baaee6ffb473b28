//! A descriptor for a process. A signal sent through it cannot reach a later one with the same pid.

use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};

use nix::errno::Errno;
use nix::sys::signal::Signal;
use numasteer_model::Pid;

use crate::{Context, Result};

pub struct Pidfd(OwnedFd);

impl AsRawFd for Pidfd {
    fn as_raw_fd(&self) -> RawFd {
        self.0.as_raw_fd()
    }
}

impl Pidfd {
    /// Check afterwards that the pid still belongs to the process that is meant.
    pub fn open(pid: Pid) -> Result<Self> {
        // SAFETY: it takes two integers.
        let result = unsafe { libc::syscall(libc::SYS_pidfd_open, pid.0, 0) };
        let number = Errno::result(result).doing(format_args!("pidfd_open of process {pid}"))?;
        // SAFETY: the descriptor is new, so nothing else owns it.
        Ok(Self(unsafe { OwnedFd::from_raw_fd(number as RawFd) }))
    }

    /// A copy of one of the process's descriptors.
    pub fn copy_of(&self, descriptor: RawFd) -> Result<OwnedFd> {
        // SAFETY: it takes three integers.
        let result =
            unsafe { libc::syscall(libc::SYS_pidfd_getfd, self.as_raw_fd(), descriptor, 0) };
        let number = Errno::result(result).doing("looking at a process's socket (pidfd_getfd)")?;
        // SAFETY: the descriptor is new, so nothing else owns it.
        Ok(unsafe { OwnedFd::from_raw_fd(number as RawFd) })
    }

    pub fn send(&self, signal: Signal) -> Result<()> {
        let (file, no_details) = (self.0.as_raw_fd(), std::ptr::null::<libc::siginfo_t>());
        // SAFETY: its one pointer may be null.
        let result = unsafe {
            libc::syscall(libc::SYS_pidfd_send_signal, file, signal as libc::c_int, no_details, 0)
        };
        Errno::result(result).map(drop).doing(format_args!("sending {signal}"))
    }
}
