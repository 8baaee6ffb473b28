//! How much memory a process can still take: on the host, in its cgroups and on its nodes.

mod cgroups;
#[cfg(test)]
mod tests;
mod zones;

use numasteer_model::memory_guard::{Room, Scope};
use numasteer_model::{Bytes, NodeSet, Pid, huge_pages};
use procfs_core::{FromRead, MemoryPressure};

use self::cgroups::Cgroups;
use super::maps::base_page_size;
use super::{limits, process};
use crate::root::Root;
use crate::{Error, Result};

const ZONES: &str = "proc/zoneinfo";
pub(super) const HOST_PRESSURE: &str = "proc/pressure/memory";

/// What can be taken with no reclaim, for huge pages of `size` that are charged to `pid`.
pub fn for_huge_pages(pid: Pid, size: Bytes) -> Result<huge_pages::Room> {
    let root = Root::live();
    let read = |file| root.read_exactly(file, u64::MAX);
    let (zones, blocks) = (read(ZONES)?, read("proc/buddyinfo")?);
    Ok(huge_pages::Room {
        nodes: zones::for_huge_pages(&zones, &blocks, base_page_size(), size),
        cgroup: Cgroups::new(&root, &process::read(pid, "cgroup")?).least_free(),
    })
}

/// All that the kernel has handed out since boot. No process can have grown by more than this has.
pub fn allocated(root: &Root) -> Result<Bytes> {
    let events = root.read("proc/vmstat")?;
    let by_zone = events.lines().filter_map(|line| line.strip_prefix("pgalloc_")?.split_once(' '));
    let pages = by_zone.filter_map(|(_, count)| count.parse::<u64>().ok()).reduce(|a, b| a + b);
    let pages = pages.ok_or_else(|| Error::invalid("/proc/vmstat", "no pgalloc line"))?;
    Ok(Bytes(pages.saturating_mul(base_page_size().0)))
}

/// One reading of /proc/meminfo, which serves for all scopes.
pub fn of_host(root: &Root) -> Result<Room> {
    let sizes = root.meminfo("proc/meminfo");
    let needed = |name: &str| {
        let missing = || Error::invalid("/proc/meminfo", format_args!("no {name} line"));
        sizes.get(name).copied().ok_or_else(missing)
    };
    let optional = |name: &str| sizes.get(name).copied().unwrap_or_default();
    Ok(Room {
        total: needed("MemTotal")?.saturating_sub(optional("Hugetlb")),
        memory: needed("MemAvailable")?,
        swap: optional("SwapFree"),
    })
}

/// Where one process and its children can run out of memory.
#[derive(Clone, Debug)]
pub struct Headroom {
    root: Root,
    pid: Pid,
    cgroups: Cgroups,
    /// The nodes of a `bind` memory policy. The other policies fall back on any node.
    bound_to: Option<NodeSet>,
    scopes: Vec<Scope>,
}

impl Headroom {
    pub fn of(root: &Root, pid: Pid) -> Result<Self> {
        // A short read, so that the kernel walks only the program's own first mappings.
        let policy = root.read_start(&format!("proc/{pid}/numa_maps"), 128).unwrap_or_default();
        let binds = policy.split(' ').nth(1).is_some_and(|mode| mode.starts_with("bind"));
        let mut headroom = Self {
            root: root.clone(),
            pid,
            cgroups: Cgroups::new(root, ""),
            bound_to: limits::nodes_in(&policy).filter(|_| binds),
            scopes: Vec::new(),
        };
        headroom.find_scopes()?;
        Ok(headroom)
    }

