//! What holds a process back besides other processes: its cgroups' limits, and a slow disk.

use std::path::{Path, PathBuf};
use std::time::Duration;

use numasteer_model::{Bytes, Pid};
use procfs_core::{DiskStat, FromRead, MemoryPressure};

use super::process;
use crate::Result;
use crate::root::Root;

const MOUNT: &str = "sys/fs/cgroup";
const SECTOR: u64 = 512;

/// A process's cgroups, under either version.
#[derive(Clone, Debug)]
pub struct Cgroups {
    root: Root,
    membership: String,
}

#[derive(Clone, Debug, PartialEq)]
pub struct CpuQuota {
    pub unit: String,
    pub cpus: f64,
    /// Since it was made, added up over all CPUs.
    pub throttled: Duration,
}

/// Totals since boot.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct DiskTotals {
    pub requests: u64,
    pub waited: Duration,
    pub read: Bytes,
    pub written: Bytes,
    pub in_flight: u64,
}

impl Cgroups {
    pub fn of(pid: Pid) -> Result<Self> {
        Ok(Self { root: Root::live(), membership: process::read(pid, "cgroup")? })
    }

    /// The innermost systemd unit, or container's scope.
    pub fn unit(&self) -> Option<String> {
        self.dirs("name=systemd").iter().find_map(|dir| unit_at(dir))
    }

    /// Of its cgroup and those above.
    pub fn cpu_quotas(&self) -> Vec<CpuQuota> {
        let quota = |dir: &PathBuf| {
            let both = self.read(dir, "cpu.max").or_else(|| {
                let [quota, period] =
                    ["cpu.cfs_quota_us", "cpu.cfs_period_us"].map(|file| self.read(dir, file));
                Some(format!("{} {}", quota?, period?))
            })?;
            // No quota is `max`, or -1.
            let (quota, period) = both.split_once(' ')?;
            let cpus = quota.parse::<u64>().ok()? as f64 / period.parse::<u64>().ok()? as f64;
            let counts = self.read(dir, "cpu.stat")?;
            let throttled = (count(&counts, "throttled_usec").map(Duration::from_micros))
                .or_else(|| count(&counts, "throttled_time").map(Duration::from_nanos))?;
            Some(CpuQuota { unit: name(dir), cpus, throttled })
        };
        self.dirs("cpu").iter().filter_map(quota).collect()
    }

    /// The nearest limit that it is within a tenth of, and whose it is.
    pub fn reached_memory_limit(&self) -> Option<(String, Bytes)> {
        const FILES: [[&str; 2]; 3] = [
            ["memory.high", "memory.current"],
            ["memory.max", "memory.current"],
            ["memory.limit_in_bytes", "memory.usage_in_bytes"],
        ];
        self.dirs("memory").iter().find_map(|dir| {
            FILES.into_iter().find_map(|files| {
                let [limit, used] = files.map(|file| self.read(dir, file)?.parse::<u64>().ok());
                (used? >= limit? - limit? / 10).then_some((name(dir), Bytes(limit?)))
            })
        })
    }

    /// Whether the memory limit of this unit or slice covers it.
    pub fn is_under_memory_limit_of(&self, unit: &str) -> bool {
        self.dirs("memory").iter().any(|dir| name(dir) == unit)
    }

    /// The nearest cgroup that has a limit on I/O.
    pub fn io_limit(&self) -> Option<String> {
        let is_limited = |dir: &&PathBuf| self.read(dir, "io.max").is_some_and(|it| !it.is_empty());
        self.dirs("blkio").iter().find(is_limited).map(|dir| name(dir))
    }

    /// For how long some process of its unit has been stalled for `memory` or `io`. Cgroup v1
    /// knows that only of the whole host.
    pub fn stalled_for(&self, resource: &str) -> Option<Duration> {
        let dirs = self.dirs("");
        let own = dirs.iter().find(|dir| unit_at(dir).is_some()).or(dirs.first());
        let text = own.and_then(|dir| self.read(dir, &format!("{resource}.pressure")));
        let text = text.or_else(|| self.root.read(&format!("proc/pressure/{resource}")).ok())?;
        // The files of all resources have one form.
        Some(Duration::from_micros(MemoryPressure::from_read(text.as_bytes()).ok()?.some.total))
    }

