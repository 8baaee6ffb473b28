//! The memory that ending a process would free. RSS is no measure of that: it counts every page
//! of the shared segment that the process has touched.

use std::collections::BTreeMap;
use std::time::Duration;

use numasteer_model::{Bytes, Pid};

use super::{maps, process};
use crate::{Error, Result};

/// From counts that the kernel keeps, so no page is walked and no lock of the process is taken.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct OwnMemory {
    /// In memory or in swap.
    pub anonymous: Bytes,
    pub page_tables: Bytes,
    /// The size of its shared and read-only mappings. It changes when it maps shared memory.
    pub mapped: Bytes,
}

impl OwnMemory {
    /// It fails for a process that has ended, and for a kernel thread.
    pub fn of(pid: Pid) -> Result<Self> {
        let invalid = || Error::invalid(process::path(pid, "status").display(), "it has no memory");
        Self::parse(&process::read(pid, "status")?).ok_or_else(invalid)
    }

    fn parse(status: &str) -> Option<Self> {
        let figures = &status[status.find("\nVmSize:")?..];
        let size = |name: &str| {
            let value = figures.lines().find_map(|line| line.strip_prefix(name))?;
            value.strip_suffix("kB")?.trim().parse().ok().map(Bytes::kib)
        };
        let private = size("VmData:")? + size("VmStk:")? + size("VmExe:")? + size("VmLib:")?;
        Some(Self {
            anonymous: size("RssAnon:")? + size("VmSwap:")?,
            page_tables: size("VmPTE:")?,
            mapped: size("VmSize:")?.saturating_sub(private),
        })
    }

    pub fn total(&self) -> Bytes {
        self.anonymous + self.page_tables
    }
}

/// Its CPU time, by one system call that opens no file. A process that has not run has not grown.
pub fn cpu_clock(pid: Pid) -> Option<Duration> {
    // How the kernel numbers a process's clock. The C library would spend a call on checking it.
    const SCHEDULER_CLOCK: libc::clockid_t = 2;
    let clock = (!(pid.0 as libc::clockid_t) << 3) | SCHEDULER_CLOCK;
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: `time` is valid to write to.
    let is_there = unsafe { libc::clock_gettime(clock, &mut time) } == 0;
    is_there.then(|| Duration::new(time.tv_sec as u64, time.tv_nsec as u32))
}

/// The POSIX and System V segments of PostgreSQL that it has mapped, by inode.
pub fn shared_segments(pid: Pid) -> Result<BTreeMap<u64, Bytes>> {
    let mut mappings = maps::read(pid)?;
    mappings.retain(|it| it.is_system_v() || it.name.starts_with("/dev/shm/PostgreSQL."));
    Ok(mappings.iter().map(|it| (it.inode, Bytes(it.addresses.end - it.addresses.start))).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn swap_and_page_tables_count_and_the_segment_does_not() {
        let status = "Name:\tVmPTE: 9 kB\nVmPeak:\t 9999 kB\nVmSize:\t 9000 kB\nVmRSS:\t 7100 kB\n\
                      RssAnon:\t 100 kB\nRssShmem:\t 7000 kB\nVmData:\t 700 kB\nVmStk:\t 100 kB\n\
                      VmExe:\t 100 kB\nVmLib:\t 100 kB\nVmPTE:\t 3 kB\nVmSwap:\t 20 kB\n";
        let memory = OwnMemory::parse(status).unwrap();
        assert_eq!((memory.total(), memory.mapped), (Bytes::kib(123), Bytes::kib(8000)));
        assert_eq!(OwnMemory::parse("Name:\tkswapd0\nState:\tS\n"), None);
        assert!(OwnMemory::of(Pid(std::process::id())).unwrap().anonymous > Bytes::ZERO);
    }
}