    /// Limits and cpusets can be set while it runs.
    pub fn find_scopes(&mut self) -> Result<()> {
        let (root, pid) = (&self.root, self.pid);
        self.cgroups = Cgroups::new(root, &root.read(&format!("proc/{pid}/cgroup"))?);
        // Version 1 shows no limit as the largest number that it can hold.
        let is_limited = |path: &&String| self.cgroups.limit(path).is_some_and(|it| it.0 < 1 << 60);
        let limited = self.cgroups.paths.iter().filter(is_limited).cloned().map(Scope::Cgroup);

        let status = root.read(&format!("proc/{pid}/status"))?;
        let cpuset = status.lines().find_map(|line| line.strip_prefix("Mems_allowed_list:"));
        let cpuset = cpuset.and_then(|list| list.trim().parse().ok());
        let all: NodeSet = root.parse("sys/devices/system/node/has_memory").unwrap_or_default();
        let nodes = limits::within_cpuset(cpuset, self.bound_to.as_ref());
        let nodes = nodes.filter(|nodes| !all.is_subset(nodes)).map(Scope::Nodes);
        self.scopes = [Scope::Host].into_iter().chain(limited).chain(nodes).collect();
        Ok(())
    }

    pub fn scopes(&self) -> &[Scope] {
        &self.scopes
    }

    /// `host` is from [`of_host`]. `None` if the limit or the cgroup has gone.
    pub fn room(&self, scope: &Scope, host: &Room) -> Option<Room> {
        let limit = (host.swap > Bytes::ZERO).then(|| self.cgroups.swap_left()).flatten();
        let swap = limit.map_or(host.swap, |limit| limit.min(host.swap));
        match scope {
            Scope::Host => Some(Room { swap, ..*host }),
            Scope::Cgroup(path) => {
                let swaps = swap > Bytes::ZERO && self.cgroups.swaps_at_limit();
                self.cgroups.room(path, if swaps { swap } else { Bytes::ZERO })
            }
            Scope::Nodes(nodes) => {
                let zones = self.root.read_exactly(ZONES, u64::MAX).ok()?;
                let (total, memory) = zones::total_and_available(&zones, nodes, base_page_size());
                (total > Bytes::ZERO).then_some(Room { total, memory, swap })
            }
        }
    }

    /// The scope with the least room.
    pub fn tightest(&self) -> Result<(Scope, Room)> {
        let host = of_host(&self.root)?;
        let rooms = self.scopes.iter().filter_map(|it| Some((it.clone(), self.room(it, &host)?)));
        Ok(rooms.min_by_key(|(_, room)| room.left()).unwrap_or((Scope::Host, host)))
    }

    /// Free memory that [`Self::room`] leaves out, since it is dear to count. From Linux 6.7, the
    /// CPUs may keep an eighth of all memory for some seconds after a process has freed it.
    pub fn free_on_cpus(&self, scope: &Scope) -> Bytes {
        let nodes = match scope {
            Scope::Host => None,
            Scope::Nodes(nodes) => Some(nodes),
            Scope::Cgroup(_) => return Bytes::ZERO,
        };
        let zones = self.root.read_exactly(ZONES, u64::MAX).unwrap_or_default();
        zones::free_on_cpus(&zones, nodes, base_page_size())
    }

    /// The share of the last 10 s in which all of the scope's busy processes waited for memory.
    pub fn stalled_share(&self, scope: &Scope) -> Option<f64> {
        let text = match scope {
            Scope::Cgroup(path) => self.root.read(&self.cgroups.pressure_file(path)),
            Scope::Host | Scope::Nodes(_) => self.root.read(HOST_PRESSURE),
        };
        let pressure = MemoryPressure::from_read(text.ok()?.as_bytes()).ok()?;
        Some(f64::from(pressure.full.avg10) / 100.0)
    }

    /// Whether another process takes its memory from that scope too.
    pub fn is_shared_with(&self, scope: &Scope, other: Pid) -> bool {
        let Scope::Cgroup(path) = scope else { return true };
        let membership = self.root.read(&format!("proc/{other}/cgroup")).unwrap_or_default();
        Cgroups::new(&self.root, &membership).paths.contains(path)
    }
}
