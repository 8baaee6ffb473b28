//! A server's sessions: each source's rows, with their names and the host's pids.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use numasteer_model::Pid;
use numasteer_model::activity::{
    Connections, Kind, LockWait, Sample, Session, Source, State, WaitKind,
};
use numasteer_model::ids::Oid;
use numasteer_model::placement::Identity;

use super::facts::Facts;
use super::pids::HostPids;
use super::row::{Command, Row, Scan};
use crate::sql::APPLICATION;

/// A sender learns only after its start whether its standby is synchronous.
pub const SENDER_SETTLES: Duration = Duration::from_secs(1);
/// The kernel's list of children can skip one while another exits.
const SEARCHES_FOR_A_PID: u8 = 3;
const LONGEST_QUESTION: Duration = Duration::from_secs(4);

/// A sample, whose `covers` is left to the caller.
pub struct Reading {
    pub sample: Sample,
    /// Those of its `stirred`, idle ones too.
    pub changed: Vec<Session>,
}

/// What SQL should be asked about.
#[derive(Default)]
pub struct News {
    pub has_unknown_name: bool,
    pub has_new_sender: bool,
}

pub struct Roster {
    host_pids: HostPids,
    /// By the server's own pid.
    known: BTreeMap<Pid, Known>,
    /// Of those, the ones that are not idle, so that a sample need not go over the rest.
    working: BTreeSet<Pid>,
    /// Of those, how many take a connection slot.
    clients: u32,
    /// Those that the host's pid is still sought for, and how often it has been.
    unplaced: BTreeMap<Pid, u8>,
    /// A role may be dropped while it is connected, so each oid is asked about once.
    nameless: BTreeSet<Oid>,
    checkpointer: Option<Pid>,
    pub news: News,
}

struct Known {
    row: Row,
    first_seen: Instant,
    host_pid: Option<Pid>,
    is_ours: bool,
    /// `None` for one of ours, and without the host's pid.
    session: Option<Session>,
}

impl Reading {
    /// Keeps a table of all sessions up to date.
    pub fn apply_to(&self, sessions: &mut BTreeMap<Pid, Session>) {
        for pid in &self.sample.ended {
            sessions.remove(pid);
        }
        sessions.extend(self.changed.iter().map(|session| (session.pid, session.clone())));
    }
}

impl Known {
    fn takes_slot(&self) -> bool {
        self.row.kind == Kind::Client && !self.is_ours
    }

    fn is_settled(&self, facts: &Facts) -> bool {
        facts.asked_at >= self.first_seen + SENDER_SETTLES
    }
}

impl Roster {
    pub fn new(postmaster: Pid) -> Self {
        Self {
            host_pids: HostPids::new(postmaster),
            known: BTreeMap::new(),
            working: BTreeSet::new(),
            clients: 0,
            unplaced: BTreeMap::new(),
            nameless: BTreeSet::new(),
            checkpointer: None,
            news: News::default(),
        }
    }

    pub fn own_pid(&self, host: Pid) -> Option<Pid> {
        let is_it = |known: &&Known| known.host_pid == Some(host);
        let known = self.known.get(&host).filter(is_it).or_else(|| self.known.values().find(is_it));
        known.map(|known| known.row.pid)
    }

    pub fn own_pids(&self) -> Vec<Pid> {
        self.known.keys().copied().collect()
    }

    pub fn has_unsettled_sender(&self, facts: &Facts) -> bool {
        self.known
            .values()
            .any(|known| known.row.kind == Kind::Walsender && !known.is_settled(facts))
    }

    /// A row that was read out of turn. `None` if its pid has passed to another process.
    pub fn describe_anew(&self, row: &Row, facts: &Facts) -> Option<Session> {
        let known = self.known.get(&row.pid).filter(|known| known.row.started == row.started)?;
        self.describe(row, known, facts)
    }

    pub fn update(&mut self, scan: Scan, facts: &Facts, are_new: bool, source: Source) -> Reading {
        let mut ended = Vec::new();
        for pid in scan.ended {
            ended.extend(self.remove(pid));
        }
        let mut touched = BTreeSet::new();
        let mut follows_crash = false;
        for row in scan.rows {
            if self.known.get(&row.pid).is_some_and(|known| known.row.started != row.started) {
                ended.extend(self.remove(row.pid));
            }
            if row.kind == Kind::Checkpointer {
                follows_crash |= self.checkpointer.replace(row.pid).is_some_and(|it| it != row.pid);
            }
            touched.extend(self.take_in(row, facts));
        }
        touched.extend(self.find_host_pids());
        let (mut changed, mut altered) = (Vec::new(), Vec::new());
        let all: Vec<Pid> = if are_new { self.known.keys().copied().collect() } else { Vec::new() };
        for pid in touched.iter().chain(all.iter().filter(|pid| !touched.contains(*pid))) {
            let session = self.known.get(pid).and_then(|it| self.describe(&it.row, it, facts));
            let Some(known) = self.known.get_mut(pid) else { continue };
            match (&session, &known.session) {
                (Some(now), before) if before.as_ref() != Some(now) => {
                    changed.push(now.clone());
                    let is_as_before = before.as_ref().is_some_and(|it| is_idle_again(it, now));
                    altered.extend((!is_as_before).then_some(now.pid));
                }
                (None, Some(before)) => ended.push(before.pid),
                _ => {}
            }
            match session.as_ref().is_some_and(|it| it.state != State::Idle) {
                true => self.working.insert(*pid),
                false => self.working.remove(pid),
            };
            known.session = session;
        }
        let mut sample = Sample {
            at: SystemTime::now(),
            covers: Duration::ZERO,
            source,
            sessions: self
                .working
                .iter()
                .filter_map(|it| self.known.get(it)?.session.clone())
                .collect(),
            stirred: changed.iter().map(|session| session.pid).collect(),
            altered,
            ended,
            connections: Connections { clients: self.clients, ..facts.slots },
            locks: scan.locks.iter().map(|lock| self.with_host_pids(lock)).collect(),
            follows_crash,
        };
        sample.sessions.sort_unstable_by_key(|session| session.pid);
        sample.locks.retain(|lock| !lock.waiters.is_empty());
        Reading { sample, changed }
    }

