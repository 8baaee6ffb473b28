//! Collects the files that `--root` reads, so that a host can be planned somewhere else.

use std::collections::BTreeMap;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use numasteer_linux::Result;
use numasteer_linux::tuning::{Root, facts, hugetlb_limit};
use numasteer_model::host::catalog::SETTINGS;
use numasteer_model::policy::ClusterPolicy;

use super::rivals::{self, ENABLED_UNITS, PROGRAMS, SYSCTL_DIRS};
use super::{files, tuned};

const FILES: &str = "
    proc/meminfo proc/cpuinfo proc/mounts proc/pressure/memory proc/hwloc-nofile-info
    proc/self/mountinfo proc/self/cgroup proc/self/cpuset
    sys/devices/system/cpu/* sys/devices/system/cpu/smt/* sys/devices/system/cpu/intel_pstate/*
    sys/devices/system/cpu/cpu*/online sys/devices/system/cpu/cpu*/topology/*
    sys/devices/system/cpu/cpufreq/policy*/*available*
    sys/devices/system/node/* sys/devices/system/node/node*/cpulist
    sys/devices/system/node/node*/cpumap sys/devices/system/node/node*/distance
    sys/devices/system/node/node*/meminfo sys/devices/system/node/node*/hugepages/*/*
    sys/devices/system/clocksource/clocksource0/*_clocksource
    sys/kernel/mm/hugepages/*/* sys/kernel/mm/transparent_hugepage/*
    sys/kernel/mm/transparent_hugepage/khugepaged/* sys/kernel/mm/numa/* sys/kernel/mm/ksm/run
    sys/kernel/debug/sched/*_ns sys/kernel/debug/sched/numa_balancing/*
    sys/kernel/security/lockdown sys/hypervisor/type sys/class/dmi/id/sys_vendor
    sys/class/dmi/id/product_name sys/block/*/removable sys/class/block/*/partition
    sys/fs/cgroup/cgroup.controllers sys/fs/cgroup/unified/cgroup.controllers
    etc/sysctl.conf etc/tuned/active_profile";
const LINKS: &str = "sys/block/* sys/block/*/slaves/* sys/class/block/* sys/dev/block/*
    sys/class/dmi/id sys/fs/btrfs/*/devices/*";
/// World-readable, but they say whose host this is.
const PRIVATE: [&str; 4] = ["hostname", "domainname", "boot_id", "uuid"];

#[derive(Debug, PartialEq)]
pub enum Item {
    File { content: Vec<u8>, writable: bool },
    Link(PathBuf),
    Directory,
}

/// By path from the root, parents first. `policy` adds the files that its `sysfs` map names.
/// A sysctl that only root can read, such as a key, is saved empty.
pub fn capture(root: &Root, policy: Option<&ClusterPolicy>) -> Result<BTreeMap<PathBuf, Item>> {
    let mut capture = Capture { root, items: BTreeMap::new() };
    let facts = facts::read(root)?;
    let named = SETTINGS.iter().map(|setting| setting.target());
    let targets = named.chain(policy.into_iter().flat_map(|p| p.host.settings.keys().cloned()));
    let mut patterns: Vec<String> = FILES.split_whitespace().map(String::from).collect();
    patterns.extend(targets.flat_map(|target| rivals::patterns(&target)));
    patterns.extend((1..=6).map(|depth| format!("proc/sys{}", "/*".repeat(depth))));
    patterns.extend(SYSCTL_DIRS.map(|dir| format!("{dir}/*.conf")));
    patterns.extend(tuned::DIRS.map(|dir| format!("{dir}/*/tuned.conf")));
    patterns.extend(rivals::processes(root).values().map(|pid| format!("proc/{pid}/comm")));
    for group in hugetlb_limit::own_cgroups(root, "cpuset") {
        let group = group.strip_prefix("/").unwrap_or(&group).display().to_string();
        patterns.extend(
            ["cpuset.*", "cpus", "mems", "cgroup.controllers"]
                .map(|file| format!("{group}/{file}")),
        );
    }
    patterns.iter().flat_map(|pattern| root.glob(pattern)).for_each(|path| capture.file(&path));
    LINKS
        .split_whitespace()
        .flat_map(|links| root.glob(links))
        .for_each(|path| capture.link(&path));
    for unit in PROGRAMS.map(|program| format!("{ENABLED_UNITS}/{program}.service")) {
        if root.path(&unit).is_symlink() {
            capture.items.insert(unit.into(), Item::Link("enabled".into()));
        }
    }
    let cmdline = root.read("proc/cmdline").unwrap_or_default();
    let about_pages: Vec<&str> =
        cmdline.split(' ').filter(|word| word.contains("hugepage")).collect();
    let content = about_pages.join(" ").into_bytes();
    capture.items.insert("proc/cmdline".into(), Item::File { content, writable: false });
    if let Some(arch) = facts.arch {
        let content = format!("Architecture: {arch}\n").into_bytes();
        capture
            .items
            .insert("proc/hwloc-nofile-info".into(), Item::File { content, writable: false });
    }
    Ok(capture.items)
}

struct Capture<'a> {
    root: &'a Root,
    items: BTreeMap<PathBuf, Item>,
}

impl Capture<'_> {
    /// In /sys a file is saved where it really is, and the links to it are saved as links.
    fn real(&self, path: &str) -> Option<PathBuf> {
        if !path.starts_with("sys/") {
            return Some(path.into());
        }
        let real = self.root.path(path).canonicalize().ok()?;
        real.strip_prefix(self.root.path("")).ok().map(PathBuf::from)
    }

    fn file(&mut self, path: &str) {
        let Some(about) = self.root.path(path).metadata().ok().filter(|about| about.is_file())
        else {
            return;
        };
        let mode = about.permissions().mode();
        let is_secret = mode & 0o004 == 0 && !path.starts_with(files::DEBUGFS);
        let content = if is_secret || PRIVATE.iter().any(|name| path.ends_with(name)) {
            Ok(Vec::new())
        } else {
            std::fs::read(self.root.path(path))
        };
        if let (Ok(content), Some(real)) = (content, self.real(path)) {
            self.items.insert(real, Item::File { content, writable: mode & 0o200 != 0 });
        }
    }

    fn link(&mut self, path: &str) {
        let (dir, name) = path.rsplit_once('/').unwrap_or_default();
        let target = self.root.path(path).read_link().ok().filter(|target| target.is_relative());
        if let (Some(target), Some(dir), Some(real)) = (target, self.real(dir), self.real(path)) {
            self.items.insert(dir.join(name), Item::Link(target));
            self.items.entry(real).or_insert(Item::Directory);
        }
    }
}
