//! How busy the machine is: CPU time, free memory and memory pressure.

use std::collections::BTreeMap;
use std::time::Duration;

use numasteer_model::{Bytes, CpuId, CpuSet, NodeId};
use procfs_core::{FromRead, MemoryPressure};

use crate::root::Root;
use crate::{Error, Result};

/// Clock ticks since boot on one CPU.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct CpuTicks {
    pub idle: u64,
    pub total: u64,
}

/// Counts since boot.
#[derive(Clone, Debug, PartialEq)]
pub struct HostTicks {
    /// Each with the ticks that a hypervisor took from it.
    cpus: BTreeMap<CpuId, (CpuTicks, u64)>,
    pub forks: u64,
}

impl HostTicks {
    /// How many of the wanted CPUs were in use since an earlier reading, and how much of that
    /// was stolen.
    pub fn cpus_since(&self, then: &Self, is_wanted: impl Fn(CpuId) -> bool) -> (f64, f64) {
        let shares =
            self.cpus.iter().filter(|(cpu, _)| is_wanted(**cpu)).filter_map(|(cpu, now)| {
                let then = then.cpus.get(cpu)?;
                let total = now.0.total.checked_sub(then.0.total).filter(|it| *it > 0)? as f64;
                let idle = now.0.idle.saturating_sub(then.0.idle) as f64;
                Some(((1.0 - idle / total).max(0.0), now.1.saturating_sub(then.1) as f64 / total))
            });
        shares.fold((0.0, 0.0), |sum, its| (sum.0 + its.0, sum.1 + its.1))
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct NodeMemory {
    pub free: Bytes,
    /// Page cache that the kernel can drop without writing or hurting much.
    pub reclaimable: Bytes,
}

pub fn possible_cpus() -> Result<CpuSet> {
    Root::live().value("sys/devices/system/cpu/possible")
}

pub fn online_cpus() -> Result<CpuSet> {
    Root::live().value("sys/devices/system/cpu/online")
}

pub fn cpu_ticks() -> Result<BTreeMap<CpuId, CpuTicks>> {
    let text = Root::live().read("proc/stat")?;
    Ok(text.lines().filter_map(parse_cpu_line).collect())
}

pub fn host_ticks() -> Result<HostTicks> {
    Ok(parse_host_ticks(&Root::live().read("proc/stat")?))
}

fn parse_host_ticks(text: &str) -> HostTicks {
    let with_steal = |line: &str| {
        let (cpu, ticks) = parse_cpu_line(line)?;
        Some((cpu, (ticks, line.split(' ').nth(8)?.parse().ok()?)))
    };
    let forks = text.lines().find_map(|line| line.strip_prefix("processes ")?.parse().ok());
    HostTicks { cpus: text.lines().filter_map(with_steal).collect(), forks: forks.unwrap_or(0) }
}

fn parse_cpu_line(line: &str) -> Option<(CpuId, CpuTicks)> {
    let (cpu, counts) = line.strip_prefix("cpu")?.split_once(' ')?;
    // Guest time, from the ninth field on, is already part of user time.
    let counts: Vec<u64> =
        counts.split(' ').take(8).map_while(|count| count.parse().ok()).collect();
    let ticks = CpuTicks { idle: counts.get(3)? + counts.get(4)?, total: counts.iter().sum() };
    Some((CpuId(cpu.parse().ok()?), ticks))
}

pub fn node_memory(node: NodeId) -> Result<NodeMemory> {
    let file = format!("sys/devices/system/node/node{node}/meminfo");
    let [free, inactive, dirty] = sizes(&file, ["MemFree", "Inactive(file)", "Dirty"])?;
    Ok(NodeMemory { free, reclaimable: inactive.saturating_sub(dirty) })
}

/// The memory set aside as huge pages, of every size.
pub fn huge_page_pools() -> Result<Bytes> {
    sizes("proc/meminfo", ["Hugetlb"]).map(|[size]| size)
}

/// A node's huge pages of one size that nothing uses.
pub fn free_huge_pages(node: NodeId, size: Bytes) -> Result<u64> {
    let kb = size.0 / 1024;
    let pool = format!("sys/devices/system/node/node{node}/hugepages/hugepages-{kb}kB");
    Root::live().value(&format!("{pool}/free_hugepages"))
}

pub(super) fn sizes<const N: usize>(file: &str, names: [&str; N]) -> Result<[Bytes; N]> {
    let all = Root::live().meminfo(file);
    match names.iter().find(|name| !all.contains_key(**name)) {
        Some(name) => Err(Error::invalid(format_args!("/{file}"), format_args!("no {name} line"))),
        None => Ok(names.map(|name| all[name])),
    }
}

/// The time since boot in which some task was stalled for memory.
pub fn memory_stall() -> Result<Duration> {
    const PATH: &str = "/proc/pressure/memory";
    let text = Root::live().read(PATH)?;
    let pressure =
        MemoryPressure::from_read(text.as_bytes()).map_err(|why| Error::invalid(PATH, why))?;
    Ok(Duration::from_micros(pressure.some.total))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn waiting_for_disk_is_idle_and_the_summary_line_is_no_cpu() {
        let ticks = CpuTicks { idle: 45, total: 100 };
        assert_eq!(parse_cpu_line("cpu12 30 0 20 40 5 0 3 2 9 0"), Some((CpuId(12), ticks)));
        assert_eq!(parse_cpu_line("cpu  30 0 20 40 5 0 3 2 9 0"), None);
    }

    #[test]
    fn stolen_time_is_part_of_the_time_in_use() {
        let then = parse_host_ticks("cpu0 0 0 0 0 0 0 0 0\ncpu1 0 0 0 0 0 0 0 0\nprocesses 7");
        let now = parse_host_ticks("cpu0 25 0 0 25 0 0 0 50\ncpu1 100 0 0 0 0 0 0 0\nprocesses 9");
        assert_eq!((now.cpus_since(&then, |cpu| cpu == CpuId(0)), now.forks), ((0.75, 0.5), 9));
    }

    #[test]
    fn node_meminfo_is_read_by_whole_name() {
        let text = "\nNode 8 SwapMemFree: 1 kB\nNode 8 MemFree:     2048 kB\n";
        let dir = tempfile::tempdir().unwrap();
        std::fs::create_dir(dir.path().join("sys")).unwrap();
        std::fs::write(dir.path().join("meminfo"), text).unwrap();
        assert_eq!(Root::at(&dir).unwrap().meminfo("meminfo")["MemFree"], Bytes::mib(2));
    }
}
