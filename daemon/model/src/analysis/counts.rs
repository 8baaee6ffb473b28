//! What a server and the kernel count, and what that says of the time between two readings.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::Pid;
use crate::placement::Identity;

/// With classes, the daemon asks what the sessions do several times a second.
const OURS_A_SECOND: f64 = 15.0;

/// Each figure is a running total.
#[derive(Clone, Debug, Default)]
pub struct Counts {
    /// The time since any fixed moment.
    pub at: Duration,
    pub transactions: u64,
    /// Whether those take in the database in which numasteer asks its own questions.
    pub counts_ours: bool,
    /// The time that sessions spent in statements, where the server counts it.
    pub active: Option<Duration>,
    /// Of all its processes, those that have ended too.
    pub cpu: Duration,
    pub processes: BTreeMap<Pid, ProcessCounts>,
}

#[derive(Clone, Debug, Default)]
pub struct ProcessCounts {
    /// Set for one that serves a client.
    pub identity: Option<Identity>,
    pub ran: Duration,
    /// On a run queue, where the kernel counts that.
    pub waited: Option<Duration>,
    /// How often it has slept. A backend does so after each request.
    pub sleeps: u64,
}

/// One policy's stretch of time.
#[derive(Clone, Debug, Default)]
pub struct Turn {
    pub seconds: f64,
    pub transactions: f64,
    /// The most of those that can have been numasteer's own.
    pub ours: f64,
    pub active_seconds: Option<f64>,
    pub cpu_seconds: f64,
    pub sessions: BTreeMap<Identity, Work>,
}

/// What some backends did.
#[derive(Clone, Copy, Debug, Default)]
pub struct Work {
    pub cpu_seconds: f64,
    requests: f64,
    /// The sum over requests of the logarithm of their backend's wait factor.
    delays: f64,
}

impl Turn {
    /// `None` if the statistics were reset meanwhile, or lost a database.
    pub fn between(before: &Counts, after: &Counts) -> Option<Self> {
        let (mut sessions, newborn) = (BTreeMap::<_, Work>::new(), ProcessCounts::default());
        for (pid, now) in &after.processes {
            let then = before.processes.get(pid).unwrap_or(&newborn);
            if let Some((identity, work)) = now.identity.clone().zip(now.work_since(then)) {
                *sessions.entry(identity).or_default() += work;
            }
        }
        let active = after.active.zip(before.active).and_then(|(now, then)| now.checked_sub(then));
        let seconds = after.at.checked_sub(before.at)?.as_secs_f64();
        Some(Self {
            seconds,
            ours: if after.counts_ours { OURS_A_SECOND * seconds } else { 0.0 },
            transactions: after.transactions.checked_sub(before.transactions)? as f64,
            active_seconds: active.map(|time| time.as_secs_f64()),
            cpu_seconds: after.cpu.saturating_sub(before.cpu).as_secs_f64(),
            sessions,
        })
    }

    pub fn work(&self) -> Work {
        let mut all = Work::default();
        self.sessions.values().for_each(|work| all += *work);
        all
    }
}

impl ProcessCounts {
    fn work_since(&self, then: &Self) -> Option<Work> {
        let ran = self.ran.checked_sub(then.ran).filter(|ran| !ran.is_zero())?.as_secs_f64();
        let waited = self.waited.and_then(|now| now.checked_sub(then.waited.unwrap_or_default()));
        // One that never slept is still at work on a request.
        let requests = self.sleeps.checked_sub(then.sleeps)?.max(1) as f64;
        Some(Work::new(ran, waited.map(|time| time.as_secs_f64()), requests))
    }
}

impl Work {
    /// Of one backend, in seconds.
    pub fn new(ran: f64, waited: Option<f64>, requests: f64) -> Self {
        let requests = waited.map_or(0.0, |_| requests);
        let delays = requests * (waited.unwrap_or(0.0) / ran).ln_1p();
        Self { cpu_seconds: ran, requests, delays }
    }

    /// How many times longer a typical request took than it would with a CPU always free. A sum of
    /// waits would not do: on busy CPUs it is the same whoever does the waiting.
    pub fn wait_factor(&self) -> Option<f64> {
        (self.requests > 0.0).then(|| (self.delays / self.requests).exp())
    }
}

impl std::ops::AddAssign for Work {
    fn add_assign(&mut self, other: Self) {
        self.cpu_seconds += other.cpu_seconds;
        self.requests += other.requests;
        self.delays += other.delays;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn counts(second: u64, transactions: u64, backends: &[(u32, u64, u64, u64)]) -> Counts {
        let process = |&(pid, ran, waited, sleeps): &(u32, u64, u64, u64)| {
            let [ran, waited] = [ran, waited].map(Duration::from_millis);
            let identity = Some(Identity::default());
            (Pid(pid), ProcessCounts { identity, ran, waited: Some(waited), sleeps })
        };
        let processes = backends.iter().map(process).collect();
        Counts { at: Duration::from_secs(second), transactions, processes, ..Counts::default() }
    }

    #[test]
    fn many_short_requests_outweigh_a_long_one_and_a_newcomer_counts_from_its_start() {
        let before = counts(0, 50, &[(1, 7000, 7000, 9), (3, 900, 0, 900)]);
        let after = counts(10, 5050, &[(1, 8000, 16_000, 10), (2, 200, 200, 5000), (3, 1, 0, 1)]);
        let turn = Turn::between(&before, &after).unwrap();
        assert_eq!((turn.seconds, turn.transactions, turn.work().cpu_seconds), (10.0, 5000.0, 1.2));
        assert!((turn.work().wait_factor().unwrap() - 2.0).abs() < 0.01);
    }

    #[test]
    fn statistics_that_were_reset_give_no_turn() {
        assert!(Turn::between(&counts(0, 50, &[]), &counts(10, 7, &[])).is_none());
    }
}
