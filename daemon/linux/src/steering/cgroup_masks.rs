//! CPU masks for every thread of a cgroup, where a cpuset must not be used.

use std::fs;
use std::path::Path;

use numasteer_model::{CpuSet, Pid};

use super::affinity;
use super::limits::{Cpuset, MOUNT};
use crate::root::Root;

/// Before Linux 6.2, turning cgroup v2's cpuset controller on or off for one unit resets the mask of
/// every process in its siblings. Trying it would do that harm, so the version decides.
pub fn cpusets_wipe_masks() -> bool {
    let release: String = Root::live().value("proc/sys/kernel/osrelease").unwrap_or_default();
    Path::new(MOUNT).join("cgroup.controllers").exists() && !keeps_masks(&release)
}

fn keeps_masks(release: &str) -> bool {
    let mut numbers = release.split(['.', '-']).map(|it| it.parse::<u32>().ok());
    numbers.next().flatten().zip(numbers.next().flatten()).is_some_and(|it| it >= (6, 2))
}

/// Gives `cpus` to each thread that has no mask of its own.
pub fn hold(cgroup: &str, cpus: &CpuSet) {
    for (thread, mask) in masks(cgroup) {
        if mask != *cpus && Cpuset::of(thread).is_ok_and(|cpuset| cpuset.cpus == mask) {
            let _ended_meanwhile = affinity::set(thread, cpus);
        }
    }
}

/// Frees each thread that has exactly `cpus`.
pub fn free(cgroup: &str, cpus: &CpuSet) {
    for (thread, _) in masks(cgroup).into_iter().filter(|(_, mask)| mask == cpus) {
        let _ended_meanwhile = affinity::clear(thread);
    }
}

/// Of each thread in the cgroup and below it.
pub fn masks(cgroup: &str) -> Vec<(Pid, CpuSet)> {
    let mut found = Vec::new();
    let mut dirs = vec![Path::new(MOUNT).join(cgroup.trim_start_matches('/'))];
    while let Some(dir) = dirs.pop() {
        let threads = fs::read_to_string(dir.join("cgroup.threads")).unwrap_or_default();
        // A thread of another pid namespace shows as 0, which would mean ourselves.
        let threads =
            threads.lines().filter_map(|it| it.parse().ok().filter(|&id| id > 0).map(Pid));
        found.extend(threads.filter_map(|thread| Some((thread, affinity::get(thread).ok()?))));
        let entries = fs::read_dir(&dir).into_iter().flatten().flatten();
        dirs.extend(entries.map(|entry| entry.path()).filter(|path| path.is_dir()));
    }
    found
}

#[cfg(test)]
mod tests {
    #[test]
    fn masks_are_safe_from_linux_6_2() {
        let releases = ["5.14.0-503.el9.x86_64", "6.1.0-37-amd64", "", "6.2-rc1", "6.12.9+bpo"];
        assert_eq!(releases.map(super::keeps_masks), [false, false, false, true, true]);
    }
}
