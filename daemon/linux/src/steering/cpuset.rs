//! Cpusets in the cgroup that systemd delegated to the engine's unit, and nowhere above it.
//!
//! `cpuset.mems` is never set: the kernel migrates memory when it changes, and reserves huge
//! pages without regard to it, so a narrow one risks SIGBUS.

use std::fs;
use std::path::{Path, PathBuf};

use cgroups_rs::CgroupPid;
use cgroups_rs::fs::cpuset::CpuSetController;
use cgroups_rs::fs::{Cgroup, Controller, Hierarchy, Subsystem};
use numasteer_model::{CpuId, CpuSet, NodeId, Pid, PoolId};

use super::limits::{Cpuset, MOUNT};
use super::{affinity, load, process};
use crate::{Context, Error, Result};

const EFFECTIVE: &str = "cpuset.cpus.effective";

/// A subgroup of the unit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Group {
    /// The postmaster, its helpers, and every backend until it is given a pool.
    Main,
    Pool(PoolId),
}

#[derive(Clone, Debug)]
pub struct Delegated {
    unit_dir: PathBuf,
}

impl Delegated {
    /// The cgroup of the unit that `pid` is in, if the unit's name starts with `unit` and it has
    /// the cpuset controller.
    pub fn of(pid: Pid, unit: &str) -> Option<Self> {
        let membership = process::read(pid, "cgroup").ok()?;
        let unit_dir = Path::new(MOUNT).join(unit_path(&membership, unit)?);
        has_cpuset(&unit_dir).then_some(Self { unit_dir })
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
            let (unit, main) = (Box::new(self.clone()), Group::Main.name());
            let enabled =
                Cgroup::new_with_specified_controllers(unit, main, Some(vec!["cpuset".into()]));
            enabled.map_err(|why| Error::invalid(self.unit_dir.display(), why))?;
            // cgroups-rs drops the error of that write.
            match has_cpuset(&self.dir(Group::Main)) {
                true => Ok(()),
                false => Err(Error::invalid(
                    self.unit_dir.display(),
                    "the kernel gave its subgroups no cpusets",
                )),
            }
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
    pub fn pools(&self) -> Vec<PoolId> {
        let pool = |name: &str| {
            let number = |prefix| name.strip_prefix(prefix)?.parse().ok();
            (number("node").map(|it| PoolId::Node(NodeId(it))))
                .or_else(|| number("cache").map(|it| PoolId::Cache(CpuId(it))))
        };
        let entries = fs::read_dir(&self.unit_dir).into_iter().flatten().flatten();
        entries.filter_map(|entry| pool(entry.file_name().to_str()?)).collect()
    }

    /// Gives every group all of the unit's CPUs, with no process changing its cgroup.
    pub fn widen_all(&self) -> Result<()> {
        // An empty list would mean "inherit", but the kernel refuses one for a group with members.
        let all = load::possible_cpus()?;
        let widen = |group| match self.set_cpus(group, &all)? {
            given if self.cpuset()?.cpus.is_subset(&given) => Ok(()),
            given => Err(Error::invalid(
                self.dir(group).display(),
                format_args!("still on CPUs {given}"),
            )),
        };
        let groups = self.groups().filter(|&group| has_cpuset(&self.dir(group)));
        self.keeping_masks(|| groups.map(widen).fold(Ok(()), Result::and))
    }

    fn groups(&self) -> impl Iterator<Item = Group> {
        self.pools().into_iter().map(Group::Pool).chain([Group::Main])
    }

    fn create(&self, group: Group) -> Result<()> {
        let created = self.controller(group).create();
        created.map_err(|why| Error::invalid(self.dir(group).display(), why))
    }

    fn controller(&self, group: Group) -> CpuSetController {
        CpuSetController::new(self.dir(group), self.unit_dir.clone(), true)
    }

    fn dir(&self, group: Group) -> PathBuf {
        self.unit_dir.join(group.name())
    }
}

impl Group {
    fn name(self) -> String {
        match self {
            Self::Main => "main".into(),
            Self::Pool(PoolId::Node(node)) => format!("node{node}"),
            Self::Pool(PoolId::Cache(cpu)) => format!("cache{cpu}"),
        }
    }
}

/// cgroups-rs enables a controller from the root of a hierarchy down. With the unit as that root,
/// it writes nothing above what was delegated.
impl Hierarchy for Delegated {
    fn subsystems(&self) -> Vec<Subsystem> {
        vec![Subsystem::CpuSet(CpuSetController::new(self.root(), self.root(), true))]
    }

    fn root(&self) -> PathBuf {
        self.unit_dir.clone()
    }

    fn root_control_group(&self) -> Cgroup {
        Cgroup::load(Box::new(self.clone()), "")
    }

    fn parent_control_group(&self, _: &str) -> Cgroup {
        self.root_control_group()
    }

    fn v2(&self) -> bool {
        true
    }
}

fn has_cpuset(dir: &Path) -> bool {
    let controllers = fs::read_to_string(dir.join("cgroup.controllers")).unwrap_or_default();
    controllers.split_whitespace().any(|name| name == "cpuset")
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
