//! What `doctor` looks for in the kernel.

use std::collections::BTreeMap;

use super::finding::Severity::{Advice, Warning};
use super::finding::{Outcome, set};
use crate::host::hugepages::{Pools, total};
use crate::topology::Topology;
use crate::{Bytes, NodeId};

/// A setting is `None` where this kernel lacks it.
#[derive(Clone, Debug, Default)]
pub struct HostEvidence {
    pub topology: Topology,
    pub numa_balancing: Option<String>,
    pub transparent_hugepages: Option<String>,
    pub zone_reclaim: Option<String>,
    pub clocksource: Option<String>,
    pub other_clocksources: Vec<String>,
    /// With the page cache that nothing has used lately, which costs little to give up.
    pub free: BTreeMap<NodeId, Bytes>,
    pub pools: Pools,
    /// Pages of the default size that the kernel's command line or a sysctl.d file asks for,
    /// and where.
    pub pages_asked: Option<(u64, String)>,
    /// TuneD and numad, where they run or start at boot.
    pub rivals: Vec<String>,
}

type Check = fn(&HostEvidence) -> Outcome;

pub(super) const CHECKS: [(&str, Check); 9] = [
    ("numa_balancing", numa_balancing),
    ("transparent_hugepages", transparent_hugepages),
    ("zone_reclaim", zone_reclaim),
    ("clocksource", clocksource),
    ("smt", smt),
    ("free_memory", free_memory),
    ("hugepage_pool", hugepage_pool),
    ("rival_tuner", rival_tuner),
    ("topology", topology),
];

impl HostEvidence {
    pub(super) fn cores(&self) -> usize {
        self.topology.nodes.iter().map(|node| node.cores.len()).sum()
    }

    pub(super) fn memory(&self) -> Bytes {
        self.topology.nodes.iter().map(|node| node.memory_bytes).sum()
    }
}

fn lacks(what: &str) -> Outcome {
    Outcome::Unavailable(format!("this host shows no {what}"))
}

fn numa_balancing(host: &HostEvidence) -> Outcome {
    let nodes = host.topology.nodes.len();
    match host.numa_balancing.as_deref() {
        None => lacks("kernel.numa_balancing"),
        // Mode 2 only promotes pages out of slow memory.
        Some("0" | "2") => Outcome::Passed,
        Some(mode) => if nodes > 1 { Warning } else { Advice }.found(
            "The kernel's NUMA balancing unmaps and moves shared buffers under running backends.",
            format!("kernel.numa_balancing is {mode}; nodes: {nodes}"),
            set("host.numa_balancing off"),
        ),
    }
}

fn transparent_hugepages(host: &HostEvidence) -> Outcome {
    match host.transparent_hugepages.as_deref() {
        None => lacks("transparent huge pages"),
        Some("always") => Warning.found(
            "Transparent huge pages stall backends in compaction, and bloat their heaps.",
            "/sys/kernel/mm/transparent_hugepage/enabled is always".into(),
            set("host.transparent_hugepages never"),
        ),
        Some(_) => Outcome::Passed,
    }
}

fn zone_reclaim(host: &HostEvidence) -> Outcome {
    match host.zone_reclaim.as_deref() {
        None => lacks("vm.zone_reclaim_mode"),
        Some("0") => Outcome::Passed,
        Some(mode) => Warning.found(
            "Zone reclaim drops page cache while other nodes have free memory.",
            format!("vm.zone_reclaim_mode is {mode}"),
            set("host.zone_reclaim 0"),
        ),
    }
}

fn clocksource(host: &HostEvidence) -> Outcome {
    const SLOW: [&str; 6] = ["hpet", "acpi_pm", "pit", "jiffies", "refined-jiffies", "xen"];
    let Some(current) = &host.clocksource else { return lacks("clocksource") };
    if !SLOW.contains(&current.as_str()) {
        return Outcome::Passed;
    }
    let remedy = match host.other_clocksources.iter().find(|other| !SLOW.contains(&other.as_str()))
    {
        Some(fast) => format!("Boot with clocksource={fast}; pg_test_timing shows the gain."),
        None => {
            "The kernel offers no faster one: `dmesg | grep -i tsc` says why it distrusts the TSC."
                .into()
        }
    };
    Warning.found(
        "Reading the clock is slow, and PostgreSQL does it for every statement.",
        format!("the clocksource is {current}; available: {}", host.other_clocksources.join(", ")),
        remedy,
    )
}

fn smt(host: &HostEvidence) -> Outcome {
    let cpus: usize = host.topology.nodes.iter().map(|node| node.cpus.len()).sum();
    if cpus <= host.cores() {
        return Outcome::Passed;
    }
    Advice.found(
        "SMT is on: it adds throughput to most loads, and spinners to contended locks.",
        format!("{cpus} CPUs on {} cores", host.cores()),
        "Size connection pools by cores. To see whether SMT costs here, give `numasteerctl bench compare` your policy and a copy with `host: {smt: off}`.",
    )
}

fn free_memory(host: &HostEvidence) -> Outcome {
    let nodes =
        host.topology.nodes.iter().filter(|node| !node.cpus.is_empty() && node.memory_bytes.0 > 0);
    let mut shares: Vec<(f64, String)> = Vec::new();
    for node in nodes {
        let Some(free) = host.free.get(&node.id) else { return lacks("free memory by node") };
        let told =
            format!("node {} has {} free of {}", node.id, free.human(), node.memory_bytes.human());
        shares.push((free.0 as f64 / node.memory_bytes.0 as f64, told));
    }
    shares.sort_by(|one, other| one.0.total_cmp(&other.0));
    match &shares[..] {
        [(least, full), .., (most, empty)] if most - least > 0.25 && *least < most / 4.0 => Warning
            .found(
                "Free memory is lopsided: one node reclaims or swaps while another lies unused.",
                format!("{full}; {empty}"),
                format!(
                    "`numastat -m` shows what fills the node. If it is the server's shared memory, spread that. {}",
                    set("placement.strategy adaptive")
                ),
            ),
        _ => Outcome::Passed,
    }
}

fn hugepage_pool(host: &HostEvidence) -> Outcome {
    let Some((asked, by)) = &host.pages_asked else { return Outcome::Passed };
    let pool = host.pools.default_page_size.and_then(|size| host.pools.by_size.get(&size));
    let Some(pool) = pool else { return lacks("huge page pool") };
    if total(&pool.pages) >= *asked {
        return Outcome::Passed;
    }
    let by_node: Vec<String> =
        pool.pages.iter().map(|(node, pages)| format!("node {node} has {pages}")).collect();
    Warning.found(
        "The huge page pool is smaller than was asked for.",
        format!("{by} asks for {asked} pages; {}", by_node.join(", ")),
        format!(
            "Take that request out of {by}, and have the pool sized for the servers. {}",
            set("host.hugepages auto")
        ),
    )
}

fn rival_tuner(host: &HostEvidence) -> Outcome {
    if host.rivals.is_empty() {
        return Outcome::Passed;
    }
    Warning.found(
        "Another tuner changes the same settings, or moves the same processes.",
        host.rivals.join("; "),
        "Keep one: `numasteerctl import-tuned` carries a profile over; then `systemctl disable --now` the other.",
    )
}

fn topology(host: &HostEvidence) -> Outcome {
    host.topology.unreliable.clone().map_or(Outcome::Passed, |fault| {
        Warning.found(
            "The NUMA tables make no sense, so no backend is pinned.",
            fault,
            "Update the firmware.",
        )
    })
}
