//! The settings that have a name under `host`. To add one, add a row.

pub struct Setting {
    pub key: &'static str,
    pub(super) place: Place,
    pub kind: Kind,
    pub why: &'static str,
}

pub(super) enum Place {
    /// Under /proc/sys.
    Sysctl(&'static str),
    /// Under /sys.
    Sysfs(&'static str),
    /// In the queue directory of each disk.
    Disk(&'static str),
    Irqs,
}

/// How a policy writes a value.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Switch,
    Number {
        most: u64,
    },
    /// A size, a share of memory, or a bare number of the kernel's units.
    Size {
        unit: u64,
    },
    Choice(&'static [&'static str]),
    /// Numbers that have names.
    Numbered(&'static [(&'static str, u64)]),
    /// A name that only the kernel's drivers know.
    Word,
    Microseconds,
    Cpus,
    Any,
}

pub const BYTES: Kind = Kind::Size { unit: 1 };
pub const KILOBYTES: Kind = Kind::Size { unit: 1024 };
const PERCENT: Kind = Kind::Number { most: 100 };
const COUNT: Kind = Kind::Number { most: u32::MAX as u64 };

pub const SMT_CONTROL: &str = "devices/system/cpu/smt/control";
pub const SHMEM_HUGE_PAGES: &str = "kernel/mm/transparent_hugepage/shmem_enabled";
pub const CPU_LATENCY: &str = "devices/system/cpu/cpu*/power/pm_qos_resume_latency_us";
pub const PAGE_CACHE_SPREAD: &str = "fs/cgroup/cpuset/cpuset.memory_spread_page";

