//! The limits that others have set: a process's cpuset and memory policy, and shielded CPUs.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use numasteer_model::{CpuSet, NodeSet, Pid};

use super::{load, process};
use crate::root::Root;
use crate::{Context, Result};

pub(super) const MOUNT: &str = "/sys/fs/cgroup";

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Cpuset {
    /// Where the list was read. When that changes, Linux before 6.2 resets every member's CPUs.
    pub file: Option<PathBuf>,
    pub cpus: CpuSet,
}

impl Cpuset {
    /// The one that holds for a process.
    pub fn of(pid: Pid) -> Result<Self> {
        Self::first_of(lists_above(&process::read(pid, "cgroup")?))
    }

    pub(super) fn first_of(lists: impl IntoIterator<Item = PathBuf>) -> Result<Self> {
        let read = |file: PathBuf| {
            let cpus = Root::live().parse(file.to_str()?)?;
            Some(Self { file: Some(file), cpus })
        };
        match lists.into_iter().find_map(read) {
            Some(cpuset) => Ok(cpuset),
            None => Ok(Self { file: None, cpus: load::online_cpus()? }),
        }
    }
}

/// Where its CPUs may be listed, the nearest first: a cgroup has no list unless its parent
/// enables the controller.
fn lists_above(membership: &str) -> Vec<PathBuf> {
    let path_in = |wanted: &str| {
        membership.lines().find_map(|line| {
            let (controllers, path) = line.split_once(':')?.1.split_once(":/")?;
            controllers.split(',').any(|name| name == wanted).then_some(Path::new(path))
        })
    };
    let (mount, path, list) = match (path_in("cpuset"), path_in("")) {
        (Some(path), _) => (Path::new(MOUNT).join("cpuset"), path, "cpuset.effective_cpus"),
        (None, Some(path)) => (MOUNT.into(), path, "cpuset.cpus.effective"),
        (None, None) => return Vec::new(),
    };
    path.ancestors().map(|dir| mount.join(dir).join(list)).collect()
}

/// The nodes whose memory its cpuset allows; `None` on a kernel without cpusets.
pub fn memory_nodes(pid: Pid) -> Result<Option<NodeSet>> {
    Ok(process::status_field(pid, "Mems_allowed_list")?.and_then(|list| list.parse().ok()))
}

/// The nodes that its memory policy names, as `numactl` sets it. Only the process itself can
/// change that, so ask once.
pub fn policy_nodes(pid: Pid) -> Result<Option<NodeSet>> {
    let path = process::path(pid, "numa_maps");
    if !path.exists() {
        return Ok(None);
    }
    // The kernel walks the pages of each mapping that it lists. A short read has it list no more
    // than the first two, which are the program's own.
    let mut start = [0; 128];
    let length = File::open(&path).and_then(|mut file| file.read(&mut start)).at(&path)?;
    Ok(nodes_in(&String::from_utf8_lossy(&start[..length])))
}

/// As in the kernel, a cpuset wins over a memory policy that it leaves nothing of.
pub fn within_cpuset(cpuset: Option<NodeSet>, policy: Option<&NodeSet>) -> Option<NodeSet> {
    match (cpuset, policy) {
        (Some(cpuset), Some(policy)) if !cpuset.intersection(policy).is_empty() => {
            Some(cpuset.intersection(policy))
        }
        (None, policy) => policy.cloned(),
        (cpuset, _) => cpuset,
    }
}

/// From a line such as `55d0c0a00000 bind=static:0-1 file=/usr/bin/postgres`.
pub(super) fn nodes_in(line: &str) -> Option<NodeSet> {
    let policy = line.lines().next()?.split(" file=").next()?;
    policy.split_once(':')?.1.split(' ').next()?.parse().ok()
}

/// The CPUs that the kernel was told to leave undisturbed.
pub fn shielded_cpus() -> CpuSet {
    let listed =
        |name: &str| Root::live().parse::<CpuSet>(&format!("sys/devices/system/cpu/{name}"));
    listed("nohz_full").unwrap_or_default().union(&listed("isolated").unwrap_or_default())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_nearest_cpuset_is_looked_for_under_either_cgroup_version() {
        let lists = |membership| -> Vec<String> {
            lists_above(membership).iter().map(|list| list.display().to_string()).collect()
        };
        assert_eq!(
            lists("0::/a.slice\n"),
            [
                "/sys/fs/cgroup/a.slice/cpuset.cpus.effective",
                "/sys/fs/cgroup/cpuset.cpus.effective"
            ]
        );
        assert_eq!(
            lists("0::/a.slice\n3:cpu,cpuset:/\n"),
            ["/sys/fs/cgroup/cpuset/cpuset.effective_cpus"]
        );
    }

    #[test]
    fn each_kind_of_memory_policy_gives_its_nodes() {
        for (policy, nodes) in [
            ("default", None),
            ("local", None),
            ("bind:0", Some("0")),
            ("bind=static|balancing:0-1,4", Some("0-1,4")),
            ("prefer (many):2-3", Some("2-3")),
            ("weighted interleave:0-3", Some("0-3")),
        ] {
            let line = format!("55d0c0a00000 {policy} file=/srv/a:1 mapped=4 N0=4\n7f bind:9");
            assert_eq!(nodes_in(&line).map(|nodes| nodes.to_string()).as_deref(), nodes);
        }
    }
}
