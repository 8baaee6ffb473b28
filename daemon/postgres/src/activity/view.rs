//! Rows from `pg_stat_activity`: to prove the segment's layout, and in its stead.

use std::collections::BTreeSet;
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use numasteer_model::Pid;
use numasteer_model::activity::{Connections, Kind, LockWait, State, Wait, WaitKind};
use numasteer_model::ids::Oid;
use postgres::types::Type;
use postgres::{Client, Statement};

use super::Caller;
use super::locks::{self, Queue};
use super::row::{Command, Reported, Row, Scan};
use crate::Result;
use crate::sql::{self, Endpoint, Urgency, Verbatim};

/// `DROP DATABASE` and its like wait 5 s for other sessions to leave, and a smart shutdown for ever.
const SESSION_LASTS: Duration = Duration::from_secs(3);
/// With fewer slots free, a burst of connections might need ours, so it is not kept between looks.
const FREE_TO_KEEP: u32 = 16;
/// A backend reads the clock a moment before others can see what it wrote.
const OVERLAP: Duration = Duration::from_millis(100);

/// One reading of the lock table, where `pg_blocking_pids` would make one for each waiter.
const LOCKS: &str = "
    SELECT array_agg(pid), array_agg(mode), array_agg(granted)
      FROM pg_locks
     WHERE pid IS NOT NULL AND NOT fastpath AND mode <> 'SIReadLock'
     GROUP BY locktype, database, relation, page, tuple, virtualxid, transactionid::text,
              classid, objid, objsubid
    HAVING bool_or(NOT granted)";

/// Our own row has two more columns: the server's clock, and everybody's pid.
fn query(major: u32) -> String {
    let query_id = if major >= 14 { "query_id" } else { "NULL::int8" };
    format!(
        "SELECT pid, backend_start, backend_type, datid, usesysid, application_name, state,
                wait_event_type, wait_event, leader_pid, {query_id}, query_start, xact_start,
                backend_xid IS NOT NULL,
                CASE WHEN state <> 'active' THEN NULL
                     WHEN pid IN (SELECT pid FROM pg_stat_progress_vacuum) THEN 'vacuum'
                     WHEN pid IN (SELECT pid FROM pg_stat_progress_basebackup) THEN 'backup'
                     WHEN pid IN (SELECT pid FROM pg_stat_progress_analyze
                                  UNION ALL SELECT pid FROM pg_stat_progress_cluster
                                  UNION ALL SELECT pid FROM pg_stat_progress_create_index) THEN 'upkeep' END,
                backend_type = 'autovacuum worker' AND query LIKE '%(to prevent wraparound)',
                now(),
                CASE WHEN pid = pg_backend_pid() THEN
                     ARRAY(SELECT pg_stat_get_backend_pid(id) FROM pg_stat_get_backend_idset() id) END
           FROM pg_stat_activity
          WHERE state IS DISTINCT FROM 'idle' OR state_change > $1"
    )
}

/// Every process, and our own pid.
pub fn all_rows(client: &mut Client, major: u32) -> Result<(Vec<Row>, Option<Pid>)> {
    let rows = client.query_typed(&query(major), &[(&UNIX_EPOCH, Type::TIMESTAMPTZ)])?;
    let ours = own_row(&rows).map(|(row, _)| row.try_get(0).map(pid)).transpose()?;
    Ok((rows.iter().map(read).collect::<Result<_>>()?, ours))
}

pub struct View {
    endpoint: Endpoint,
    caller: Caller,
    major: u32,
    session: Option<Session>,
    /// By the server's clock.
    since: SystemTime,
    present: BTreeSet<Pid>,
}

struct Session {
    client: Client,
    activity: Statement,
    opened: Instant,
}

impl View {
    pub fn new(endpoint: Endpoint, caller: Caller, major: u32) -> Self {
        Self { endpoint, caller, major, session: None, since: UNIX_EPOCH, present: BTreeSet::new() }
    }

