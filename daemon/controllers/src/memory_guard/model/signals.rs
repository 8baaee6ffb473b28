//! From a cancel to the end of a session, which comes only if the memory stays.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::Backend;
use crate::{Bytes, Pid};

/// How long a backend has to start giving memory back.
const GRACE: Duration = Duration::from_secs(1);
const GRACE_WHEN_URGENT: Duration = Duration::from_millis(250);
const GRACE_FOR_EXIT: Duration = Duration::from_secs(5);
/// One that looks idle may only just have finished the query that took the memory.
const GRACE_WHEN_IDLE: Duration = Duration::from_millis(50);
/// With no further fall for so long, it has given back all that it will.
const SETTLED: Duration = Duration::from_millis(100);
/// A later shortage starts with a cancel again.
const REMEMBERED: Duration = Duration::from_secs(5);
const NOISE: Bytes = Bytes::mib(2);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Step {
    /// SIGINT, as from `pg_cancel_backend`.
    Cancel,
    /// SIGTERM, as from `pg_terminate_backend`.
    Terminate,
}

/// The backends that have been chosen, and have not yet given their memory back.
pub struct Signals {
    /// Otherwise steps are only reported, and all goes on as if they had worked.
    are_sent: bool,
    cases: BTreeMap<Pid, Case>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Standing {
    /// It can be chosen, or is due for the next step.
    InReach,
    /// Its memory is counted on to come back.
    GivingBack,
    /// It is protected, or nothing is left to try.
    BeyondReach,
}

struct Case {
    /// `None` for an idle backend, before its grace is over.
    step: Option<Step>,
    /// When the step was taken, or its size last fell.
    since: Duration,
    peak: Bytes,
    /// Since the peak.
    lowest: Bytes,
}

impl Case {
    fn has_worked(&self) -> bool {
        self.peak.saturating_sub(self.lowest) >= NOISE.max(Bytes(self.peak.0 / 16))
    }
}

impl Signals {
    pub fn new(are_sent: bool) -> Self {
        Self { are_sent, cases: BTreeMap::new() }
    }

    pub fn are_sent(&self) -> bool {
        self.are_sent
    }

    pub fn has(&self, pid: Pid) -> bool {
        self.cases.contains_key(&pid)
    }

    pub fn forget(&mut self, pid: Pid) {
        self.cases.remove(&pid);
    }

    /// Whether some backend is expected to shrink soon, or to need the next step.
    pub fn are_pending(&self, now: Duration) -> bool {
        let is_pending = |case: &Case| self.are_sent || case.step.is_none();
        self.cases.values().any(|case| is_pending(case) && now <= case.since + GRACE + SETTLED)
    }

    /// `backends` has every chosen one that is still there. Returns those that have given memory back.
    pub fn follow(&mut self, now: Duration, backends: &[Backend]) -> Vec<Pid> {
        let mut freed = Vec::new();
        self.cases.retain(|pid, case| {
            let Some(size) = backends.iter().find(|it| it.pid == *pid).map(|it| it.size) else {
                freed.push(*pid);
                return false;
            };
            if size + Bytes::mib(1) <= case.lowest {
                (case.lowest, case.since) = (size, now);
            } else if case.has_worked() {
                if size > case.lowest + NOISE || now >= case.since + SETTLED {
                    freed.push(*pid);
                    return false;
                }
            } else if size > case.peak {
                (case.peak, case.lowest) = (size, size);
            }
            let is_final = case.step.is_some_and(|step| step == Step::Terminate || !self.are_sent);
            is_final || now < case.since + REMEMBERED
        });
        freed
    }

    fn is_in_grace(&self, now: Duration, backend: &Backend, is_urgent: bool) -> bool {
        self.cases.get(&backend.pid).is_some_and(|case| {
            let grace = match case.step {
                Some(_) if !self.are_sent => return true,
                Some(Step::Terminate) if is_urgent => GRACE,
                // An exit shows no progress, and giving up on it costs somebody else a query.
                Some(Step::Terminate) => GRACE_FOR_EXIT,
                _ if case.has_worked() => GRACE,
                None => GRACE_WHEN_IDLE,
                // Its memory may go a moment after it has turned idle.
                Some(Step::Cancel) if is_urgent || backend.is_idle => GRACE_WHEN_URGENT,
                Some(Step::Cancel) => GRACE,
            };
            now < case.since + grace
        })
    }

    pub fn standing(&self, now: Duration, backend: &Backend, is_urgent: bool) -> Standing {
        let step = self.cases.get(&backend.pid).and_then(|case| case.step);
        if self.is_in_grace(now, backend, is_urgent) {
            Standing::GivingBack
        } else if backend.is_protected || step == Some(Step::Terminate) {
            Standing::BeyondReach
        } else {
            Standing::InReach
        }
    }

    /// For a backend that has to give memory back: the step to take now, if any.
    pub fn press(&mut self, now: Duration, backend: &Backend, is_urgent: bool) -> Option<Step> {
        if self.standing(now, backend, is_urgent) != Standing::InReach {
            return None;
        }
        let step = match (self.cases.get(&backend.pid).map(|case| case.step), backend.is_idle) {
            (None, true) => None,
            (None | Some(None), false) => Some(Step::Cancel),
            (Some(None), true) | (Some(Some(_)), _) => Some(Step::Terminate),
        };
        let case = Case { step, since: now, peak: backend.size, lowest: backend.size };
        self.cases.insert(backend.pid, case);
        step
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The steps, each with its time, for a backend that is pressed while it has over 100 MB.
    fn steps(are_sent: bool, at: impl Fn(u64) -> (u64, bool)) -> Vec<(u64, Step)> {
        let mut signals = Signals::new(are_sent);
        let step = |ms: u64| {
            let (now, (size, is_idle)) = (Duration::from_millis(ms), at(ms));
            let backend = Backend { is_idle, ..Backend::new(Pid(1), Bytes::mib(size)) };
            signals.follow(now, std::slice::from_ref(&backend));
            Some((ms, (size > 100).then(|| signals.press(now, &backend, false))??))
        };
        (0..10_000).step_by(10).filter_map(step).collect()
    }

    #[test]
    fn a_session_ends_only_if_its_memory_stays() {
        use Step::{Cancel, Terminate};
        let slowly_freed = |ms: u64| (1000u64.saturating_sub(ms / 5), false);
        assert_eq!(steps(true, slowly_freed), [(0, Cancel)]);
        assert_eq!(steps(true, |ms| (200 + ms, false)), [(0, Cancel), (1000, Terminate)]);
        assert_eq!(steps(true, |ms| (200, ms > 0)), [(0, Cancel), (250, Terminate)]);
        assert_eq!(steps(true, |_| (200, true)), [(50, Terminate)]);
        let just_finished = |ms| (if ms < 20 { 200 } else { 5 }, true);
        assert_eq!(steps(true, just_finished), []);
    }

    #[test]
    fn a_query_that_is_tried_again_at_once_is_only_cancelled_again() {
        let found = steps(true, |ms| ((ms % 200) * 55 / 100, false));
        assert_eq!(found.len(), 50);
        assert!(found.iter().all(|(_, step)| *step == Step::Cancel));
    }

    #[test]
    fn what_is_only_reported_is_reported_once() {
        assert_eq!(steps(false, |ms| (200 + ms, false)), [(0, Step::Cancel)]);
        assert_eq!(steps(false, |_| (200, true)), [(50, Step::Terminate)]);
    }
}
