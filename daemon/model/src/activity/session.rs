//! One process of a server, as `pg_stat_activity` shows it. It has no query text.

use std::time::{Duration, SystemTime};

use super::Wait;
use crate::Pid;
use crate::placement::Identity;

#[derive(Clone, Debug, PartialEq)]
pub struct Session {
    pub pid: Pid,
    pub kind: Kind,
    /// A name that the process lacks is `None`. A database or role whose name the server has not
    /// told yet is its oid in digits.
    pub identity: Identity,
    /// Only where `compute_query_id` is on, or an extension such as pg_stat_statements sets it.
    pub query_id: Option<i64>,
    pub state: State,
    /// `None` while it runs, or waits for a CPU.
    pub wait: Option<Wait>,
    /// Set for a parallel worker.
    pub leader: Option<Pid>,
    /// Of the statement that runs, or else of the last one.
    pub statement_start: Option<SystemTime>,
    pub transaction_start: Option<SystemTime>,
    /// Whether its transaction has written.
    pub has_written: bool,
    /// Whether all others need it to get on: the server's own helpers, a vacuum against
    /// wraparound, and the sender to a synchronous standby.
    pub is_vital: bool,
    /// Whether a client's statement is a `VACUUM`, `ANALYZE`, `CLUSTER`, `REINDEX` or `CREATE INDEX`.
    pub is_maintenance: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Kind {
    Client,
    ParallelWorker,
    Autovacuum,
    Walsender,
    /// A worker of logical replication or of an extension.
    Background,
    Checkpointer,
    BackgroundWriter,
    WalWriter,
    /// From PostgreSQL 18, it reads for other processes.
    IoWorker,
    /// It replays the WAL.
    Startup,
    /// The archiver, the autovacuum launcher, the WAL receiver and the like.
    OtherHelper,
}

/// A helper is idle while it waits for work, and otherwise active.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    Idle,
    IdleInTransaction,
    Active,
}

impl Kind {
    /// From `backend_type`.
    pub fn named(name: &str) -> Self {
        match name {
            "client backend" => Self::Client,
            "parallel worker" => Self::ParallelWorker,
            "autovacuum worker" => Self::Autovacuum,
            "walsender" => Self::Walsender,
            "checkpointer" => Self::Checkpointer,
            "background writer" => Self::BackgroundWriter,
            "walwriter" => Self::WalWriter,
            "io worker" => Self::IoWorker,
            "startup" => Self::Startup,
            "archiver"
            | "autovacuum launcher"
            | "slotsync worker"
            | "walreceiver"
            | "walsummarizer" => Self::OtherHelper,
            _ => Self::Background,
        }
    }

    /// Whether it works for the whole server.
    pub fn is_helper(self) -> bool {
        use Kind::*;
        matches!(
            self,
            Checkpointer | BackgroundWriter | WalWriter | IoWorker | Startup | OtherHelper
        )
    }
}

impl Session {
    /// One that is idle, and has no names.
    pub fn new(pid: Pid, kind: Kind) -> Self {
        Self {
            pid,
            kind,
            identity: Identity::default(),
            query_id: None,
            state: State::Idle,
            wait: None,
            leader: None,
            statement_start: None,
            transaction_start: None,
            has_written: false,
            is_vital: kind.is_helper(),
            is_maintenance: false,
        }
    }

    /// For how long its statement has run, if one runs.
    pub fn running_for(&self, now: SystemTime) -> Option<Duration> {
        let start = self.statement_start.filter(|_| self.state == State::Active)?;
        Some(now.duration_since(start).unwrap_or_default())
    }
}
