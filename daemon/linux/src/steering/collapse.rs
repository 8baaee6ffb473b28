//! Turning part of a live segment into a transparent huge page.
//!
//! The kernel charges the new page to the process in whose mapping it is made. In a mapping of ours
//! that would move the server's memory into our cgroup, and out of its own limit. So it is made in
//! one of the server's processes.

use std::fs;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::time::Instant;

use nix::errno::Errno;
use numasteer_model::huge_pages::{Attempt, Outcome, Signs};
use numasteer_model::{Bytes, Pid};

use super::maps::{Segment, map_file};
use super::pidfd::Pidfd;
use super::priority::Unbroken;
use super::transparent::MADV_COLLAPSE;
use crate::clock::thread_cpu_time;
use crate::root::Root;
use crate::{Context, Error, Result};

/// For one batch. It keeps neither the process nor the segment alive.
pub struct Collapser {
    process: Pidfd,
    start: u64,
    /// From the first brief collapse on. Each break would hold up the backends of a CPU anew.
    unbroken: Option<Unbroken>,
}

impl Segment {
    /// `through` is a child of the postmaster. Each page that is made counts as resident in it.
    pub fn collapser(&self, through: Pid) -> Result<Collapser> {
        let process = Pidfd::open(through)?;
        // Checked after it was opened, so that a pid which has passed to another does no harm.
        let path = map_file(through, &self.addresses);
        if fs::metadata(&path).at(&path)?.ino() != self.inode {
            return Err(Error::invalid(path.display(), "the server has made a new segment"));
        }
        Ok(Collapser { process, start: self.addresses.start, unbroken: None })
    }

    pub fn signs(&self) -> Result<Signs> {
        let path = map_file(self.postmaster, &self.addresses);
        let allocated = Bytes(fs::metadata(&path).at(&path)?.blocks() * 512);
        let [splits] = events([&["thp_split_page", "thp_swpout"]])?;
        Ok(Signs { allocated, splits })
    }
}

impl Collapser {
    /// The range's pages are locked meanwhile. One that `is_brief` runs at real-time priority, so
    /// that no backend waits for them while this thread waits for a CPU.
    pub fn collapse(&mut self, chunk: u64, size: Bytes, is_brief: bool) -> Result<Attempt> {
        const STRAIN: [&[&str]; 2] = [&["compact_stall"], &["pgsteal_direct"]];
        let range = libc::iovec {
            iov_base: (self.start + chunk * size.0) as *mut libc::c_void,
            iov_len: size.0 as usize,
        };
        let (before, started, cpu_before) = (events(STRAIN)?, Instant::now(), thread_cpu_time());
        let unbroken = self.unbroken.take().filter(|_| is_brief);
        self.unbroken = unbroken.or_else(|| is_brief.then(Unbroken::begin).flatten());
        // SAFETY: the kernel only reads `range`, whose address is in another process. The advice
        // changes no content.
        let result = unsafe {
            let (process, count, flags) = (self.process.as_raw_fd(), 1usize, 0u32);
            libc::syscall(libc::SYS_process_madvise, process, &range, count, MADV_COLLAPSE, flags)
        };
        let (result, took) = (Errno::result(result), started.elapsed());
        let outcome = match result {
            Ok(_) => Outcome::Collapsed,
            Err(Errno::ENOMEM | Errno::EBUSY) => Outcome::NoMemory,
            // The last is also its answer to a page that it cannot take apart just now.
            Err(Errno::EAGAIN | Errno::EINTR | Errno::EINVAL) => Outcome::Busy,
            Err(why) => {
                Err(why).doing("making a huge page (process_madvise needs CAP_SYS_NICE)")?
            }
        };
        let (cpu_time, after) = (thread_cpu_time() - cpu_before, events(STRAIN)?);
        Ok(Attempt {
            outcome,
            took,
            cpu_time,
            compacted: after[0] > before[0],
            reclaimed: after[1] > before[1],
        })
    }
}

/// The sum of each list of the kernel's counters.
fn events<const N: usize>(lists: [&[&str]; N]) -> Result<[u64; N]> {
    let text = Root::live().read("proc/vmstat")?;
    let count = |name: &&str| -> Option<u64> {
        let rest = &text[text.find(&format!("\n{name} "))? + name.len() + 2..];
        rest.lines().next()?.parse().ok()
    };
    Ok(lists.map(|names| names.iter().filter_map(count).sum()))
}
