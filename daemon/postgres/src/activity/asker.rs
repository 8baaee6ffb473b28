//! When SQL is asked. Each question has a thread, so a server that hangs delays no sample.

use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use numasteer_model::Pid;

use super::facts::Facts;
use super::segment::{self, Reader};
use crate::Result;
use crate::sql::{Endpoint, Urgency};

const SHORTEST_GAP: Duration = Duration::from_millis(500);
const AFTER_FAILURE: Duration = Duration::from_secs(10);
const FACTS_EVERY: Duration = Duration::from_secs(300);
/// While weights depend on names, on roles' memberships or on which standbys are synchronous.
const FACTS_FOR_CLASSES_EVERY: Duration = Duration::from_secs(30);

pub struct Answer {
    pub facts: Facts,
    pub reader: Option<Result<Reader>>,
}

pub struct Asker {
    endpoint: Endpoint,
    pending: Option<(JoinHandle<Result<Answer>>, Urgency)>,
    not_before: Instant,
    /// When the facts are to be renewed ahead of their turn.
    renewal: Option<(Instant, Urgency)>,
}

impl Asker {
    pub fn new(endpoint: Endpoint) -> Self {
        Self { endpoint, pending: None, not_before: Instant::now(), renewal: None }
    }

    pub fn renew_facts(&mut self, within: Duration, urgency: Urgency) {
        let at = Instant::now() + within;
        let merged = self.renewal.map(|(earlier, other)| (at.min(earlier), urgency.max(other)));
        self.renewal = merged.or(Some((at, urgency)));
    }

    /// Whether a session waits for its name.
    pub fn is_urgent(&self) -> bool {
        matches!(self.pending, Some((_, Urgency::Needed)))
    }

    /// `unproved` is the postmaster, while its segment may yet come to be understood.
    pub fn ask_if_due(&mut self, known: &Facts, for_classes: bool, unproved: Option<Pid>) {
        let now = Instant::now();
        if self.pending.is_some() || now < self.not_before {
            return;
        }
        let every = if for_classes { FACTS_FOR_CLASSES_EVERY } else { FACTS_EVERY };
        let early = self.renewal.take_if(|(at, _)| *at <= now).map(|(_, urgency)| urgency);
        let in_turn = (known.asked_at + every <= now).then_some(Urgency::Routine);
        let Some(urgency) = early.or(in_turn) else { return };
        let (endpoint, major) = (self.endpoint.clone(), known.major);
        let ask = move || {
            let client = &mut endpoint.ask_if_room(None, urgency)?.client;
            let facts = Facts::read(client)?;
            let reader = unproved.map(|postmaster| segment::prove(client, postmaster, major));
            Ok(Answer { facts, reader })
        };
        match std::thread::Builder::new().name("activity sql".into()).spawn(ask) {
            Ok(thread) => self.pending = Some((thread, urgency)),
            Err(_) => self.fail(urgency),
        }
    }

    pub fn collect(&mut self) -> Option<Answer> {
        let (thread, urgency) = self.pending.take_if(|(thread, _)| thread.is_finished())?;
        self.not_before = Instant::now() + SHORTEST_GAP;
        let answer = thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
        if let Err(why) = &answer {
            log::debug!("the server's names were not renewed: {why}");
            self.fail(urgency);
        }
        answer.ok()
    }

    fn fail(&mut self, urgency: Urgency) {
        self.not_before = Instant::now() + AFTER_FAILURE;
        self.renew_facts(Duration::ZERO, urgency);
    }
}
