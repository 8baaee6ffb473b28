//! Finds the files behind each of a policy's settings, and reads them.

use std::io::ErrorKind;
use std::os::unix::fs::PermissionsExt;

use nix::libc;
use nix::sys::statvfs::{FsFlags, statvfs};
use numasteer_linux::tuning::{Root, disks};
use numasteer_model::host::catalog::{PAGE_CACHE_SPREAD, SHMEM_HUGE_PAGES, SMT_CONTROL};
use numasteer_model::host::journal::Journal;
use numasteer_model::host::knob::{Knob, Reading};
use numasteer_model::host::{Target, Wanted, sysctls, value};
use numasteer_model::policy::{HostPolicy, HugePages};
use numasteer_model::status::EngineNeeds;

use super::files::{self, DEBUGFS};

pub(super) const IRQ_FILES: &str = "proc/irq/*/smp_affinity_list";
pub(super) const IMMOVABLE: &str = "the kernel manages this interrupt itself";

/// In the order in which they are applied.
pub(super) fn knobs(
    root: &Root,
    policy: &HostPolicy,
    needs: &EngineNeeds,
    journal: &Journal,
) -> Vec<Knob> {
    let mut knobs = Vec::new();
    for (target, wanted) in &policy.settings {
        let probe = Probe { root, target, wanted };
        match target {
            Target::Sysctl(path) => knobs.push(probe.sysctl(path)),
            Target::Sysfs(pattern) => knobs.extend(probe.matching(&format!("sys/{pattern}"))),
            Target::Disk(file) => knobs.extend(probe.disks(file, policy, needs)),
            Target::Irqs => knobs.extend(probe.interrupts(journal)),
        }
    }
    let shmem = Target::Sysfs(SHMEM_HUGE_PAGES.into());
    if policy.hugepages == Some(HugePages::Transparent) && !policy.settings.contains_key(&shmem) {
        knobs.push(segment_alignment(root, &shmem, journal));
    }
    // Where patterns overlap, a file goes by the most exact one.
    let is_pattern =
        |knob: &Knob| !matches!(&knob.target, Target::Sysfs(path) if !path.contains('*'));
    knobs.sort_by_key(|knob| (is_pattern(knob), knob.target.setting().is_some()));
    let mut seen = std::collections::HashSet::new();
    knobs.retain(|knob| {
        knob.path.is_empty()
            || seen.insert(root.path(&knob.path).canonicalize().unwrap_or(knob.path.clone().into()))
    });
    knobs.sort_by_key(Knob::rank);
    knobs
}

/// Under `advise` the kernel aligns new shared memory, and gives huge pages only to programs that
/// ask. It replaces nothing but the kernel's default: any other value is the operator's.
fn segment_alignment(root: &Root, target: &Target, journal: &Journal) -> Knob {
    let path = format!("sys/{SHMEM_HUGE_PAGES}");
    let operators = files::state(root, &path).ok().map(|found| {
        let ours = journal.entry(&path).filter(|entry| entry.accounts_for(&found));
        ours.map_or(found.value, |entry| entry.original.value.clone())
    });
    let kept = operators.filter(|value| value != "never");
    let wanted = Wanted::Exactly(kept.clone().unwrap_or("advise".into()));
    let mut knob = Probe { root, target, wanted: &wanted }.file(target.to_string(), path);
    knob.note = Some(match kept {
        Some(value) => format!("`hugepages: transparent` keeps the host's own `{value}`"),
        None => "for `hugepages: transparent`; it aligns the servers that start from now on".into(),
    });
    knob
}

struct Probe<'a> {
    root: &'a Root,
    target: &'a Target,
    wanted: &'a Wanted,
}

