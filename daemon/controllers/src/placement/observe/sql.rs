//! What only SQL can tell: names, the segment's layout, and throughput.
//!
//! The questions go to a thread of their own, so a server that hangs delays nothing but answers.

mod names;

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant};

use numasteer_model::analysis::throughput::{Counted, Rate, Throughput};
use numasteer_model::ids::Oid;
use numasteer_model::placement::Relation;
use numasteer_postgres::buffers::SegmentLayout;
use numasteer_postgres::catalog::{self, Blocks, Databases};
use numasteer_postgres::sql::{Endpoint, Urgency};

use self::names::RelationNames;

/// Each session is a fork and perhaps a log line, so they are as few as the need allows.
const FOR_NAMES: Duration = Duration::from_millis(1900);
const FOR_TPS: Duration = Duration::from_millis(4900);
const FOR_READERS: Duration = Duration::from_millis(9900);
const AT_REST: Duration = Duration::from_secs(120);
/// After a few failures, and after many.
const AFTER_FAILURE: (Duration, Duration) = (Duration::from_secs(10), Duration::from_secs(30));
const OVERDUE: Duration = Duration::from_secs(10);
/// The share of blocks that miss the buffers from which files matter, and below which they cease to.
/// A miss copies 128 cache lines where a hit reads a few.
const MISSES: (f64, f64) = (0.01, 0.002);

pub struct Question {
    pub endpoint: Endpoint,
    pub wants_layout: bool,
    pub relations: Vec<Relation>,
}

/// Who needs the rate of transactions.
#[derive(Clone, Copy, PartialEq)]
pub enum RateFor {
    Decisions,
    /// Of the status or the metrics.
    Readers,
}

pub struct Answer {
    pub layout: Option<Result<SegmentLayout, String>>,
    huge_pages: Option<String>,
    databases: Databases,
    blocks: Blocks,
    /// `None` for one that has no name to be had, so that it is not asked about at once again.
    relations: Vec<(Relation, Option<String>)>,
    at: Instant,
}

pub struct Sql {
    questions: Sender<Question>,
    answers: Receiver<Result<Answer, String>>,
    asked_at: Option<Instant>,
    waiting: bool,
    failure: Option<String>,
    failures: u32,
    pub databases: BTreeMap<Oid, String>,
    /// The server's setting.
    pub huge_pages: Option<String>,
    relations: RelationNames,
    clock: Instant,
    throughput: Throughput,
    /// The newest rate, until it is taken for the history.
    unstored: Option<Rate>,
    blocks: Option<(Blocks, Instant)>,
    /// Between the last two answers.
    pub blocks_a_second: Option<f64>,
    pub changed_blocks_a_second: Option<f64>,
    reads_files: bool,
}

