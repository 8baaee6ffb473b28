//! A server at one moment.

use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use super::Session;
use crate::Pid;

#[derive(Clone, Debug, PartialEq)]
pub struct Sample {
    pub at: SystemTime,
    /// The time that it stands for: since the sample before, but not across a gap in the feed.
    pub covers: Duration,
    pub source: Source,
    /// Every process that is not idle, by pid. The sessions through which we watch are left out.
    pub sessions: Vec<Session>,
    /// The processes that have come, or have done anything, since the sample before.
    pub stirred: Vec<Pid>,
    /// Those of them that have not only run statements and become idle again, under the same names.
    pub altered: Vec<Pid>,
    /// Those that have ended since then.
    pub ended: Vec<Pid>,
    pub connections: Connections,
    /// Each heavyweight lock that somebody waits for.
    pub locks: Vec<LockWait>,
    /// Whether the postmaster has started its helpers anew since the sample before, as after a crash.
    pub follows_crash: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Source {
    Segment,
    /// The segment is not understood, so `pg_stat_activity` is asked, and less often.
    Sql,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Connections {
    /// Client backends, without our own.
    pub clients: u32,
    /// `max_connections`.
    pub most: u32,
    /// Those of them that an ordinary role cannot have.
    pub reserved: u32,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct LockWait {
    pub waiters: Vec<Pid>,
    /// Those whose hold keeps a waiter out. A holder may be idle, or wait for another lock. It is
    /// empty for a prepared transaction's lock, and for one that changed hands as it was read.
    pub holders: Vec<Pid>,
}

impl Sample {
    pub fn session(&self, pid: Pid) -> Option<&Session> {
        let at = self.sessions.binary_search_by_key(&pid, |session| session.pid).ok()?;
        Some(&self.sessions[at])
    }
}

impl Connections {
    /// The slots that ordinary roles can still take.
    pub fn free(self) -> u32 {
        self.most.saturating_sub(self.reserved).saturating_sub(self.clients)
    }
}
