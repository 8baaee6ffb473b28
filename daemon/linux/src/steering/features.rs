//! Trying what the running kernel may lack.

use std::path::Path;

use numasteer_model::doctor::Feature;

use super::limits::MOUNT;
use super::peers;

pub fn missing() -> Vec<Feature> {
    let tried = [
        (Feature::CgroupV2, Path::new(MOUNT).join("cgroup.controllers").exists()),
        (Feature::PidfdGetfd, peers::is_possible()),
        (Feature::Schedstat, Path::new("/proc/self/schedstat").exists()),
        (Feature::PerfEvents, Path::new("/proc/sys/kernel/perf_event_paranoid").exists()),
    ];
    tried.into_iter().filter(|(_, has)| !has).map(|(feature, _)| feature).collect()
}
