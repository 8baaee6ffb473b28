//! What either source says of the processes. Pids are the server's own, and names are still oids.

use std::sync::Arc;
use std::time::SystemTime;

use numasteer_model::Pid;
use numasteer_model::activity::{Kind, LockWait, State, Wait, WaitKind};
use numasteer_model::ids::Oid;

#[derive(Clone, Debug, PartialEq)]
pub struct Row {
    pub pid: Pid,
    pub started: Option<SystemTime>,
    pub kind: Kind,
    pub database: Option<Oid>,
    pub role: Option<Oid>,
    pub application: Arc<str>,
    pub reported: Reported,
    pub wait: Option<Wait>,
    pub leader: Option<Pid>,
    pub query_id: Option<i64>,
    pub statement_start: Option<SystemTime>,
    pub transaction_start: Option<SystemTime>,
    pub has_written: bool,
    pub command: Command,
    pub prevents_wraparound: bool,
}

/// The `state` column.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Reported {
    /// A helper, or a backend that is still starting.
    Nothing,
    State(State),
    /// It has `track_activities` off.
    Untracked,
}

/// The command whose progress it reports.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Command {
    Vacuum,
    /// `ANALYZE`, `CLUSTER`, `VACUUM FULL`, `REINDEX` or `CREATE INDEX`.
    OtherMaintenance,
    BaseBackup,
    Other,
}

/// What has changed since the scan before.
#[derive(Default)]
pub struct Scan {
    /// Every process, but for clients that have been idle all the while.
    pub rows: Vec<Row>,
    pub ended: Vec<Pid>,
    pub locks: Vec<LockWait>,
    /// Whether a session ran with `track_activities` off, even one that has ended.
    pub saw_untracked: bool,
}

impl Row {
    pub fn state(&self) -> State {
        let wait = self.wait.as_ref();
        let waits_on = |kind| wait.is_some_and(|wait| wait.kind == kind);
        let waits_for = |event| wait.is_some_and(|wait| wait.is(event));
        let has_no_work = waits_on(WaitKind::Activity)
            || waits_for("WalSenderWaitForWAL")
            || waits_for("RecoveryRetrieveRetryInterval");
        match self.reported {
            _ if has_no_work => State::Idle,
            Reported::State(state) => state,
            Reported::Nothing if matches!(self.kind, Kind::Client | Kind::Walsender) => State::Idle,
            // An extension's worker sleeps under that type.
            _ if waits_for("ClientRead") || waits_on(WaitKind::Extension) => State::Idle,
            _ => State::Active,
        }
    }
}