    pub fn scan(&mut self) -> Result<Scan> {
        let since = std::mem::replace(&mut self.since, UNIX_EPOCH);
        let is_young = |it: &Session| it.opened.elapsed() < SESSION_LASTS;
        let open = self.session.take().filter(|it| self.caller == Caller::Command || is_young(it));
        let mut session = open.map_or_else(|| self.connect(), Ok)?;
        let rows = session.client.query(&session.activity, &[&since])?;
        let mut scan =
            Scan { rows: rows.iter().map(read).collect::<Result<_>>()?, ..Scan::default() };
        scan.saw_untracked = scan.rows.iter().any(|row| row.reported == Reported::Untracked);
        if scan.rows.iter().filter_map(|row| row.wait.as_ref()).any(|it| it.kind == WaitKind::Lock)
        {
            scan.locks = lock_waits(&mut session.client)?;
        }
        if let Some((ours, present)) = own_row(&rows) {
            // After a step back of the clock, the next look is at all of them.
            let next = ours.try_get::<_, SystemTime>(16)?.checked_sub(OVERLAP);
            self.since = next.filter(|next| *next >= since).unwrap_or(UNIX_EPOCH);
            scan.ended = self.present.difference(&present).copied().collect();
            self.present = present;
        }
        self.session = Some(session);
        Ok(scan)
    }

    /// Ends the session where it might be in the way.
    pub fn rest(&mut self, connections: Connections, until_next: Duration) {
        let outlives = |it: &Session| it.opened.elapsed() + until_next >= SESSION_LASTS;
        self.session.take_if(|it| connections.free() < FREE_TO_KEEP || outlives(it));
    }

    fn connect(&self) -> Result<Session> {
        let mut client = match self.caller {
            Caller::Daemon => self.endpoint.ask_if_room(None, Urgency::Routine)?.client,
            Caller::Command => {
                let mut client = self.endpoint.connect_to_watch()?;
                sql::be_patient(&mut client, "1min")?;
                client
            }
        };
        let activity = client.prepare(&query(self.major))?;
        Ok(Session { client, activity, opened: Instant::now() })
    }
}

fn own_row(rows: &[postgres::Row]) -> Option<(&postgres::Row, BTreeSet<Pid>)> {
    rows.iter().find_map(|row| {
        let pids: Vec<Option<i32>> = row.try_get::<_, Option<_>>(17).ok()??;
        Some((row, pids.into_iter().flatten().map(pid).collect()))
    })
}

fn lock_waits(client: &mut Client) -> Result<Vec<LockWait>> {
    let mut waits = Vec::new();
    for row in client.query_typed(LOCKS, &[])? {
        let (pids, modes): (Vec<i32>, Vec<&str>) = (row.try_get(0)?, row.try_get(1)?);
        let mut queue = Queue::default();
        for ((number, mode), is_held) in
            pids.into_iter().zip(modes).zip(row.try_get::<_, Vec<bool>>(2)?)
        {
            let side = if is_held { &mut queue.holding } else { &mut queue.waiting };
            side.extend(locks::mode_named(mode).map(|mode| (pid(number), mode)));
        }
        waits.push(queue.into_wait());
    }
    Ok(waits)
}

fn pid(number: i32) -> Pid {
    Pid(number as u32)
}

fn read(row: &postgres::Row) -> Result<Row> {
    let text = |at| Verbatim::bytes(row, at).map(String::from_utf8_lossy);
    let oid = |at: usize| row.try_get::<_, Option<u32>>(at).map(|oid| oid.map(Oid));
    let (wait_kind, event) = (text(7)?, text(8)?);
    let kind = Kind::named(&text(2)?);
    let leader = row.try_get::<_, Option<i32>>(9)?.map(pid);
    Ok(Row {
        pid: pid(row.try_get(0)?),
        started: row.try_get(1)?,
        kind,
        database: oid(3)?,
        role: oid(4)?,
        application: text(5)?.into(),
        reported: match &*text(6)? {
            "" | "starting" => Reported::Nothing,
            "disabled" => Reported::Untracked,
            "idle" => Reported::State(State::Idle),
            state if state.starts_with("idle in") => Reported::State(State::IdleInTransaction),
            _ => Reported::State(State::Active),
        },
        wait: (!wait_kind.is_empty()).then(|| Wait::named(&wait_kind, event.into_owned())),
        leader: leader.filter(|_| kind == Kind::ParallelWorker),
        query_id: row.try_get(10)?,
        statement_start: row.try_get(11)?,
        transaction_start: row.try_get(12)?,
        has_written: row.try_get(13)?,
        command: match &*text(14)? {
            "vacuum" => Command::Vacuum,
            "upkeep" => Command::OtherMaintenance,
            "backup" => Command::BaseBackup,
            _ => Command::Other,
        },
        prevents_wraparound: row.try_get::<_, Option<bool>>(15)? == Some(true),
    })
}
