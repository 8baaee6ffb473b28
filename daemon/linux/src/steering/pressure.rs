//! Waking when memory is under pressure, and being able to run then.

use std::fs::File;
use std::io::Write;
use std::os::fd::{AsFd, BorrowedFd};

use nix::errno::Errno;
use numasteer_model::Pid;

use super::headroom::HOST_PRESSURE;
use super::maps::{self, Mapping};
use super::priority::set_scheduler;
use crate::root::Root;
use crate::{Context, Result};

/// It gets `POLLPRI` when processes begin to wait for memory, at most twice a second. The host's
/// figure covers stalls at a cgroup's limit too. Polling a cgroup's own file would not be safe:
/// some kernels use freed memory if that cgroup is removed meanwhile.
pub struct Trigger(File);

impl Trigger {
    /// It takes `CAP_SYS_RESOURCE`, and lasts until it is dropped.
    pub fn new() -> Result<Self> {
        let path = Root::live().path(HOST_PRESSURE);
        let mut file = File::options().read(true).write(true).open(&path).at(&path)?;
        file.write_all(b"some 10000 500000\0").at(&path)?;
        Ok(Self(file))
    }
}

impl AsFd for Trigger {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Keeps this process's code in memory, and what it uses of its other present mappings. Later
/// mappings are left out, since they include windows on a server's segment.
pub fn stay_resident() -> Result<()> {
    const WHAT: &str = "locking the daemon in memory";
    // SAFETY: it takes no pointer, and changes what no memory holds.
    Errno::result(unsafe { libc::mlockall(libc::MCL_CURRENT | libc::MCL_ONFAULT) }).doing(WHAT)?;
    // The code that sends a signal has never run by the time that it is needed.
    let is_code = |it: &Mapping| it.inode != 0 && matches!(&*it.permissions, "r-xp" | "r--p");
    for Mapping { addresses, .. } in
        maps::read(Pid(std::process::id()))?.into_iter().filter(is_code)
    {
        let (start, length) =
            (addresses.start as *const libc::c_void, addresses.end - addresses.start);
        // SAFETY: the kernel checks the range, and only reads it in.
        Errno::result(unsafe { libc::mlock(start, length as usize) }).doing(WHAT)?;
    }
    Ok(())
}

pub fn stop_staying_resident() -> Result<()> {
    nix::sys::mman::munlockall().doing("unlocking the daemon's memory")
}

/// Lets the calling thread run ahead of any crowd of busy backends, at the lowest real-time
/// priority. A nice value would not do: it counts only within the daemon's autogroup or cgroup.
pub fn run_first() -> Result<()> {
    let is_set = set_scheduler(libc::SCHED_RR, 1);
    is_set.then_some(()).ok_or_else(Errno::last).doing("taking a real-time priority")
}
