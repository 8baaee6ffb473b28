//! Cpusets in the cgroup that systemd delegated to the engine's unit, and nowhere above it.
//!
//! `cpuset.mems` is never set: the kernel migrates memory when it changes, and reserves huge
//! pages without regard to it, so a narrow one risks SIGBUS.

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use cgroups_rs::CgroupPid;
use cgroups_rs::fs::Controller;
use cgroups_rs::fs::cpuset::CpuSetController;
use numasteer_model::{CpuSet, NodeId, Pid};

use super::limits::{Cpuset, MOUNT};
use super::{affinity, process};
use crate::{Context, Error, Result};

const EFFECTIVE: &str = "cpuset.cpus.effective";

/// A subgroup of the unit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Group {
    /// The postmaster, its helpers, and every backend until it is given a pool.
    Main,
    Pool(NodeId),
}

#[derive(Clone, Debug)]
pub struct Delegated {
    unit_dir: PathBuf,
}

impl Delegated {
    /// The cgroup of the unit that `pid` is in, if the unit's name starts with `unit` and it has
    /// the cpuset controller.
    pub fn of(pid: Pid, unit: &str) -> Option<Self> {
        let membership = fs::read_to_string(process::path(pid, "cgroup")).ok()?;
        let unit_dir = Path::new(MOUNT).join(unit_path(&membership, unit)?);
        let controllers = fs::read_to_string(unit_dir.join("cgroup.controllers")).ok()?;
        controllers.split_whitespace().any(|name| name == "cpuset").then_some(Self { unit_dir })
    }

    /// The unit's own CPUs, which its manager sets.
    pub fn cpuset(&self) -> Result<Cpuset> {
        Cpuset::first_of([self.unit_dir.join(EFFECTIVE)])
    }

    /// Empties the unit's own cgroup into [`Group::Main`], as a cgroup with subgroups must be.
    pub fn prepare(&self, postmaster: Pid) -> Result<()> {
        self.create(Group::Main)?;
        // The postmaster goes first, so that it forks no more into the old place.
        self.keeping_masks(|| {
            self.add(Group::Main, postmaster)?;
            for pid in read_pids(&self.unit_dir)? {
                let _ended_meanwhile = self.add(Group::Main, pid);
            }
            let control = self.unit_dir.join("cgroup.subtree_control");
            fs::write(&control, "+cpuset").at(&control)
        })
    }

    /// Linux before 6.2 forgets a process's own mask when its cpuset changes. This gives back
    /// the masks that `change` wipes out, which are an operator's: ours are the cpusets.
    pub fn keeping_masks<T>(&self, change: impl FnOnce() -> Result<T>) -> Result<T> {
        let mut narrowed = Vec::new();
        for dir in self.groups().map(|group| self.dir(group)).chain([self.unit_dir.clone()]) {
            let cpuset = Cpuset::first_of([&dir, &self.unit_dir].map(|dir| dir.join(EFFECTIVE)))?;
            let masks = read_pids(&dir).unwrap_or_default().into_iter();
            let masks = masks.filter_map(|pid| Some((pid, affinity::get(pid).ok()?)));
            narrowed.extend(masks.filter(|(_, mask)| *mask != cpuset.cpus));
        }
        let outcome = change();
        for (pid, mask) in narrowed {
            let wiped = Cpuset::of(pid).is_ok_and(|cpuset| {
                affinity::get(pid).is_ok_and(|now| now == cpuset.cpus && now != mask)
            });
            if wiped {
                let _outside_its_cpuset_now = affinity::set(pid, &mask);
            }
        }
        outcome
    }

    /// Returns the CPUs that the kernel then gives the group.
    pub fn set_cpus(&self, group: Group, cpus: &CpuSet) -> Result<CpuSet> {
        self.create(group)?;
        let dir = self.dir(group);
        let written = self.controller(group).set_cpus(&cpus.to_string());
        written.map_err(|why| Error::invalid(dir.display(), why))?;
        let path = dir.join(EFFECTIVE);
        fs::read_to_string(&path)
            .at(&path)?
            .parse()
            .map_err(|why| Error::invalid(path.display(), why))
    }

    pub fn add(&self, group: Group, pid: Pid) -> Result<()> {
        let added = self.controller(group).add_task_by_tgid(&CgroupPid::from(u64::from(pid.0)));
        added.map_err(|why| Error::invalid(self.dir(group).display(), why))
    }

    pub fn members(&self, group: Group) -> Result<Vec<Pid>> {
        read_pids(&self.dir(group))
    }

    /// The pools that exist, whichever daemon made them.
    pub fn pools(&self) -> Vec<NodeId> {
        let entries = fs::read_dir(&self.unit_dir).into_iter().flatten().flatten();
        entries
            .filter_map(|entry| entry.file_name().to_str()?.strip_prefix("node")?.parse().ok())
            .map(NodeId)
            .collect()
    }

    /// Gives every group all of the unit's CPUs, with no process changing its cgroup.
    pub fn widen_all(&self) -> Result<()> {
        let lists = self
            .groups()
            .map(|group| self.dir(group).join("cpuset.cpus"))
            .filter(|list| list.exists());
        // An empty list would mean "inherit", but the kernel refuses one for a group with members.
        let possible = "/sys/devices/system/cpu/possible";
        let all = fs::read_to_string(possible).at(possible)?;
        let widen = |list: PathBuf| fs::write(&list, &all).at(&list);
        self.keeping_masks(|| lists.map(widen).fold(Ok(()), Result::and))
    }

    fn groups(&self) -> impl Iterator<Item = Group> {
        self.pools().into_iter().map(Group::Pool).chain([Group::Main])
    }

    fn create(&self, group: Group) -> Result<()> {
        match fs::create_dir(self.dir(group)) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(()),
            created => created.at(self.dir(group)),
        }
    }

    fn controller(&self, group: Group) -> CpuSetController {
        CpuSetController::new(self.dir(group), self.unit_dir.clone(), true)
    }

    fn dir(&self, group: Group) -> PathBuf {
        self.unit_dir.join(match group {
            Group::Main => "main".into(),
            Group::Pool(node) => format!("node{node}"),
        })
    }
}

fn read_pids(dir: &Path) -> Result<Vec<Pid>> {
    let path = dir.join("cgroup.procs");
    Ok(fs::read_to_string(&path)
        .at(&path)?
        .lines()
        .filter_map(|pid| pid.parse().ok().map(Pid))
        .collect())
}

/// Only a system unit counts: any user can give a unit of their own the same name.
fn unit_path(membership: &str, unit: &str) -> Option<String> {
    let path = membership.lines().find_map(|line| line.strip_prefix("0::/system.slice/"))?;
    let name = path.split('/').next()?;
    (name.starts_with(unit) && name.ends_with(".service")).then(|| format!("system.slice/{name}"))
}

#[cfg(test)]
mod tests {
    use super::unit_path;

    #[test]
    fn only_our_own_unit_is_ours_to_divide() {
        let ours =
            |path: &str| unit_path(&format!("1:name=systemd:/\n0::{path}\n"), "numasteer-engine");
        let unit = "system.slice/numasteer-engine.service";
        assert_eq!(ours(&format!("/{unit}/node1")).as_deref(), Some(unit));
        assert_eq!(ours("/system.slice/system-postgresql.slice/postgresql@15-main.service"), None);
        assert_eq!(ours("/user.slice/user@1000.service/app.slice/numasteer-engine.service"), None);
    }
}