impl Probe<'_> {
    fn file(&self, key: String, path: String) -> Knob {
        let reading = read(self.root, &path);
        Knob::new(self.target, key, path, self.wanted, reading)
    }

    fn absent(&self, why: impl Into<String>) -> Knob {
        Knob::absent(self.target, self.wanted, why)
    }

    fn sysctl(&self, name: &str) -> Knob {
        let path = format!("proc/sys/{name}");
        match sysctls::in_debugfs(name) {
            _ if self.root.exists(&path) => self.file(self.target.to_string(), path),
            _ if !self.root.exists("proc/sys") => self.absent("this tree has no /proc/sys"),
            Some(moved) => self.in_debugfs(format!("{DEBUGFS}/sched/{moved}")),
            None if sysctls::for_all_interfaces(name).is_some() => {
                self.absent("this host has no such interface or protocol now")
            }
            None => self.absent("absent from this kernel"),
        }
    }

    fn in_debugfs(&self, path: String) -> Knob {
        let moved = format!("moved to /{path}");
        let mut knob = self.file(self.target.to_string(), path);
        let is_mounted = !self.root.list(DEBUGFS).is_empty();
        match (&knob.reading, files::lockdown(self.root)) {
            (Reading::Absent(_), _) if is_mounted => {
                return self.absent("absent from this kernel: neither a sysctl nor in debugfs");
            }
            (_, Some(locked)) => knob.reading = Reading::Absent(locked),
            (Reading::Absent(_), None) => {
                knob.reading = Reading::Absent(format!("{moved}, but debugfs is not mounted"));
            }
            (Reading::Hidden(_), None) if !nix::unistd::geteuid().is_root() => {
                knob.reading = Reading::Hidden(format!("{moved}, which only root can read"));
            }
            _ => knob.note = Some(moved),
        }
        knob
    }

    fn matching(&self, pattern: &str) -> Vec<Knob> {
        if !pattern.contains('*') {
            return vec![self.file(self.target.to_string(), pattern.into())];
        }
        let key = |path: &str| match self.target.setting() {
            Some(setting) => {
                let mut parts = pattern.split('/').zip(path.split('/'));
                let (_, which) = parts.find(|(part, _)| part.contains('*')).unwrap_or_default();
                format!("{}[{which}]", setting.key)
            }
            None => format!("/{path}"),
        };
        match self.root.glob(pattern) {
            paths if paths.is_empty() => vec![self.absent(format!("this host has no /{pattern}"))],
            paths => paths.into_iter().map(|path| self.file(key(&path), path)).collect(),
        }
    }

    fn disks(&self, file: &str, policy: &HostPolicy, needs: &EngineNeeds) -> Vec<Knob> {
        let mut disks = match disks::chosen(self.root, policy, needs) {
            Ok(disks) => disks,
            Err(why) => return vec![self.absent(why)],
        };
        // Requests to LVM and RAID volumes are scheduled on the disks below them.
        disks.retain(|disk| file != "scheduler" || !disks::is_stacked(self.root, disk));
        let knob = |disk| {
            self.file(format!("{}[{disk}]", self.target), format!("sys/block/{disk}/queue/{file}"))
        };
        disks.iter().map(knob).collect()
    }

    fn interrupts(&self, journal: &Journal) -> Vec<Knob> {
        let mut knobs = self.matching(IRQ_FILES);
        for knob in &mut knobs {
            if journal.immovable.contains(&knob.path) || lacks_write_bits(self.root, &knob.path) {
                knob.reading = Reading::Absent(IMMOVABLE.into());
            }
        }
        knobs
    }
}

fn read(root: &Root, path: &str) -> Reading {
    let error = match root.read(path) {
        Ok(content) => return interpret(root, path, &content),
        Err(error) => error,
    };
    let asleep = [libc::EBUSY, libc::ENODEV, libc::ENXIO, libc::EOPNOTSUPP];
    if let Some(why) = files::missing_permission(root, path, &error) {
        Reading::Hidden(why)
    } else if error.kind() == ErrorKind::NotFound && path.ends_with(PAGE_CACHE_SPREAD) {
        Reading::Absent("only cgroup v1's cpuset controller can spread the page cache".into())
    } else if error.kind() == ErrorKind::NotFound {
        Reading::Absent(format!("this host has no /{path}"))
    } else if error.cause.raw_os_error().is_some_and(|code| asleep.contains(&code)) {
        Reading::Absent(format!("its CPU or device is offline: {}", error.cause))
    } else {
        Reading::Broken(error.to_string())
    }
}

fn interpret(root: &Root, path: &str, content: &str) -> Reading {
    let current = value::normalise(content);
    if path.ends_with(SMT_CONTROL)
        && !matches!(&*current, "on" | "off")
        && current.parse::<u32>().is_err()
    {
        return Reading::Absent(format!("SMT cannot be switched here: it is `{current}`"));
    }
    if content.contains('\n') {
        return Reading::Absent(format!(
            "/{path} holds several lines, which could not be written back"
        ));
    }
    let (dir, file) = path.rsplit_once('/').unwrap_or_default();
    let listed = |list: &str| {
        let words = root.read(&format!("{dir}/{list}")).unwrap_or_default();
        words.split_whitespace().map(String::from).collect()
    };
    let offered = match file {
        "scaling_governor" => listed("scaling_available_governors"),
        "energy_performance_preference" => listed("energy_performance_available_preferences"),
        _ => value::menu(content),
    };
    let forbidden = if is_read_only_mount(root, path) {
        Some(files::read_only(path))
    } else {
        lacks_write_bits(root, path).then(|| format!("/{path} is read-only"))
    };
    Reading::Value { current, offered, forbidden }
}

/// A captured tree may lie on a read-only disk, which says nothing of the host that it is from.
pub(super) fn is_read_only_mount(root: &Root, path: &str) -> bool {
    root.is_live()
        && statvfs(&root.path(path)).is_ok_and(|mount| mount.flags().contains(FsFlags::ST_RDONLY))
}

fn lacks_write_bits(root: &Root, path: &str) -> bool {
    root.path(path).metadata().is_ok_and(|file| file.permissions().mode() & 0o222 == 0)
}
