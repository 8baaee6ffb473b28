//! Whose time it was, in lists that stay short however many are merged.

use std::collections::BTreeMap;
use std::ops::AddAssign;

use serde::{Deserialize, Serialize};

use super::time::Times;
use crate::incident::Culprit;

/// Merged lists are cut at this length, which leaves room for a newcomer to rise.
const MOST_MERGED: usize = 24;

/// One entry has no names, if there were more than fit: it is all the rest.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct SessionTime {
    pub who: Culprit,
    pub time: Times,
}

/// Seconds, over a stretch of time.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Totals {
    /// By database, role, application and query id.
    pub sessions: Vec<SessionTime>,
    /// The CPU time of other processes, by command.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub others: BTreeMap<String, f64>,
}

impl SessionTime {
    /// Such as `shop/app/psql`. The names are not escaped.
    pub fn name(&self) -> String {
        let Culprit { database, role, application, command, .. } = &self.who;
        let names = [database, role, application, command].into_iter().flatten();
        let name = Vec::from_iter(names.map(String::as_str)).join("/");
        if name.is_empty() { "(the rest)".into() } else { name }
    }
}

/// Leaves the `most` busiest in their order, and after them the rest as one.
pub fn cut(sessions: &mut Vec<SessionTime>, most: usize) {
    let nobody = Culprit::default();
    let rank = |it: &SessionTime| if it.who == nobody { -1.0 } else { it.time.total() };
    sessions.sort_by(|a, b| rank(b).total_cmp(&rank(a)));
    if sessions.len() > most + 1 {
        let mut rest = SessionTime::default();
        sessions.drain(most..).for_each(|it| rest.time += it.time);
        sessions.push(rest);
    }
}

impl Totals {
    pub fn is_empty(&self) -> bool {
        self.sessions.is_empty() && self.others.is_empty()
    }

    pub fn scaled(&self, by: f64) -> Self {
        let session =
            |it: &SessionTime| SessionTime { who: it.who.clone(), time: it.time.scaled(by) };
        Self {
            sessions: self.sessions.iter().map(session).collect(),
            others: self.others.iter().map(|(name, time)| (name.clone(), time * by)).collect(),
        }
    }

    /// The busiest first.
    pub fn ranked_others(&self) -> Vec<(&str, f64)> {
        let mut all: Vec<_> =
            self.others.iter().map(|(name, time)| (name.as_str(), *time)).collect();
        all.sort_by(|a, b| b.1.total_cmp(&a.1));
        all
    }

    /// The sessions' total stays exact.
    pub fn cut(&mut self, most: usize) {
        cut(&mut self.sessions, most);
        if let Some(&(_, left_out)) = self.ranked_others().get(most) {
            self.others.retain(|_, time| *time > left_out);
        }
    }
}

impl AddAssign<&Self> for Totals {
    fn add_assign(&mut self, other: &Self) {
        for theirs in &other.sessions {
            match self.sessions.iter_mut().find(|ours| ours.who == theirs.who) {
                Some(ours) => ours.time += theirs.time,
                None => self.sessions.push(theirs.clone()),
            }
        }
        for (name, time) in &other.others {
            *self.others.entry(name.clone()).or_default() += time;
        }
        if self.sessions.len().max(self.others.len()) > 2 * MOST_MERGED {
            self.cut(MOST_MERGED);
        }
    }
}
