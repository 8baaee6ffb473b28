//! Who is at the head of a queue for locks.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::time::Spent;
use crate::Pid;
use crate::activity::{Sample, Session, State};
use crate::incident::Culprit;

/// Each costs a walk over the waiters, and a shared lock can have thousands of holders.
const MOST_CANDIDATES: usize = 16;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Holder {
    #[serde(flatten)]
    pub who: Culprit,
    /// The sessions that wait for it, directly or behind others.
    pub blocked: usize,
    /// Seconds since its transaction began, or its last statement if it is in none.
    pub age: f64,
    /// Such as `idle in a transaction`.
    pub state: String,
    /// Whether it waits for a disk or for something unknown, and so is only passing that on.
    pub waits_for_disk: bool,
    pub waits_for_other: bool,
}

/// The holder that keeps most others waiting and waits for no lock itself, with their number.
/// `find` gives a session that is idle, and so not in the sample.
pub fn head(sample: &Sample, find: &dyn Fn(Pid) -> Option<Session>) -> Option<(Session, usize)> {
    let mut held: BTreeMap<Pid, Vec<usize>> = BTreeMap::new();
    for (at, lock) in sample.locks.iter().enumerate() {
        lock.holders.iter().for_each(|holder| held.entry(*holder).or_default().push(at));
    }
    let waiting: BTreeSet<&Pid> = sample.locks.iter().flat_map(|lock| &lock.waiters).collect();
    let blocked_by = |head: Pid| {
        let (mut blocked, mut seen, mut next) = (BTreeSet::new(), BTreeSet::new(), vec![head]);
        while let Some(holder) = next.pop() {
            for at in held.get(&holder).into_iter().flatten().filter(|at| seen.insert(**at)) {
                next.extend(sample.locks[*at].waiters.iter().filter(|it| blocked.insert(**it)));
            }
        }
        blocked.len()
    };
    let heads = held.keys().filter(|pid| !waiting.contains(pid));
    let mut heads: Vec<Session> =
        heads.filter_map(|pid| sample.session(*pid).cloned().or_else(|| find(*pid))).collect();
    heads.sort_by_key(|it| it.transaction_start.or(it.statement_start));
    heads.truncate(MOST_CANDIDATES);
    // Of equals `max_by_key` takes the last, which is to be the oldest.
    let counted = heads.into_iter().rev().map(|head| (blocked_by(head.pid), head));
    counted.max_by_key(|(blocked, _)| *blocked).map(|(blocked, head)| (head, blocked))
}

impl Holder {
    pub fn new(who: Culprit, session: &Session, blocked: usize, sample: &Sample) -> Self {
        let since = session.transaction_start.or(session.statement_start);
        let age = since.and_then(|since| sample.at.duration_since(since).ok());
        let spent = session.wait.as_ref().map(Spent::in_wait);
        Self {
            who,
            blocked,
            age: age.unwrap_or_default().as_secs_f64(),
            state: match (session.state, &session.wait) {
                (State::Idle, _) => "idle".into(),
                (State::IdleInTransaction, _) => "idle in a transaction".into(),
                (State::Active, None) => "running a statement".into(),
                (State::Active, Some(wait)) => format!("waiting for {wait}"),
            },
            waits_for_disk: spent == Some(Spent::Disk),
            waits_for_other: spent == Some(Spent::Other),
        }
    }
}
