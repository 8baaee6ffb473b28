//! The ways in which a session spends its time.

use std::collections::BTreeMap;
use std::ops::{AddAssign, Index, IndexMut};

use serde::{Deserialize, Serialize};

use crate::activity::{Wait, WaitKind};
use crate::analysis::wait_class::WaitClass;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Spent {
    Running,
    /// Ready to run, while others have the CPUs.
    Queued,
    /// Ready to run, while its cgroup has used up its quota.
    Throttled,
    /// Taken by the hypervisor.
    Stolen,
    /// In the kernel, freeing memory or bringing it back.
    Reclaiming,
    Lock,
    Lwlock,
    Disk,
    Other,
    /// Waiting for its client, for its parallel workers, or in a sleep of its own.
    Client,
}

/// Sessions on average, or seconds of their time. Its JSON leaves out what is 0.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(from = "BTreeMap<String, f64>", into = "BTreeMap<String, f64>")]
pub struct Times([f64; Spent::ALL.len()]);

impl Spent {
    pub const ALL: [Self; 10] = [
        Self::Running,
        Self::Queued,
        Self::Throttled,
        Self::Stolen,
        Self::Reclaiming,
        Self::Lock,
        Self::Lwlock,
        Self::Disk,
        Self::Other,
        Self::Client,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::Running => "running",
            Self::Queued => "queued",
            Self::Throttled => "throttled",
            Self::Stolen => "stolen",
            Self::Reclaiming => "reclaiming",
            Self::Lock => "lock",
            Self::Lwlock => "lwlock",
            Self::Disk => "disk",
            Self::Other => "other",
            Self::Client => "client",
        }
    }

    pub fn in_wait(wait: &Wait) -> Self {
        const FOR_WORKERS: [&str; 6] =
            ["ExecuteGather", "MessageQueue", "Hash", "Parallel", "BgWorker", "BtreePage"];
        let is_for_workers = || FOR_WORKERS.iter().any(|start| begins(wait, start));
        match (wait.kind, wait.class()) {
            (WaitKind::Io, _) | (_, WaitClass::WalWrite | WaitClass::DataIo) => Self::Disk,
            (WaitKind::Lock, _) => Self::Lock,
            (_, WaitClass::Replication) => Self::Other,
            (WaitKind::LwLock, _) | (_, WaitClass::Spinlock) => Self::Lwlock,
            (_, WaitClass::ProcArray | WaitClass::TransactionStatus) => Self::Lwlock,
            (WaitKind::Client | WaitKind::Timeout | WaitKind::Activity, _) => Self::Client,
            (WaitKind::Ipc, _) if is_for_workers() => Self::Client,
            _ => Self::Other,
        }
    }
}

/// Letter case differs between versions.
pub fn begins(wait: &Wait, start: &str) -> bool {
    wait.event.get(..start.len()).is_some_and(|it| it.eq_ignore_ascii_case(start))
}

impl Times {
    pub fn iter(&self) -> impl Iterator<Item = (Spent, f64)> + use<> {
        Spent::ALL.into_iter().zip(self.0)
    }

    pub fn total(&self) -> f64 {
        self.0.iter().sum()
    }

    /// The time in which sessions had work to do, and could not.
    pub fn held_up(&self) -> f64 {
        (self.total() - self[Spent::Running] - self[Spent::Client]).max(0.0)
    }

    /// Those that are worth showing, the largest first.
    pub fn ranked(&self) -> Vec<(Spent, f64)> {
        let least = self.total() * 0.02;
        let mut parts: Vec<_> = self.iter().filter(|(_, time)| *time > least).collect();
        parts.sort_by(|a, b| b.1.total_cmp(&a.1));
        parts
    }

    pub fn scaled(&self, by: f64) -> Self {
        Self(self.0.map(|time| time * by))
    }

    /// Moves a `share` of one kind to another.
    pub fn shift(&mut self, from: Spent, to: Spent, share: f64) {
        let moved = self[from] * share.clamp(0.0, 1.0);
        self[from] -= moved;
        self[to] += moved;
    }
}

impl Index<Spent> for Times {
    type Output = f64;

    fn index(&self, spent: Spent) -> &f64 {
        &self.0[spent as usize]
    }
}

impl IndexMut<Spent> for Times {
    fn index_mut(&mut self, spent: Spent) -> &mut f64 {
        &mut self.0[spent as usize]
    }
}

impl AddAssign for Times {
    fn add_assign(&mut self, other: Self) {
        other.iter().for_each(|(spent, time)| self[spent] += time);
    }
}

impl From<BTreeMap<String, f64>> for Times {
    fn from(named: BTreeMap<String, f64>) -> Self {
        Self(Spent::ALL.map(|spent| named.get(spent.name()).copied().unwrap_or_default()))
    }
}

impl From<Times> for BTreeMap<String, f64> {
    fn from(times: Times) -> Self {
        let spent = times.iter().filter(|(_, time)| *time > 0.0);
        spent.map(|(spent, time)| (spent.name().into(), time)).collect()
    }
}