/// In the order in which they are applied: a governor comes before its energy preference,
/// and the overcommit limit before the mode that enforces it.
pub const SETTINGS: &[Setting] = &[
    Setting {
        key: "numa_balancing",
        place: Place::Sysctl("kernel/numa_balancing"),
        kind: Kind::Number { most: 3 },
        why: "The kernel's balancing faults and moves shared pages back and forth between backends.",
    },
    Setting {
        key: "autogroup",
        place: Place::Sysctl("kernel/sched_autogroup_enabled"),
        kind: Kind::Switch,
        why: "Autogroups share CPU by session, a desktop feature; every backend is its own session.",
    },
    Setting {
        key: "transparent_hugepages",
        place: Place::Sysfs("kernel/mm/transparent_hugepage/enabled"),
        kind: Kind::Choice(&["always", "madvise", "never"]),
        why: "Compacting and splitting transparent huge pages stalls backends and bloats their heaps.",
    },
    Setting {
        key: "transparent_hugepages_defrag",
        place: Place::Sysfs("kernel/mm/transparent_hugepage/defrag"),
        kind: Kind::Choice(&["always", "defer", "defer+madvise", "madvise", "never"]),
        why: "Decides whether a page fault waits for memory to be compacted.",
    },
    Setting {
        key: "transparent_hugepages_shmem",
        place: Place::Sysfs(SHMEM_HUGE_PAGES),
        kind: Kind::Choice(&["always", "within_size", "advise", "never", "deny", "force"]),
        why: "Decides whether shared memory outside the huge page pool gets transparent huge pages.",
    },
    Setting {
        key: "zone_reclaim",
        place: Place::Sysctl("vm/zone_reclaim_mode"),
        kind: Kind::Number { most: 7 },
        why: "Zone reclaim drops a node's page cache rather than use free memory on another node.",
    },
    Setting {
        key: "swappiness",
        place: Place::Sysctl("vm/swappiness"),
        kind: Kind::Number { most: 200 },
        why: "A low value gives up page cache before it swaps out backends or shared buffers.",
    },
    Setting {
        key: "dirty_background_bytes",
        place: Place::Sysctl("vm/dirty_background_bytes"),
        kind: BYTES,
        why: "Writeback that starts early leaves less for a checkpoint's fsync to wait for.",
    },
    Setting {
        key: "dirty_background_ratio",
        place: Place::Sysctl("vm/dirty_background_ratio"),
        kind: PERCENT,
        why: "The share of available memory that may be dirty before writeback starts.",
    },
    Setting {
        key: "dirty_bytes",
        place: Place::Sysctl("vm/dirty_bytes"),
        kind: BYTES,
        why: "Bounds the dirty data that can pile up before writers are made to wait.",
    },
    Setting {
        key: "dirty_ratio",
        place: Place::Sysctl("vm/dirty_ratio"),
        kind: PERCENT,
        why: "The share of available memory that may be dirty before writers are made to wait.",
    },
    Setting {
        key: "overcommit_ratio",
        place: Place::Sysctl("vm/overcommit_ratio"),
        kind: COUNT,
        why: "The share of memory outside huge pages that can be promised when overcommit is `never`.",
    },
    Setting {
        key: "overcommit",
        place: Place::Sysctl("vm/overcommit_memory"),
        kind: Kind::Numbered(&[("heuristic", 0), ("always", 1), ("never", 2)]),
        why: "With `never` (2), one query fails for lack of memory instead of the OOM killer resetting the server.",
    },
    Setting {
        key: "somaxconn",
        place: Place::Sysctl("net/core/somaxconn"),
        kind: COUNT,
        why: "Caps the listen queue, which a burst of new connections overflows.",
    },
    Setting {
        key: "sched_migration_cost_ns",
        place: Place::Sysctl("kernel/sched_migration_cost_ns"),
        kind: COUNT,
        why: "A higher cost keeps a backend on the CPU whose cache it has warmed.",
    },
    Setting {
        key: "sched_min_granularity_ns",
        place: Place::Sysctl("kernel/sched_min_granularity_ns"),
        kind: COUNT,
        why: "A longer time slice preempts fewer backends while they hold a lock. Up to Linux 6.5.",
    },
    Setting {
        key: "sched_base_slice_ns",
        place: Place::Sysctl("kernel/sched_base_slice_ns"),
        kind: COUNT,
        why: "A longer time slice preempts fewer backends while they hold a lock. From Linux 6.6.",
    },
    Setting {
        key: "sched_wakeup_granularity_ns",
        place: Place::Sysctl("kernel/sched_wakeup_granularity_ns"),
        kind: COUNT,
        why: "A higher value lets a running backend go on when another wakes.",
    },
    Setting {
        key: "sched_latency_ns",
        place: Place::Sysctl("kernel/sched_latency_ns"),
        kind: COUNT,
        why: "The period in which every runnable process gets a turn.",
    },
    Setting {
        key: "sched_nr_migrate",
        place: Place::Sysctl("kernel/sched_nr_migrate"),
        kind: COUNT,
        why: "How many processes one round of load balancing may move, with interrupts off.",
    },
    Setting {
        key: "cpu_governor",
        place: Place::Sysfs("devices/system/cpu/cpufreq/policy*/scaling_governor"),
        kind: Kind::Word,
        why: "Short queries end before an on-demand governor has raised the clock.",
    },
    Setting {
        key: "cpu_energy_preference",
        place: Place::Sysfs("devices/system/cpu/cpufreq/policy*/energy_performance_preference"),
        kind: Kind::Word,
        why: "Tells a CPU that picks its own clock whether to favour speed or power.",
    },
    Setting {
        key: "cpu_energy_bias",
        place: Place::Sysfs("devices/system/cpu/cpu*/power/energy_perf_bias"),
        kind: Kind::Numbered(&[
            ("performance", 0),
            ("balance-performance", 4),
            ("normal", 6),
            ("balance-power", 8),
            ("power", 15),
        ]),
        why: "Intel's older hint on whether to favour speed (0) or power (15).",
    },
    Setting {
        key: "cpu_min_performance",
        place: Place::Sysfs("devices/system/cpu/intel_pstate/min_perf_pct"),
        kind: PERCENT,
        why: "The lowest clock that intel_pstate may pick, in percent of the highest.",
    },
    Setting {
        key: "cpu_latency",
        place: Place::Sysfs(CPU_LATENCY),
        kind: Kind::Microseconds,
        why: "Keeps CPUs out of the C-states that take longer than this to wake from.",
    },
    Setting {
        key: "disk_scheduler",
        place: Place::Disk("scheduler"),
        kind: Kind::Word,
        why: "Fast devices do best with `none`; `mq-deadline` keeps reads ahead of a checkpoint's writes.",
    },
    Setting {
        key: "disk_readahead",
        place: Place::Disk("read_ahead_kb"),
        kind: KILOBYTES,
        why: "Sequential scans rely on the kernel's read-ahead.",
    },
    Setting {
        key: "page_cache_spread",
        place: Place::Sysfs(PAGE_CACHE_SPREAD),
        kind: Kind::Switch,
        why: "Spreads the page cache over the nodes, so that one big scan does not fill one node.",
    },
    Setting {
        key: "irq_affinity",
        place: Place::Irqs,
        kind: Kind::Cpus,
        why: "Keeps device interrupts on these CPUs, and off the others.",
    },
    Setting {
        key: "smt",
        place: Place::Sysfs(SMT_CONTROL),
        kind: Kind::Choice(&["on", "off"]),
        why: "Sibling threads add spinners to contended locks, and throughput to most other loads.",
    },
];

impl Kind {
    /// Whether `at_least` makes sense.
    pub fn is_ordered(self) -> bool {
        matches!(self, Self::Number { .. } | Self::Size { .. } | Self::Any)
    }
}

pub fn by_key(key: &str) -> Option<&'static Setting> {
    SETTINGS.iter().find(|setting| setting.key == key)
}