impl Sql {
    pub fn new() -> Self {
        let (questions, inbox) = mpsc::channel::<Question>();
        let (outbox, answers) = mpsc::channel();
        crate::threads::spawn("sql", move || {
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
            huge_pages: None,
            relations: RelationNames::new(Instant::now()),
            clock: Instant::now(),
            throughput: Throughput::default(),
            unstored: None,
            blocks: None,
            blocks_a_second: None,
            changed_blocks_a_second: None,
            reads_files: false,
        }
    }

    /// Returns true if the backends' `load` has changed much since the last question.
    pub fn note_load(&mut self, load: f64) -> bool {
        self.throughput.note_load(load)
    }

    /// Sends the question if one is due.
    pub fn offer(&mut self, mut question: Question, load: f64, rate_for: Option<RateFor>) {
        let now = Instant::now();
        question.relations = self.relations.worth_asking(&question.relations, now);
        let curious = question.wants_layout || !question.relations.is_empty();
        let has_rate = self.counted().and_then(Counted::as_present).is_some();
        let interval = match self.failures {
            0..=2 if curious => FOR_NAMES,
            0..=2 if rate_for == Some(RateFor::Readers) && has_rate => FOR_READERS,
            0..=2 if rate_for.is_some() => FOR_TPS,
            0 => AT_REST,
            1..=8 => AFTER_FAILURE.0,
            _ => AFTER_FAILURE.1,
        };
        let due = !self.waiting && self.asked_at.is_none_or(|at| at.elapsed() >= interval);
        if due {
            self.throughput.note_asked(load);
            self.relations.note_asked(&question.relations, now);
            (self.waiting, self.asked_at) = (self.questions.send(question).is_ok(), Some(now));
        }
    }

    pub fn collect(&mut self) -> Option<Answer> {
        let outcome = self.answers.try_recv().ok()?;
        (self.waiting, self.failure) = (false, outcome.as_ref().err().cloned());
        self.failures = if outcome.is_ok() { 0 } else { self.failures + 1 };
        let mut answer = outcome.ok()?;
        // A database that is dropped takes its transactions out of the count.
        if self.databases.keys().any(|oid| !answer.databases.names.contains_key(oid)) {
            self.throughput.restart();
        }
        self.unstored =
            self.throughput.count(answer.databases.transactions, answer.at - self.clock);
        let earlier = self.blocks.replace((answer.blocks, answer.at));
        let rates = earlier.and_then(|(it, at)| {
            let seconds = (answer.at - at).as_secs_f64().max(0.1);
            let (fetched, changed) = answer.blocks.used_since(it)?;
            Some((fetched as f64 / seconds, changed as f64 / seconds))
        });
        (self.blocks_a_second, self.changed_blocks_a_second) = rates.unzip();
        if let Some(share) = earlier.and_then(|(it, _)| answer.blocks.miss_share_since(it)) {
            self.reads_files = share > if self.reads_files { MISSES.1 } else { MISSES.0 };
        }
        self.huge_pages = answer.huge_pages.take().or(self.huge_pages.take());
        self.databases = std::mem::take(&mut answer.databases.names);
        self.relations.learn(std::mem::take(&mut answer.relations), answer.at);
        Some(answer)
    }

    /// Why there is no SQL access, if there is none.
    pub fn failure(&self) -> Option<&str> {
        let overdue = self.waiting && self.asked_at.is_some_and(|at| at.elapsed() > OVERDUE);
        self.failure.as_deref().or(overdue.then_some("the server does not answer"))
    }

    pub fn tps(&self) -> Option<f64> {
        self.throughput.current(self.clock.elapsed()).filter(|_| self.failure().is_none())
    }

    pub fn counted(&self) -> Option<Counted> {
        self.throughput.last(self.clock.elapsed())
    }

    /// Each rate once, with the time that it covers.
    pub fn take_rate(&mut self) -> Option<(f64, Range<Instant>)> {
        let Rate { tps, covers } = self.unstored.take()?;
        Some((tps, self.clock + covers.start..self.clock + covers.end))
    }

    pub fn is_waiting(&self) -> bool {
        self.waiting
    }

    pub fn reads_files(&self) -> bool {
        self.reads_files
    }

    /// A relation has no name to be seen until the transaction that made it commits.
    pub fn retry_nameless(&mut self) {
        self.relations.retry_nameless(Instant::now());
    }

    pub fn name_of(&self, relation: Relation) -> Option<&str> {
        self.relations.of(relation)
    }
}

fn ask(question: Question) -> numasteer_postgres::Result<Answer> {
    let urgency = if question.wants_layout { Urgency::Needed } else { Urgency::Routine };
    let mut client = question.endpoint.ask_if_room(None, urgency)?.client;
    let layout = question
        .wants_layout
        .then(|| catalog::segment_layout(&mut client).map_err(|why| why.to_string()));
    let huge_pages = question.wants_layout.then(|| catalog::huge_pages(&mut client)).transpose()?;
    let (databases, at) = (catalog::databases(&mut client)?, Instant::now());
    let blocks = catalog::blocks(&mut client)?;
    let relations = match question.relations.is_empty() {
        true => Vec::new(),
        false => catalog::name_relations(&question.endpoint, client, &question.relations)?,
    };
    Ok(Answer { layout, huge_pages, databases, blocks, relations, at })
}
