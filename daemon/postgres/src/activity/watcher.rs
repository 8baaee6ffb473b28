//! Follows one postmaster, across its restarts after a crash.

use std::sync::Arc;
use std::time::{Duration, Instant};

use numasteer_model::Pid;
use numasteer_model::activity::{Kind, Sample, Session, Source};
use numasteer_model::classes::{Catalog, Class};

use super::Caller;
use super::asker::Asker;
use super::facts::Facts;
use super::roster::{Reading, Roster, SENDER_SETTLES};
use super::segment::{self, Reader};
use super::view::View;
use crate::sql::{Endpoint, Urgency};
use crate::{Error, Result};

/// One role may have `track_activities` off for good, so it prompts a question only this often.
const UNTRACKED_EVERY: Duration = Duration::from_secs(60);
const WHILE_UNTRACKED: Duration = Duration::from_secs(30);
const UNTRACKED: &str = "track_activities is off, so the server does not say what its sessions do";

pub struct Watcher {
    endpoint: Endpoint,
    postmaster: Pid,
    origin: Origin,
    asker: Asker,
    facts: Facts,
    are_facts_new: bool,
    roster: Roster,
    untracked_at: Option<Instant>,
    has_classes: bool,
    /// Whether a class names a database or a role.
    classes_need_catalog: bool,
}

enum Origin {
    Segment(Box<Reader>),
    View { view: Box<View>, why: String },
}

impl Watcher {
    /// It takes one session, in which the segment's layout is proved.
    pub fn open(endpoint: Endpoint, postmaster: Pid, caller: Caller) -> Result<Self> {
        let mut client = match caller {
            Caller::Daemon => endpoint.ask_if_room(None, Urgency::Needed)?.client,
            Caller::Command => endpoint.connect_briefly()?,
        };
        let facts = Facts::read(&mut client)?;
        if caller == Caller::Command && !facts.tracks_activities {
            return Err(Error::Refused(UNTRACKED.into()));
        }
        let origin = match segment::prove(&mut client, postmaster, facts.major) {
            Ok(reader) => Origin::Segment(reader.into()),
            Err(why) => {
                let view = View::new(endpoint.clone(), caller, facts.major).into();
                Origin::View { view, why: why.to_string() }
            }
        };
        Ok(Self {
            asker: Asker::new(endpoint.clone()),
            endpoint,
            postmaster,
            origin,
            facts,
            are_facts_new: false,
            roster: Roster::new(postmaster),
            untracked_at: None,
            has_classes: false,
            classes_need_catalog: false,
        })
    }

    /// From the segment it never waits for the server. After an error it may be called again.
    pub fn read(&mut self) -> Result<Reading> {
        self.take_answer();
        let reading = self.scan();
        let may_be_proved = self.why_by_sql().is_some() && segment::is_known(self.facts.major);
        let sessions = reading.iter().flat_map(|it| &it.sample.sessions);
        let has_sender = || sessions.clone().any(|it| it.kind == Kind::Walsender);
        let for_classes = self.classes_need_catalog || self.has_classes && has_sender();
        self.asker.ask_if_due(&self.facts, for_classes, may_be_proved.then_some(self.postmaster));
        reading
    }

    /// For classes, roles and standbys are asked about more often.
    pub fn note_classes(&mut self, classes: &[Class]) {
        self.has_classes = !classes.is_empty();
        self.classes_need_catalog =
            classes.iter().any(|it| !it.databases.is_empty() || !it.roles.is_empty());
    }

    /// Call this if the next reading is `until_next` away.
    pub fn rest(&mut self, last: &Sample, until_next: Duration) {
        if let Origin::View { view, .. } = &mut self.origin {
            view.rest(last.connections, until_next);
        }
    }

    /// One process as it is now, and `None` if it has ended. It fails where that would take SQL.
    pub fn read_one(&self, pid: Pid) -> Result<Option<Session>> {
        let reader = match &self.origin {
            Origin::Segment(reader) => reader,
            Origin::View { why, .. } => return Err(Error::Refused(why.clone())),
        };
        let Some(own) = self.roster.own_pid(pid) else { return Ok(None) };
        Ok(reader.read_one(own)?.and_then(|row| self.roster.describe_anew(&row, &self.facts)))
    }

    /// Why the segment is not read.
    pub fn why_by_sql(&self) -> Option<&str> {
        if let Origin::View { why, .. } = &self.origin { Some(why) } else { None }
    }

    /// Why a reading is good only for the sessions' names.
    pub fn why_only_names(&self) -> Option<&'static str> {
        (!self.facts.tracks_activities).then_some(UNTRACKED)
    }

    pub fn catalog(&self) -> &Arc<Catalog> {
        &self.facts.catalog
    }

    pub fn renew_catalog(&mut self) {
        self.asker.renew_facts(Duration::ZERO, Urgency::Needed);
    }

    /// Whether names are on their way, which the next reading should not be late for.
    pub fn awaits_names(&self) -> bool {
        self.asker.is_urgent()
    }

    fn scan(&mut self) -> Result<Reading> {
        if !self.facts.tracks_activities {
            self.asker.renew_facts(WHILE_UNTRACKED, Urgency::Routine);
        }
        let (scan, source) = match &mut self.origin {
            Origin::Segment(reader) => (reader.scan()?, Source::Segment),
            Origin::View { view, .. } => (view.scan()?, Source::Sql),
        };
        if scan.saw_untracked && self.untracked_at.is_none_or(|at| at.elapsed() > UNTRACKED_EVERY) {
            self.untracked_at = Some(Instant::now());
            self.asker.renew_facts(Duration::ZERO, Urgency::Routine);
        }
        let are_new = std::mem::take(&mut self.are_facts_new);
        let reading = self.roster.update(scan, &self.facts, are_new, source);
        self.endpoint.note_connections(reading.sample.connections);
        let news = std::mem::take(&mut self.roster.news);
        if news.has_unknown_name {
            self.renew_catalog();
        }
        if news.has_new_sender && self.has_classes {
            self.asker.renew_facts(SENDER_SETTLES, Urgency::Routine);
        }
        Ok(reading)
    }

    fn take_answer(&mut self) {
        let Some(answer) = self.asker.collect() else { return };
        (self.facts, self.are_facts_new) = (answer.facts, true);
        if self.has_classes && self.roster.has_unsettled_sender(&self.facts) {
            self.asker.renew_facts(SENDER_SETTLES, Urgency::Routine);
        }
        match (answer.reader, &mut self.origin) {
            (Some(Ok(mut reader)), _) => {
                reader.follow(self.roster.own_pids());
                self.origin = Origin::Segment(reader.into());
            }
            (Some(Err(error)), Origin::View { why, .. }) => *why = error.to_string(),
            _ => {}
        }
    }
}
