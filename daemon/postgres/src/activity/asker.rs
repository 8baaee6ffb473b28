//! When SQL is asked. Each question has a thread, so a server that hangs delays no sample.

use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use numasteer_model::Pid;
use numasteer_model::activity::Counters;

use super::facts::{self, Facts};
use super::segment::{self, Reader};
use crate::Result;
use crate::sql::{Endpoint, Urgency};

const SHORTEST_GAP: Duration = Duration::from_millis(500);
const AFTER_FAILURE: Duration = Duration::from_secs(10);
const COUNTERS_EVERY: Duration = Duration::from_secs(10);
const FACTS_EVERY: Duration = Duration::from_secs(300);
const FACTS_FOR_CLASSES_EVERY: Duration = Duration::from_secs(30);

/// What the watcher's users need of SQL.
#[derive(Clone, Copy, Debug, Default)]
pub struct Wants {
    /// They go by roles' memberships, and by which standbys are synchronous.
    pub classes: bool,
    pub counters: bool,
}

#[derive(Default)]
pub struct Answer {
    pub facts: Option<Facts>,
    pub reader: Option<Result<Reader>>,
    pub counters: Option<Counters>,
}

pub struct Asker {
    endpoint: Endpoint,
    /// With the urgency of its question about the facts, if it has one.
    pending: Option<(JoinHandle<Result<Answer>>, Option<Urgency>)>,
    not_before: Instant,
    counted_at: Option<Instant>,
    has_worked_since_count: bool,
    /// When the facts are to be renewed ahead of their turn.
    renewal: Option<(Instant, Urgency)>,
}

impl Asker {
    pub fn new(endpoint: Endpoint) -> Self {
        Self {
            endpoint,
            pending: None,
            not_before: Instant::now(),
            counted_at: None,
            has_worked_since_count: true,
            renewal: None,
        }
    }

    pub fn renew_facts(&mut self, within: Duration, urgency: Urgency) {
        let at = Instant::now() + within;
        let merged = self.renewal.map(|(earlier, other)| (at.min(earlier), urgency.max(other)));
        self.renewal = merged.or(Some((at, urgency)));
    }

    pub fn note_work(&mut self) {
        self.has_worked_since_count = true;
    }

    /// Whether a session waits for its name.
    pub fn is_urgent(&self) -> bool {
        matches!(self.pending, Some((_, Some(Urgency::Needed))))
    }

    /// `unproved` is the postmaster, while its segment may yet come to be understood.
    pub fn ask_if_due(&mut self, known: &Facts, wants: Wants, unproved: Option<Pid>) {
        let now = Instant::now();
        if self.pending.is_some() || now < self.not_before {
            return;
        }
        let every = if wants.classes { FACTS_FOR_CLASSES_EVERY } else { FACTS_EVERY };
        let early = self.renewal.take_if(|(at, _)| *at <= now).map(|(_, urgency)| urgency);
        let for_facts = early.or((known.asked_at + every <= now).then_some(Urgency::Routine));
        let for_counters = wants.counters
            && self.has_worked_since_count
            && self.counted_at.is_none_or(|at| at + COUNTERS_EVERY <= now);
        if for_facts.is_none() && !for_counters {
            return;
        }
        if for_counters {
            (self.counted_at, self.has_worked_since_count) = (Some(now), false);
        }
        let (endpoint, major) = (self.endpoint.clone(), known.major);
        let ask = move || {
            let urgency = for_facts.unwrap_or(Urgency::Routine);
            let client = &mut endpoint.ask_if_room(None, urgency)?.client;
            let mut answer = Answer::default();
            if for_facts.is_some() {
                answer.facts = Some(Facts::read(client)?);
                answer.reader =
                    unproved.map(|postmaster| segment::prove(client, postmaster, major));
            }
            answer.counters = for_counters.then(|| facts::counters(client, major)).transpose()?;
            Ok(answer)
        };
        match std::thread::Builder::new().name("activity sql".into()).spawn(ask) {
            Ok(thread) => self.pending = Some((thread, for_facts)),
            Err(_) => self.fail(for_facts),
        }
    }

    pub fn collect(&mut self) -> Option<Answer> {
        let (thread, for_facts) = self.pending.take_if(|(thread, _)| thread.is_finished())?;
        self.not_before = Instant::now() + SHORTEST_GAP;
        let answer = thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
        if let Err(why) = &answer {
            log::debug!("the server's names and counters were not renewed: {why}");
            self.fail(for_facts);
        }
        answer.ok()
    }

    fn fail(&mut self, for_facts: Option<Urgency>) {
        self.not_before = Instant::now() + AFTER_FAILURE;
        if let Some(urgency) = for_facts {
            self.renew_facts(Duration::ZERO, urgency);
        }
    }
}
