//! What any process on the host has used. Its arguments are never read: they may hold secrets.

use std::time::Duration;

use numasteer_model::{Bytes, CpuId, Pid};
use procfs_core::FromRead;
use procfs_core::process::{Io, Stat};

use super::{read_short, ticks};
use crate::root::Root;
use crate::steering::maps::base_page_size;

/// `PF_KTHREAD` of linux/sched.h.
const KERNEL_THREAD: u32 = 0x0020_0000;

#[derive(Clone, Debug, PartialEq)]
pub struct Usage {
    pub name: String,
    pub parent: Pid,
    pub is_kernel_thread: bool,
    /// On a CPU, or queued for one.
    pub is_runnable: bool,
    /// Since boot.
    pub started: Duration,
    /// With that of the children that it has reaped.
    pub cpu_time: Duration,
    pub last_cpu: CpuId,
    pub resident: Bytes,
}

impl Usage {
    /// `None` once it has ended.
    pub fn of(pid: Pid) -> Option<Self> {
        let stat = Stat::from_read(read_short(pid, "stat").ok()?.as_bytes()).ok()?;
        Some(Self {
            parent: Pid(stat.ppid.try_into().ok()?),
            is_kernel_thread: stat.flags & KERNEL_THREAD != 0,
            is_runnable: stat.state == 'R',
            started: ticks(stat.starttime),
            cpu_time: ticks(
                (stat.utime + stat.stime).saturating_add_signed(stat.cutime + stat.cstime),
            ),
            last_cpu: CpuId(stat.processor?.try_into().ok()?),
            resident: Bytes(stat.rss * base_page_size().0),
            name: stat.comm,
        })
    }
}

/// What it and the children that it has reaped have read from disks, or given them to write.
pub fn disk_traffic(pid: Pid) -> Option<Bytes> {
    let io = Io::from_read(read_short(pid, "io").ok()?.as_bytes()).ok()?;
    Some(Bytes(io.read_bytes + io.write_bytes))
}

/// The clock of [`Usage::started`].
pub fn uptime() -> Option<Duration> {
    let seconds = Root::live().read("proc/uptime").ok()?.split(' ').next()?.parse().ok()?;
    Duration::try_from_secs_f64(seconds).ok()
}
