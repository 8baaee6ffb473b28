//! What only SQL can tell: names, the segment's layout, and throughput.
//!
//! The questions go to a thread of their own, so a server that hangs delays nothing but answers.

use std::collections::BTreeMap;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant};

use numasteer_model::Pid;
use numasteer_model::ids::Oid;
use numasteer_model::placement::Relation;
use numasteer_postgres::buffers::SegmentLayout;
use numasteer_postgres::catalog::{self, Databases, Session};
use numasteer_postgres::sql::Endpoint;

/// Each session is a fork and perhaps a log line, so they are as few as the need allows.
const FOR_NAMES: Duration = Duration::from_millis(1900);
const FOR_THE_GUARD: Duration = Duration::from_millis(4900);
const AT_REST: Duration = Duration::from_secs(30);
const AFTER_FAILURE: Duration = Duration::from_secs(10);
const OVERDUE: Duration = Duration::from_secs(10);
const DATABASES_A_TIME: usize = 4;
const MOST_NAMES: usize = 2048;

pub struct Question {
    pub endpoint: Endpoint,
    pub wants_layout: bool,
    pub pids: Vec<Pid>,
    pub relations: Vec<Relation>,
}

pub struct Answer {
    pub layout: Option<Result<SegmentLayout, String>>,
    pub asked: Vec<Pid>,
    pub sessions: BTreeMap<Pid, Session>,
    databases: Databases,
    /// `None` for one that has no name to be had, so that it is not asked about at once again.
    relations: Vec<(Relation, Option<String>)>,
    at: Instant,
}

pub struct Inquiry {
    questions: Sender<Question>,
    answers: Receiver<Result<Answer, String>>,
    asked_at: Option<Instant>,
    waiting: bool,
    failure: Option<String>,
    failures: u32,
    pub databases: BTreeMap<Oid, String>,
    relations: BTreeMap<Relation, Option<String>>,
    transactions: Option<(u64, Instant)>,
    tps: Option<f64>,
}

impl Inquiry {
    pub fn new() -> Self {
        let (questions, inbox) = mpsc::channel::<Question>();
        let (outbox, answers) = mpsc::channel();
        crate::steward::spawn_named("sql", move || {
            for question in inbox {
                let _ = outbox.send(ask(question).map_err(|why| why.to_string()));
            }
        });
        Self {
            questions,
            answers,
            asked_at: None,
            waiting: false,
            failure: None,
            failures: 0,
            databases: BTreeMap::new(),
            relations: BTreeMap::new(),
            transactions: None,
            tps: None,
        }
    }

    /// Sends the question if one is due, and returns whether it did. `guarding` says that throughput matters now.
    pub fn offer(&mut self, mut question: Question, guarding: bool) -> bool {
        question.relations.retain(|relation| !self.relations.contains_key(relation));
        let curious =
            question.wants_layout || !question.pids.is_empty() || !question.relations.is_empty();
        let interval = match self.failures {
            0..=2 if curious => FOR_NAMES,
            0..=2 if guarding => FOR_THE_GUARD,
            3..=8 => AFTER_FAILURE,
            _ => AT_REST,
        };
        let due = !self.waiting && self.asked_at.is_none_or(|at| at.elapsed() >= interval);
        if due {
            (self.waiting, self.asked_at) =
                (self.questions.send(question).is_ok(), Some(Instant::now()));
        }
        due
    }

    pub fn collect(&mut self) -> Option<Answer> {
        let outcome = self.answers.try_recv().ok()?;
        (self.waiting, self.failure) = (false, outcome.as_ref().err().cloned());
        self.failures = if outcome.is_ok() { 0 } else { self.failures + 1 };
        let mut answer = outcome.ok()?;
        let count = answer.databases.transactions;
        // The count falls when a database is dropped or the statistics are reset.
        self.tps = (self.transactions.replace((count, answer.at))).and_then(|(before, then)| {
            Some(count.checked_sub(before)? as f64 / (answer.at - then).as_secs_f64())
        });
        self.databases = std::mem::take(&mut answer.databases.names);
        if self.relations.len() > MOST_NAMES {
            self.relations.clear();
        }
        self.relations.extend(answer.relations.drain(..));
        Some(answer)
    }

    /// Why there is no SQL access, if there is none.
    pub fn failure(&self) -> Option<&str> {
        let overdue = self.waiting && self.asked_at.is_some_and(|at| at.elapsed() > OVERDUE);
        self.failure.as_deref().or(overdue.then_some("the server does not answer"))
    }

    pub fn tps(&self) -> Option<f64> {
        self.tps.filter(|_| self.failure().is_none())
    }

    /// A relation has no name to be seen until the transaction that made it commits.
    pub fn retry_nameless(&mut self) {
        self.relations.retain(|_, name| name.is_some());
    }

    pub fn name_of(&self, relation: Relation) -> Option<&str> {
        self.relations.get(&relation)?.as_deref()
    }
}

fn ask(question: Question) -> numasteer_postgres::Result<Answer> {
    let mut client = question.endpoint.connect_anywhere()?;
    let layout = question
        .wants_layout
        .then(|| catalog::segment_layout(&mut client).map_err(|why| why.to_string()));
    let sessions = match question.pids.is_empty() {
        true => BTreeMap::new(),
        false => catalog::sessions(&mut client, &question.pids)?,
    };
    let (databases, at) = (catalog::databases(&mut client)?, Instant::now());
    drop(client);
    let relations = name_relations(&question, &databases);
    Ok(Answer { layout, asked: question.pids, sessions, databases, relations, at })
}

fn name_relations(question: &Question, databases: &Databases) -> Vec<(Relation, Option<String>)> {
    let mut by_database: BTreeMap<Oid, Vec<Oid>> = BTreeMap::new();
    for relation in &question.relations {
        by_database.entry(relation.database).or_default().push(relation.file);
    }
    let mut named = Vec::new();
    for (database, files) in by_database.into_iter().take(DATABASES_A_TIME) {
        let client = match databases.names.get(&database) {
            // A session in a template would hold up every CREATE DATABASE.
            Some(name) if name.starts_with("template") => None,
            Some(name) => question.endpoint.connect(name).ok(),
            None => question.endpoint.connect_anywhere().ok(),
        };
        let names = client.and_then(|mut client| catalog::relation_names(&mut client, &files).ok());
        let mut names = names.unwrap_or_default();
        named.extend(
            files.into_iter().map(|file| (Relation { database, file }, names.remove(&file))),
        );
    }
    named
}
