//! What we know of sysctls beyond the catalogue, by their paths under /proc/sys.

use super::catalog::{BYTES, KILOBYTES, Kind};

/// Sysctls that database hosts commonly set and that some kernels or containers lack.
const KNOWN: &str = "
    fs/aio-max-nr fs/file-max fs/nr_open fs/inotify/max_user_instances fs/inotify/max_user_watches
    kernel/core_pattern kernel/hung_task_timeout_secs kernel/io_uring_disabled kernel/msgmax
    kernel/msgmnb kernel/msgmni kernel/nmi_watchdog kernel/numa_balancing_promote_rate_limit_MBps
    kernel/panic kernel/panic_on_oops kernel/perf_event_paranoid kernel/pid_max
    kernel/randomize_va_space kernel/sched_child_runs_first kernel/sched_rt_runtime_us
    kernel/sched_schedstats kernel/sem kernel/shmall kernel/shmmax kernel/shmmni
    kernel/task_delayacct kernel/threads-max kernel/timer_migration kernel/watchdog
    net/core/busy_poll net/core/busy_read net/core/default_qdisc net/core/netdev_budget
    net/core/netdev_max_backlog net/core/optmem_max net/core/rmem_default net/core/rmem_max
    net/core/wmem_default net/core/wmem_max net/ipv4/ip_local_port_range net/ipv4/ip_nonlocal_bind
    net/ipv4/ip_local_reserved_ports net/ipv4/tcp_congestion_control net/ipv4/tcp_fastopen
    net/ipv4/tcp_fin_timeout net/ipv4/tcp_keepalive_intvl net/ipv4/tcp_keepalive_probes
    net/ipv4/tcp_keepalive_time net/ipv4/tcp_max_syn_backlog net/ipv4/tcp_mem net/ipv4/tcp_rmem
    net/ipv4/tcp_slow_start_after_idle net/ipv4/tcp_syncookies net/ipv4/tcp_timestamps
    net/ipv4/tcp_tw_recycle net/ipv4/tcp_tw_reuse net/ipv4/tcp_window_scaling net/ipv4/tcp_wmem
    net/ipv4/udp_mem net/ipv4/conf/all/rp_filter net/ipv6/conf/all/disable_ipv6
    net/netfilter/nf_conntrack_max vm/admin_reserve_kbytes vm/compaction_proactiveness
    vm/dirty_expire_centisecs vm/dirty_writeback_centisecs vm/hugetlb_shm_group vm/max_map_count
    vm/min_free_kbytes vm/nr_overcommit_hugepages vm/numa_stat vm/overcommit_kbytes vm/page-cluster
    vm/page_lock_unfairness vm/panic_on_oom vm/stat_interval vm/user_reserve_kbytes
    vm/vfs_cache_pressure vm/watermark_boost_factor vm/watermark_scale_factor";

/// Where scheduler knobs went in Linux 5.13, under /sys/kernel/debug/sched.
const MOVED: &[(&str, &str)] = &[
    ("kernel/sched_migration_cost_ns", "migration_cost_ns"),
    ("kernel/sched_min_granularity_ns", "min_granularity_ns"),
    ("kernel/sched_base_slice_ns", "base_slice_ns"),
    ("kernel/sched_wakeup_granularity_ns", "wakeup_granularity_ns"),
    ("kernel/sched_latency_ns", "latency_ns"),
    ("kernel/sched_nr_migrate", "nr_migrate"),
    ("kernel/sched_tunable_scaling", "tunable_scaling"),
    ("kernel/numa_balancing_scan_delay_ms", "numa_balancing/scan_delay_ms"),
    ("kernel/numa_balancing_scan_period_min_ms", "numa_balancing/scan_period_min_ms"),
    ("kernel/numa_balancing_scan_period_max_ms", "numa_balancing/scan_period_max_ms"),
    ("kernel/numa_balancing_scan_size_mb", "numa_balancing/scan_size_mb"),
];

const TWINS: [(&str, &str); 3] = [
    ("vm/dirty_bytes", "vm/dirty_ratio"),
    ("vm/dirty_background_bytes", "vm/dirty_background_ratio"),
    ("vm/overcommit_kbytes", "vm/overcommit_ratio"),
];

const CANNOT_BE_UNDONE: [&str; 7] = [
    "kernel/kexec_load_disabled",
    "kernel/modules_disabled",
    "vm/compact_memory",
    "vm/drop_caches",
    "vm/stat_refresh",
    "power/state",
    "kernel/security/lockdown",
];

/// Settings that a policy may make, though the kernel does not let go of this value, or of any.
const ONE_WAY: [(&str, Option<&str>); 6] = [
    ("proc/sys/kernel/unprivileged_bpf_disabled", Some("1")),
    ("proc/sys/kernel/yama/ptrace_scope", Some("3")),
    ("proc/sys/kernel/kexec_load_limit_panic", None),
    ("proc/sys/kernel/kexec_load_limit_reboot", None),
    ("proc/sys/kernel/tainted", None),
    ("sys/kernel/kexec_crash_size", None),
];

/// The sysctls that we know by name, beside those of the catalogue.
pub(super) fn listed() -> impl Iterator<Item = &'static str> {
    KNOWN.split_whitespace().chain(MOVED.iter().map(|(path, _)| *path))
}

pub(super) fn is_known(path: &str) -> bool {
    let general = for_all_interfaces(path);
    let path = general.as_deref().unwrap_or(path);
    KNOWN.split_whitespace().any(|known| known == path) || in_debugfs(path).is_some()
}

/// For a sysctl of one network interface, which may come and go, the one that is always there.
pub fn for_all_interfaces(path: &str) -> Option<String> {
    match path.split('/').collect::<Vec<_>>()[..] {
        ["net", family, "conf", _, name] => Some(format!("net/{family}/conf/all/{name}")),
        _ => None,
    }
}

/// The knob's name under /sys/kernel/debug/sched.
pub fn in_debugfs(path: &str) -> Option<&'static str> {
    MOVED.iter().find(|(old, _)| *old == path).map(|(_, name)| *name)
}

/// Of such a pair the kernel uses the one written last, and shows 0 for the other.
pub fn twin(path: &str) -> Option<&'static str> {
    let mut both_ways = TWINS.into_iter().flat_map(|(one, other)| [(one, other), (other, one)]);
    both_ways.find(|(one, _)| *one == path).map(|(_, other)| other)
}

pub(super) fn cannot_be_undone(path: &str) -> bool {
    CANNOT_BE_UNDONE.contains(&path)
}

/// `file` is from the root.
pub(super) fn is_one_way(file: &str, value: &str) -> bool {
    let holds = |last: Option<&str>| last.is_none_or(|last| super::value::same(last, value));
    ONE_WAY.iter().any(|(one_way, last)| *one_way == file && holds(*last))
}

pub(super) fn kind(path: &str) -> Kind {
    let in_bytes = ["/shmmax", "mem_max", "mem_default"];
    if path.ends_with("_kbytes") {
        KILOBYTES
    } else if in_bytes.iter().any(|end| path.ends_with(end)) {
        BYTES
    } else {
        Kind::Any
    }
}
