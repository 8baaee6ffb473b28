//! What the kernel says of a server's surroundings. Rates are for each second.

use serde::{Deserialize, Serialize};

use crate::Bytes;
use crate::incident::Culprit;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Host {
    /// How many CPUs the server may use.
    pub cpus: f64,
    /// How many of them were in use, by anybody. Stolen time counts as use.
    pub busy: f64,
    /// Of that use, the share that the hypervisor took.
    pub steal: f64,
    /// Set while a quota holds the server back.
    pub quota: Option<Quota>,
    /// The share of the time in which some process of its cgroup was stalled for memory.
    pub memory_stall: f64,
    /// Set while its cgroup is at a limit.
    pub memory_limit: Option<MemoryLimit>,
    /// The largest other process under that limit.
    pub shares_the_limit: Option<OtherProcess>,
    /// The slowest of those under its data and its WAL.
    pub disk: Option<Disk>,
    /// The unit, while its cgroup has a limit on I/O and waits for I/O.
    pub io_limit: Option<String>,
    /// The other commands that use the host most.
    pub others: Vec<OtherProcess>,
    /// Processes that the whole host started.
    pub forks: f64,
    /// CPUs that the postmaster used, and its children that have ended.
    pub churn: f64,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Quota {
    pub cpus: f64,
    /// The time for which it was throttled, added up over all CPUs.
    pub throttled: f64,
    pub unit: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct MemoryLimit {
    pub bytes: Bytes,
    pub unit: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Disk {
    pub name: String,
    /// The mean seconds for a request; `None` if there was none.
    pub latency: Option<f64>,
    /// Bytes.
    pub read: f64,
    pub written: f64,
}

/// The processes of one name in one unit.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct OtherProcess {
    /// Its pid is that of the busiest.
    #[serde(flatten)]
    pub who: Culprit,
    pub processes: u32,
    /// On the server's CPUs.
    pub cpus: f64,
    /// Resident.
    pub memory_bytes: Bytes,
    /// Bytes read from and written to any disk.
    pub io: f64,
}

impl Host {
    pub fn is_saturated(&self) -> bool {
        self.busy >= 0.8 * self.cpus && self.cpus > 0.0
    }

    pub fn is_short_of_memory(&self) -> bool {
        self.memory_stall >= 0.1
    }

    pub fn other_cpus(&self) -> f64 {
        self.others.iter().fold(0.0, |sum, other| sum + other.cpus)
    }

    /// The commands that are no clients, if they have much of CPUs that are all in use.
    pub fn crowd(&self) -> Vec<OtherProcess> {
        let strangers = self.others.iter().filter(|it| !it.is_client() && it.cpus >= 0.05);
        let taken: f64 = strangers.clone().map(|it| it.cpus).sum();
        strangers.filter(|_| self.is_saturated() && taken >= 0.2 * self.cpus).cloned().collect()
    }

    pub fn disk_latency(&self) -> Option<f64> {
        self.disk.as_ref()?.latency
    }
}

impl OtherProcess {
    /// These take more CPU time as the server does more, and make its load rather than hinder it.
    pub fn is_client(&self) -> bool {
        ["pgbench", "psql", "pgbouncer", "odyssey", "pgcat", "pgpool"].contains(&self.command())
    }

    pub fn command(&self) -> &str {
        self.who.command.as_deref().unwrap_or_default()
    }
}
