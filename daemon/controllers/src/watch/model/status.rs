//! The watcher's section of a cluster's status.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::host::{Disk, OtherProcess};
use super::locks::Holder;
use super::second::Second;
use super::time::Times;
use super::totals::{self, SessionTime, Totals};
use crate::Bytes;
use crate::incident::{Culprit, Incident};
use crate::status::ClusterStatus;

pub const NAME: &str = "watch";
const MOST_SESSIONS: usize = 8;
const MOST_WAITS: usize = 5;
const MOST_OTHERS: usize = 3;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct WatchStatus {
    /// Of the last second or so.
    pub now: Option<Figures>,
    /// Why `now` is unavailable.
    pub reason: Option<String>,
    /// The sessions' seconds, and the crashes, since the daemon started.
    pub seconds: Times,
    pub crashes: u32,
    /// Those that last, or have only just ended.
    pub incidents: Vec<Incident>,
    /// The start of the newest one that lasts.
    pub ongoing: Option<u64>,
}

/// Numbers of sessions are averages.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Figures {
    pub time: Times,
    /// The busiest first.
    pub sessions: Vec<SessionTime>,
    /// Sessions in the commonest wait events.
    pub waits: BTreeMap<String, f64>,
    pub lock_holder: Option<Holder>,
    pub transactions_per_second: Option<f64>,
    pub connections: u32,
    /// The slots that ordinary roles may take.
    pub connection_limit: u32,
    /// What the backends have of their own.
    pub backend_memory_bytes: Option<Bytes>,
    pub largest_backend_bytes: Option<Bytes>,
    pub disk: Option<Disk>,
    /// The share of the time in which the checkpointer wrote or synced.
    pub checkpointing: f64,
    /// The other commands that use the host most. They are looked for only while it is busy.
    pub others: Vec<OtherProcess>,
}

impl WatchStatus {
    /// `None` in a status from a release that did not watch.
    pub fn of(cluster: &ClusterStatus) -> Option<Self> {
        cluster.sections.get(NAME)
    }

    pub fn current(&self) -> Option<&Incident> {
        self.incidents.iter().find(|incident| Some(incident.start) == self.ongoing)
    }
}

impl Figures {
    pub fn of(second: &Second) -> Self {
        let busy = second.groups.iter().filter(|group| group.time.total() >= 0.001);
        let mut sessions =
            busy.map(|group| SessionTime { who: group.who.clone(), time: group.time }).collect();
        totals::cut(&mut sessions, MOST_SESSIONS);
        let mut waits: Vec<_> = second.events.clone().into_iter().collect();
        waits.sort_by(|a, b| b.1.total_cmp(&a.1));
        let others = second.host.others.iter().filter(|other| other.cpus >= 0.05);
        let mut others: Vec<_> = others.cloned().collect();
        others.sort_by(|a, b| b.cpus.total_cmp(&a.cpus));
        others.truncate(MOST_OTHERS);
        Self {
            time: second.time,
            sessions,
            waits: waits.into_iter().take(MOST_WAITS).collect(),
            lock_holder: second.holder.clone(),
            transactions_per_second: second.clients.transactions_per_second,
            connections: second.clients.connected,
            connection_limit: second.clients.limit,
            backend_memory_bytes: second.clients.memory_bytes,
            largest_backend_bytes: second.clients.largest.as_ref().map(|(_, size)| *size),
            disk: second.host.disk.clone(),
            checkpointing: second.checkpointing,
            others,
        }
    }

    /// What these figures add up to in so many seconds.
    pub fn totals(&self, seconds: f64) -> Totals {
        let mut totals = Totals::default();
        for SessionTime { who, time } in &self.sessions {
            let who = Culprit { pid: None, ..who.clone() };
            totals.sessions.push(SessionTime { who, time: time.scaled(seconds) });
        }
        for other in &self.others {
            *totals.others.entry(other.command().into()).or_default() += other.cpus * seconds;
        }
        totals
    }
}