    /// Returns its pid if it is new or has changed.
    fn take_in(&mut self, row: Row, facts: &Facts) -> Option<Pid> {
        let pid = row.pid;
        let is_ours = is_our_question(&row, facts);
        if self.known.get(&pid).is_some_and(|known| known.row == row && known.is_ours == is_ours) {
            return None;
        }
        let database = row.database.filter(|oid| !facts.databases.contains_key(oid));
        let role = row.role.filter(|oid| !facts.roles.contains_key(oid));
        for oid in database.into_iter().chain(role) {
            self.news.has_unknown_name |= self.nameless.insert(oid);
        }
        if let Some(known) = self.known.get_mut(&pid) {
            self.clients -= u32::from(known.takes_slot());
            (known.row, known.is_ours) = (row, is_ours);
            self.clients += u32::from(known.takes_slot());
        } else {
            self.news.has_new_sender |= row.kind == Kind::Walsender;
            self.unplaced.insert(pid, 0);
            let first_seen = Instant::now();
            let known = Known { row, first_seen, host_pid: None, is_ours, session: None };
            self.clients += u32::from(known.takes_slot());
            self.known.insert(pid, known);
        }
        Some(pid)
    }

    /// Returns the host's pid, if a sample has had it.
    fn remove(&mut self, pid: Pid) -> Option<Pid> {
        self.host_pids.forget(pid);
        self.unplaced.remove(&pid);
        self.working.remove(&pid);
        let known = self.known.remove(&pid)?;
        self.clients -= u32::from(known.takes_slot());
        Some(known.session?.pid)
    }

    /// Returns the own pids of those that it found.
    fn find_host_pids(&mut self) -> Vec<Pid> {
        if !self.unplaced.is_empty() {
            self.host_pids.refresh();
        }
        let mut found = Vec::new();
        self.unplaced.retain(|&pid, searches| {
            let Some(known) = self.known.get_mut(&pid) else { return false };
            known.host_pid = self.host_pids.of(pid);
            found.extend(known.host_pid.map(|_| pid));
            *searches += 1;
            known.host_pid.is_none() && *searches < SEARCHES_FOR_A_PID
        });
        found
    }

    fn host_pid(&self, own: Pid) -> Option<Pid> {
        self.known.get(&own).filter(|known| !known.is_ours)?.host_pid
    }

    fn with_host_pids(&self, lock: &LockWait) -> LockWait {
        let translate = |pids: &[Pid]| pids.iter().filter_map(|&pid| self.host_pid(pid)).collect();
        LockWait { waiters: translate(&lock.waiters), holders: translate(&lock.holders) }
    }

    fn describe(&self, row: &Row, known: &Known, facts: &Facts) -> Option<Session> {
        let name = |names: &BTreeMap<Oid, Arc<str>>, oid: Option<Oid>| {
            oid.map(|oid| names.get(&oid).cloned().unwrap_or_else(|| oid.to_string().into()))
        };
        let has_application = row.role.is_some() || !row.application.is_empty();
        let state = row.state();
        let is_aged = row.database.is_some_and(|oid| facts.aged_databases.contains(&oid));
        let may_be_synchronous =
            facts.synchronous_senders.contains(&row.pid) || !known.is_settled(facts);
        // Progress is reported for each table, and not between two.
        let was_maintenance = (known.session.as_ref())
            .is_some_and(|it| it.is_maintenance && it.statement_start == row.statement_start);
        let is_maintenance = matches!(row.command, Command::Vacuum | Command::OtherMaintenance);
        Some(Session {
            pid: self.host_pid(row.pid)?,
            kind: row.kind,
            identity: Identity {
                database: name(&facts.databases, row.database),
                role: name(&facts.roles, row.role),
                application: has_application.then(|| row.application.clone()),
            },
            query_id: row.query_id,
            state,
            wait: row.wait.clone(),
            leader: row.leader.and_then(|leader| self.host_pid(leader)),
            statement_start: row.statement_start,
            transaction_start: row.transaction_start,
            has_written: row.has_written,
            is_vital: match row.kind {
                Kind::Walsender => may_be_synchronous && row.command != Command::BaseBackup,
                kind if kind.is_helper() => true,
                _ => row.prevents_wraparound || row.command == Command::Vacuum && is_aged,
            },
            is_maintenance: row.kind == Kind::Client
                && state == State::Active
                && (is_maintenance || was_maintenance),
        })
    }
}

fn is_idle_again(before: &Session, now: &Session) -> bool {
    let is_idle_client = |it: &Session| it.kind == Kind::Client && it.state == State::Idle;
    is_idle_client(before) && is_idle_client(now) && before.identity == now.identity
}

/// Anybody can take the application name, so the role must be ours too. Work of ours that takes
/// long, such as prewarming, is shown like anybody's.
fn is_our_question(row: &Row, facts: &Facts) -> bool {
    let is_held_up = || {
        let has_lasted = |start: SystemTime| start.elapsed().is_ok_and(|it| it > LONGEST_QUESTION);
        row.wait.as_ref().is_some_and(|wait| wait.kind == WaitKind::Lock)
            || row.state() == State::Active && row.statement_start.is_some_and(has_lasted)
    };
    row.kind == Kind::Client
        && row.role == Some(facts.our_role)
        && &*row.application == APPLICATION
        && !is_held_up()
}
