//! A server's CPUs, cgroups and disks, read as rates.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use numasteer_linux::root::Root;
use numasteer_linux::steering::affinity;
use numasteer_linux::steering::load::HostTicks;
use numasteer_linux::steering::process::usage::Usage;
use numasteer_linux::steering::stalls::{self, Cgroups, CpuQuota, DiskTotals};
use numasteer_linux::tuning::disks;
use numasteer_model::watch::{Disk, Host, MemoryLimit, Quota};
use numasteer_model::{CpuSet, Pid};
use numasteer_postgres::discover::Postmaster;

/// How often its cgroups and CPUs are looked up again, and its disks.
const PLACE_LASTS: Duration = Duration::from_secs(10);
const DISKS_LAST: Duration = Duration::from_secs(120);
/// From this share of stalled time, the limits are read.
const STALLED: f64 = 0.05;
/// Placement may hold the postmaster on fewer CPUs than its backends.
const BACKENDS_ASKED: usize = 16;

#[derive(Default)]
pub struct Surroundings {
    pub cpus: CpuSet,
    cgroups: Option<Cgroups>,
    placed_at: Option<Instant>,
    disks: BTreeSet<String>,
    disks_found_at: Option<Instant>,
    last: Option<Totals>,
    memory_limit: Option<MemoryLimit>,
}

struct Totals {
    at: Instant,
    ticks: HostTicks,
    quotas: Vec<CpuQuota>,
    memory_stall: Option<Duration>,
    io_stall: Option<Duration>,
    disks: BTreeMap<String, DiskTotals>,
    postmaster: Option<Duration>,
}

/// Returns true, and starts the time again, if it has run out.
pub fn is_due(since: &mut Option<Instant>, interval: Duration) -> bool {
    let is_due = since.is_none_or(|at| at.elapsed() >= interval);
    if is_due {
        *since = Some(Instant::now());
    }
    is_due
}

impl Surroundings {
    pub fn unit(&self) -> Option<String> {
        self.cgroups.as_ref()?.unit()
    }

    /// Since the last call; the first gives `None`. The other processes are left to the caller.
    pub fn read(
        &mut self,
        server: &Postmaster,
        backends: impl Iterator<Item = Pid>,
        ticks: &HostTicks,
    ) -> Option<Host> {
        if is_due(&mut self.placed_at, PLACE_LASTS) {
            self.cgroups = Cgroups::of(server.pid).ok();
            let masks = backends.take(BACKENDS_ASKED).chain([server.pid]).flat_map(affinity::get);
            self.cpus = masks.fold(CpuSet::new(), |all, its| all.union(&its));
        }
        if is_due(&mut self.disks_found_at, DISKS_LAST) {
            let dirs = [server.data_dir.clone(), server.data_dir.join("pg_wal")];
            self.disks =
                dirs.iter().flat_map(|dir| disks::under(&Root::live(), dir)).flatten().collect();
        }
        let cgroups = self.cgroups.as_ref();
        let disks = self.disks.iter().filter_map(|it| Some((it.clone(), stalls::disk_totals(it)?)));
        let now = Totals {
            at: Instant::now(),
            ticks: ticks.clone(),
            quotas: cgroups.map(Cgroups::cpu_quotas).unwrap_or_default(),
            memory_stall: cgroups.and_then(|it| it.stalled_for("memory")),
            io_stall: cgroups.and_then(|it| it.stalled_for("io")),
            disks: disks.collect(),
            postmaster: Usage::of(server.pid).map(|it| it.cpu_time),
        };
        let then = self.last.replace(now)?;
        let mut host = self.rates(&then, self.last.as_ref()?);
        // The stall may have ended just now, with memory freed, so the limit holds for as long.
        let earlier = self.memory_limit.take().filter(|_| host.is_short_of_memory());
        host.memory_limit = host.memory_limit.or(earlier);
        self.memory_limit.clone_from(&host.memory_limit);
        Some(host)
    }

    fn rates(&self, then: &Totals, now: &Totals) -> Host {
        let passed = now.at - then.at;
        let share = |then: Option<Duration>, now: Option<Duration>| {
            then.zip(now)
                .map_or(0.0, |(then, now)| now.saturating_sub(then).div_duration_f64(passed))
        };
        let (busy, stolen) = now.ticks.cpus_since(&then.ticks, |cpu| self.cpus.contains(cpu));
        let quotas = now.quotas.iter().filter_map(|CpuQuota { unit, cpus, throttled }| {
            let before = then.quotas.iter().find(|it| it.unit == *unit && it.cpus == *cpus)?;
            let throttled = share(Some(before.throttled), Some(*throttled));
            (throttled > 0.0).then(|| Quota { cpus: *cpus, throttled, unit: unit.clone() })
        });
        let memory_stall = share(then.memory_stall, now.memory_stall).min(1.0);
        let if_stalled = |share: f64| self.cgroups.as_ref().filter(|_| share >= STALLED);
        let disks = now.disks.iter();
        let disks =
            disks.filter_map(|(name, it)| Some(disk(name, then.disks.get(name)?, it, passed)));
        let cpus = self.cpus.len() as f64;
        Host {
            cpus,
            busy,
            steal: if busy > 0.0 { stolen / busy } else { 0.0 },
            quota: quotas.max_by(|a, b| a.throttled.total_cmp(&b.throttled)),
            memory_stall,
            memory_limit: (if_stalled(memory_stall).and_then(Cgroups::reached_memory_limit))
                .map(|(unit, bytes)| MemoryLimit { bytes, unit }),
            disk: disks
                .max_by(|a, b| a.latency.unwrap_or(0.0).total_cmp(&b.latency.unwrap_or(0.0))),
            io_limit: if_stalled(share(then.io_stall, now.io_stall)).and_then(Cgroups::io_limit),
            shares_the_limit: None,
            others: Vec::new(),
            forks: now.ticks.forks.saturating_sub(then.ticks.forks) as f64 / passed.as_secs_f64(),
            // A backend that ends after a long life brings all its time along.
            churn: Some(share(then.postmaster, now.postmaster))
                .filter(|it| *it <= 1.2 * cpus)
                .unwrap_or(0.0),
        }
    }
}

fn disk(name: &str, then: &DiskTotals, now: &DiskTotals, passed: Duration) -> Disk {
    let seconds = passed.as_secs_f64();
    let latency = match now.requests.saturating_sub(then.requests) {
        // It has not answered in all this time.
        0 => (then.in_flight > 0).then_some(seconds),
        requests => Some(now.waited.saturating_sub(then.waited).as_secs_f64() / requests as f64),
    };
    Disk {
        name: name.into(),
        latency,
        read: now.read.saturating_sub(then.read).0 as f64 / seconds,
        written: now.written.saturating_sub(then.written).0 as f64 / seconds,
    }
}
