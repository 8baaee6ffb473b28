//! What the server says that its processes do. Pids are the server's own.

use super::BackendKind;
use crate::Pid;
use crate::placement::Identity;

/// One row of `pg_stat_activity`.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Activity {
    /// `None` for what no class may have.
    pub backend: Option<BackendKind>,
    /// Whether all others need it to get on: the server's own helpers, a vacuum against
    /// wraparound, and the sender to a synchronous standby.
    pub is_vital: bool,
    pub identity: Identity,
    /// Set for a parallel worker.
    pub leader: Option<Pid>,
    pub state: State,
    pub wait: Option<Wait>,
    /// When its last statement began, in microseconds since 1970.
    pub statement: Option<i64>,
    /// Whether it is likely to use the WAL.
    pub writes: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum State {
    #[default]
    Idle,
    IdleInTransaction,
    Active,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wait {
    /// For a lock in `pg_locks`.
    Lock,
    /// For a lightweight lock of the WAL.
    WalLock,
    /// For any other whose holder the server does not name.
    LightLock,
    /// For a client, a timer or work: it holds no lightweight lock then.
    Rest,
    /// For the disk, mostly.
    Other,
}

/// One lock that somebody waits for.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Contest {
    pub waiters: Vec<Pid>,
    pub holders: Vec<Pid>,
}
