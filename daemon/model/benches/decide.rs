//! How long one decision takes on a 16-node, 1 TB host, and how much memory it needs.

#![expect(clippy::disallowed_methods, clippy::disallowed_types, reason = "it measures")]

#[allow(dead_code)]
#[path = "../tests/simulation/host.rs"]
mod host;

use std::process::ExitCode;
use std::time::{Duration, Instant};

use host::Host;
use numasteer_model::Bytes;
use numasteer_model::policy::ClusterPolicy;
use numasteer_model::topology::Topology;

const TENANTS: usize = 64;

struct Cost {
    median: Duration,
    slowest: Duration,
    peak_memory: Bytes,
}

/// All tenants share a database and a table, which is the hardest case for grouping. Samples grow
/// with the backends, although the real sampler's rate is capped.
fn measure(backends: usize) -> Cost {
    let mut host =
        Host::new(Topology::uniform(16, 32, Bytes::gib(96)), &ClusterPolicy::default(), 1);
    (host.common_share, host.sample_rate) = (0.1, backends as f64);
    for tenant in 0..TENANTS {
        host.add_tenant(1, (backends + tenant) / TENANTS, 7.0, Bytes::gib(16));
    }
    let decide = |_| {
        let observation = host.observe();
        let started = Instant::now();
        host.decide(&observation);
        started.elapsed()
    };
    let mut times: Vec<Duration> = (0..90).map(decide).collect();
    assert!(host.plan.pages.is_some_and(|pages| pages.has_homes()), "it never partitioned");
    times.sort();
    Cost {
        median: times[times.len() / 2],
        slowest: times[times.len() - 1],
        peak_memory: peak_memory(),
    }
}

/// Of the whole process, the simulated host included.
fn peak_memory() -> Bytes {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap().parse().unwrap()
}

fn main() -> ExitCode {
    let [base, tenfold] = [5_000, 50_000].map(|backends| {
        let cost = measure(backends);
        let Cost { median, slowest, peak_memory } = &cost;
        println!(
            "{backends:>6} backends: median {median:.1?}, slowest {slowest:.1?}, peak memory {}",
            peak_memory.human()
        );
        cost
    });
    let growth = tenfold.median.as_secs_f64() / base.median.as_secs_f64();
    println!("ten times the backends take {growth:.1} times as long");
    let met = base.slowest <= Duration::from_millis(50)
        && base.peak_memory <= Bytes::mib(100)
        && growth <= 15.0;
    println!("targets (50 ms, 100 MB, 15 times): {}", if met { "met" } else { "MISSED" });
    if met { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