    /// Its own and those above, in that controller's hierarchy or else in the unified one.
    fn dirs(&self, controller: &str) -> Vec<PathBuf> {
        let in_hierarchy = |wanted: &str| {
            self.membership.lines().find_map(|line| {
                let (controllers, path) = line.split_once(':')?.1.split_once(":/")?;
                let mount = Path::new(MOUNT).join(wanted.trim_start_matches("name="));
                let dirs = Path::new(path).ancestors().map(|dir| mount.join(dir));
                controllers.split(',').any(|name| name == wanted).then(|| dirs.collect())
            })
        };
        in_hierarchy(controller).or_else(|| in_hierarchy("")).unwrap_or_default()
    }

    fn read(&self, dir: &Path, file: &str) -> Option<String> {
        self.root.read(dir.join(file).to_str()?).ok()
    }
}

fn unit_at(dir: &Path) -> Option<String> {
    let name = dir.file_name()?.to_str()?;
    (name.ends_with(".service") || name.ends_with(".scope")).then(|| name.into())
}

/// A slice's own name, or that of the unit around it.
fn name(dir: &Path) -> String {
    let own = dir.file_name().unwrap_or_default().to_string_lossy();
    dir.ancestors().find_map(unit_at).filter(|_| !own.ends_with(".slice")).unwrap_or(own.into())
}

fn count(lines: &str, name: &str) -> Option<u64> {
    lines.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' ')?.parse().ok())
}

/// Of a name in /sys/block.
pub fn disk_totals(disk: &str) -> Option<DiskTotals> {
    let figures = Root::live().read(&format!("sys/block/{disk}/stat")).ok()?;
    // With these three in front, it is a line of /proc/diskstats.
    let stat = DiskStat::from_line(&format!("0 0 {disk} {figures}")).ok()?;
    Some(DiskTotals {
        requests: stat.reads + stat.writes,
        waited: Duration::from_millis(stat.time_reading + stat.time_writing),
        read: Bytes(stat.sectors_read * SECTOR),
        written: Bytes(stat.sectors_written * SECTOR),
        in_flight: stat.in_progress,
    })
}

/// The processes that the kernel has killed for lack of memory since boot, in any cgroup.
pub fn out_of_memory_kills() -> Option<u64> {
    count(&Root::live().read("proc/vmstat").ok()?, "oom_kill")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn limits_are_found_above_a_process_under_either_cgroup_version() {
        let dir = tempfile::tempdir().unwrap();
        for (file, value) in [
            ("db.slice/cpu.max", "50000 100000"),
            ("db.slice/cpu.stat", "usage_usec 9\nthrottled_usec 7000"),
            ("db.slice/pg.service/cpu.max", "max 100000"),
            ("db.slice/pg.service/memory.high", "max"),
            ("db.slice/pg.service/memory.max", "1000"),
            ("db.slice/pg.service/memory.current", "950"),
            ("db.slice/pg.service/io.max", ""),
            ("cpu/pg.scope/inner/cpu.cfs_quota_us", "200000"),
            ("cpu/pg.scope/inner/cpu.cfs_period_us", "100000"),
            ("cpu/pg.scope/inner/cpu.stat", "throttled_time 7000000"),
            ("cpu/pg.scope/cpu.cfs_quota_us", "-1"),
            ("cpu/pg.scope/cpu.cfs_period_us", "100000"),
        ] {
            let path = dir.path().join(MOUNT).join(file);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, value).unwrap();
        }
        let cgroups = |it: &str| Cgroups { root: Root::at(&dir).unwrap(), membership: it.into() };
        let quota = |unit: &str, cpus| {
            [CpuQuota { unit: unit.into(), cpus, throttled: Duration::from_millis(7) }]
        };
        let new = cgroups("0::/db.slice/pg.service/node0\n");
        assert_eq!(new.cpu_quotas(), quota("db.slice", 0.5));
        assert_eq!(new.reached_memory_limit(), Some(("pg.service".into(), Bytes(1000))));
        assert_eq!((new.unit().as_deref(), new.io_limit()), (Some("pg.service"), None));
        let limits = ["db.slice", "pg.service", "web.slice"];
        assert_eq!(limits.map(|it| new.is_under_memory_limit_of(it)), [true, true, false]);
        let old = cgroups("2:cpu,cpuacct:/pg.scope/inner\n0::/\n");
        assert_eq!(old.cpu_quotas(), quota("pg.scope", 2.0));
        assert_eq!((old.unit(), old.reached_memory_limit()), (None, None));
    }
}
