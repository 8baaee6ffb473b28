//! What the guard publishes of a cluster.

use std::time::{Duration, UNIX_EPOCH};

use serde::{Deserialize, Serialize};

use super::{GuardMode, Step};
use crate::Bytes;
use crate::incident::Culprit;

/// The history reads the status once a second, so every action stays for some seconds.
const KEPT_SECONDS: u64 = 10;
const KEPT_ACTIONS: (usize, usize) = (10, 1000);

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct GuardStatus {
    pub mode: GuardMode,
    /// Why it ends nothing; `None` if it does.
    pub reason: Option<String>,
    /// Where the least is left.
    pub room: Option<RoomLeft>,
    /// Why `room` is missing.
    pub unavailable_reason: Option<String>,
    /// `None` if no backend has more than a few megabytes.
    pub largest: Option<Holder>,
    /// The last one that ending a query would not have helped.
    pub shortage: Option<Shortage>,
    /// The last ones, the oldest first.
    pub actions: Vec<Action>,
    /// Of all actions since the daemon started.
    pub counts: Vec<Count>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct RoomLeft {
    /// Completes "80 MB are left ...".
    pub scope: String,
    pub left_bytes: Bytes,
    pub reserve_bytes: Bytes,
}

/// A process that holds much memory.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Holder {
    #[serde(flatten)]
    pub culprit: Culprit,
    pub class: Option<String>,
    pub size_bytes: Bytes,
    pub workers: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reason {
    NoRoom,
    ClassLimit,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Action {
    /// It counts from 1.
    pub number: u64,
    pub unix_time: u64,
    pub step: Step,
    pub reason: Reason,
    pub backend: Holder,
    pub limit_bytes: Option<Bytes>,
    pub room: Option<RoomLeft>,
    /// Why no signal was sent; `None` if one was.
    pub not_sent: Option<String>,
    /// Whether the backend has been seen to give memory back since.
    pub is_freed: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Count {
    pub step: Step,
    pub reason: Reason,
    pub is_sent: bool,
    pub count: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Shortage {
    pub unix_time: u64,
    /// `None` while it lasts.
    pub ended: Option<u64>,
    pub room: RoomLeft,
    /// The process that grew most, or else the largest. `None` if no process holds much.
    pub process: Option<Holder>,
}

impl GuardStatus {
    /// Gives it its number, and returns that.
    pub fn add(&mut self, action: Action) -> u64 {
        let (step, reason, is_sent) = (action.step, action.reason, action.not_sent.is_none());
        let is_its = |it: &&mut Count| (it.step, it.reason, it.is_sent) == (step, reason, is_sent);
        match self.counts.iter_mut().find(is_its) {
            Some(known) => known.count += 1,
            None => self.counts.push(Count { step, reason, is_sent, count: 1 }),
        }
        let (number, now) = (self.counts.iter().map(|it| it.count).sum(), action.unix_time);
        self.actions.push(Action { number, ..action });
        self.drop_old_actions(now);
        number
    }

    pub fn count(&self, step: Step, reason: Reason, is_sent: bool) -> u64 {
        let is_its = |it: &&Count| (it.step, it.reason, it.is_sent) == (step, reason, is_sent);
        self.counts.iter().find(is_its).map_or(0, |it| it.count)
    }

    pub fn end_shortage(&mut self, now: u64) {
        self.shortage.iter_mut().for_each(|it| it.ended = it.ended.or(Some(now)));
    }

    pub fn stop_watching(&mut self, now: u64, why: &str) {
        (self.room, self.largest, self.unavailable_reason) = (None, None, Some(why.into()));
        self.end_shortage(now);
    }

    pub fn drop_old_actions(&mut self, now: u64) {
        let recent = self.actions.iter().filter(|it| now < it.unix_time + KEPT_SECONDS).count();
        let kept = recent.clamp(KEPT_ACTIONS.0, KEPT_ACTIONS.1);
        self.actions.drain(..self.actions.len().saturating_sub(kept));
    }
}

impl RoomLeft {
    pub fn text(&self) -> String {
        format!("{} left {}", self.left_bytes.human(), self.scope)
    }
}

impl Holder {
    /// Its names are not escaped.
    pub fn text(&self) -> String {
        let class = self.class.as_ref().map(|name| format!(", class {name}")).unwrap_or_default();
        let workers = match self.workers {
            0 => String::new(),
            1 => " with its worker".into(),
            count => format!(" with its {count} workers"),
        };
        format!("{}{workers} ({}{class})", self.size_bytes.human(), self.culprit)
    }
}

impl Action {
    pub fn time(&self) -> String {
        humantime::format_rfc3339_seconds(UNIX_EPOCH + Duration::from_secs(self.unix_time))
            .to_string()
    }

    pub fn what(&self) -> &'static str {
        match (self.step, self.not_sent.is_none()) {
            (Step::Cancel, true) => "cancelled a query",
            (Step::Cancel, false) => "would have cancelled a query",
            (Step::Terminate, true) => "ended a session",
            (Step::Terminate, false) => "would have ended a session",
        }
    }

    pub fn why(&self) -> String {
        let limit = self.limit_bytes.map(|it| format!("past its class's limit of {}", it.human()));
        let room = self.room.as_ref().map(|room| format!("with {}", room.text()));
        Vec::from_iter(limit.into_iter().chain(room)).join(", ")
    }

    pub fn text(&self) -> String {
        format!("the memory guard {} of {}, {}", self.what(), self.backend.text(), self.why())
    }
}

impl Shortage {
    pub fn cause(&self) -> String {
        match &self.process {
            Some(process) => format!("the likely cause holds {}", process.text()),
            None => "no process holds much, so look at shared memory, tmpfs and the kernel".into(),
        }
    }

    pub fn text(&self) -> String {
        let room = self.room.text();
        format!(
            "memory ran short, with {room}, and ending a query would not help: {}",
            self.cause()
        )
    }
}
