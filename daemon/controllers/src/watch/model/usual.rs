//! What is usual for a server. It is learnt anew at each start of the daemon.

use std::collections::BTreeMap;

use super::host::OtherProcess;
use super::second::Second;
use super::time::Spent;
use crate::incident::Cause;

/// The seconds over which a figure is averaged.
const MEMORY: f64 = 300.0;
/// The same for who uses the CPUs, where only a sudden change is news.
const SHORT_MEMORY: f64 = 30.0;
/// The same during trouble. What goes on for this long ceases to be news.
pub const HABIT: f64 = 3600.0;
/// For each CPU's worth of the server's work, a client on the same host may use this many.
const CLIENTS_SHARE: f64 = 1.5;

#[derive(Clone, Copy, Debug, Default)]
pub struct Average {
    value: f64,
    seconds: f64,
}

#[derive(Debug, Default)]
pub struct Usual {
    /// The sessions that each cause holds up.
    pub held: BTreeMap<Cause, Average>,
    /// Its logarithm, so that a few long statements do not set it.
    statement_age: Average,
    pub transactions: Average,
    pub connected: Average,
    pub disk_latency: Average,
    /// How much longer light statements take for being queued.
    pub stretch: Average,
    running: Average,
    others: BTreeMap<String, f64>,
}

impl Average {
    pub fn get(self) -> Option<f64> {
        (self.seconds > 0.0).then_some(self.value)
    }

    /// While it is young, it is the plain mean.
    pub fn learn(&mut self, value: impl Into<Option<f64>>, seconds: f64, memory: f64) {
        if let Some(value) = value.into().filter(|it| it.is_finite() && seconds > 0.0) {
            self.seconds = (self.seconds + seconds).min(MEMORY);
            let over = if memory >= HABIT { memory } else { self.seconds.min(memory) };
            self.value += (value - self.value) * (seconds / over).min(1.0);
        }
    }
}

/// `None` with too little work to tell.
pub fn stretch(second: &Second) -> Option<f64> {
    let running = second.light[Spent::Running];
    (running >= 0.005).then(|| 1.0 + second.light[Spent::Queued] / running)
}

impl Usual {
    pub fn learn_held(&mut self, cause: Cause, held: f64, seconds: f64, is_trouble: bool) {
        let usual = self.held.entry(cause).or_default();
        // A load that was there before the daemon is the server's normal one.
        let is_given = cause == Cause::OwnLoad && usual.seconds < 3.0;
        usual.learn(held, seconds, if is_trouble && !is_given { HABIT } else { MEMORY });
    }

    pub fn statement_age(&self) -> Option<f64> {
        self.statement_age.get().map(f64::exp)
    }

    pub fn held_by(&self, cause: Cause) -> f64 {
        self.held.get(&cause).and_then(|it| it.get()).unwrap_or_default()
    }

    pub fn learn(&mut self, second: &Second, is_trouble: bool) {
        let seconds = second.until - second.since;
        for (average, value) in [
            (&mut self.statement_age, second.statement_age.map(|age| age.max(1e-5).ln())),
            (&mut self.transactions, second.clients.mean_transactions),
            (&mut self.connected, Some(second.clients.connected.into())),
            (&mut self.disk_latency, second.host.disk_latency()),
            (&mut self.stretch, stretch(second)),
        ] {
            // Trouble is no start for an average.
            let value = value.filter(|_| !is_trouble || average.get().is_some());
            average.learn(value, seconds, if is_trouble { HABIT } else { MEMORY });
        }
        let memory = if is_trouble { HABIT } else { SHORT_MEMORY };
        let rate = match self.running.get() {
            Some(_) if is_trouble => seconds / HABIT,
            _ if is_trouble => return,
            _ => seconds / (self.running.seconds + seconds).min(SHORT_MEMORY).max(seconds),
        };
        self.running.learn(second.time[Spent::Running], seconds, memory);
        self.others.values_mut().for_each(|cpus| *cpus *= 1.0 - rate);
        for other in &second.host.others {
            *self.others.entry(other.command().into()).or_default() += other.cpus * rate;
        }
        self.others.retain(|_, cpus| *cpus > 1e-5);
    }

    /// The CPUs that other processes have taken from the server, and the command that took most.
    ///
    /// A process that was always there, or whose use rose with the server's, is probably a client.
    pub fn intruders<'a>(&self, second: &'a Second) -> (f64, Option<&'a OtherProcess>) {
        let running = second.time[Spent::Running];
        let usual_running = self.running.get().unwrap_or_default();
        let allowance = |other: &OtherProcess| match other.is_client() {
            true => 2.0 * running + 0.1 * second.host.cpus,
            false => self.others.get(other.command()).copied().unwrap_or_default(),
        };
        let excess = |other: &OtherProcess| (other.cpus - allowance(other)).max(0.0);
        let others = second.host.others.iter();
        let new = others.clone().map(excess).sum::<f64>()
            - CLIENTS_SHARE * (running - usual_running).max(0.0);
        let strangers = others.clone().filter(|it| !it.is_client());
        let outsized = strangers.clone().map(|it| it.cpus).sum::<f64>() - CLIENTS_SHARE * running;
        if new >= 0.5 * outsized {
            (new.max(outsized).max(0.0), others.max_by(|a, b| excess(a).total_cmp(&excess(b))))
        } else {
            (outsized.max(0.0), strangers.max_by(|a, b| a.cpus.total_cmp(&b.cpus)))
        }
    }
}
