//! Comparing throughput and CPU wait before and after a change, to take back one that clearly hurt.
//!
//! Clients come and go by themselves, so a fall in throughput alone proves nothing. It counts only
//! while about as many backends want as much CPU as before.

use std::collections::VecDeque;
use std::time::Duration;

use super::snapshot::Load;
use super::streak::{BackOff, seconds};

/// Readings in one window. Two windows in a row must both be worse.
const WINDOW: usize = 10;
/// Pages take time to arrive, but a long move is not waited for: it may be the harm.
const LONGEST_SETTLING: Duration = seconds(120);
const FIRST_BACK_OFF: Duration = seconds(60);

#[derive(Clone, Copy, Debug, Default)]
pub struct Reading {
    pub tps: Option<f64>,
    pub load: Load,
    pub busy_backends: f64,
}

#[derive(Clone, Debug)]
struct Trial<T> {
    undo: T,
    started: Duration,
    before: Reading,
    after: Vec<Reading>,
}

/// `T` is what it takes to go back.
#[derive(Clone, Debug)]
pub struct Guard<T> {
    recent: VecDeque<Reading>,
    trial: Option<Trial<T>>,
    back_off: BackOff,
}

impl<T> Default for Guard<T> {
    fn default() -> Self {
        Self { recent: VecDeque::new(), trial: None, back_off: BackOff::default() }
    }
}

impl<T> Guard<T> {
    /// One change at a time, or none could be blamed.
    pub fn allows(&self, now: Duration) -> bool {
        self.trial.is_none() && self.back_off.allows(now)
    }

    pub fn backing_off(&self, now: Duration) -> bool {
        !self.back_off.allows(now)
    }

    pub fn watch(&mut self, undo: T, now: Duration) {
        let before = mean(self.recent.make_contiguous());
        self.trial = Some(Trial { undo, started: now, before, after: Vec::new() });
    }

    pub fn cancel(&mut self) {
        self.trial = None;
    }

    /// Returns the way back, and the reason, if the change under trial has to go.
    pub fn observe(
        &mut self,
        reading: Reading,
        settled: bool,
        now: Duration,
    ) -> Option<(T, String)> {
        if self.recent.len() == WINDOW {
            self.recent.pop_front();
        }
        self.recent.push_back(reading);
        let trial = self.trial.as_mut()?;
        if settled || now >= trial.started + LONGEST_SETTLING {
            trial.after.push(reading);
        } else {
            trial.after.clear();
        }
        if trial.after.is_empty() || !trial.after.len().is_multiple_of(WINDOW) {
            return None;
        }
        let harm = harm(&trial.before, &mean(&trial.after[trial.after.len() - WINDOW..]));
        if harm.is_some() && trial.after.len() == WINDOW {
            return None;
        }
        let (trial, harm) = (self.trial.take()?, harm?);
        let pause = self.back_off.fail(now, FIRST_BACK_OFF);
        Some((trial.undo, format!("{harm}; no new try for {} s", pause.as_secs())))
    }
}

fn harm(before: &Reading, after: &Reading) -> Option<String> {
    let same_clients =
        (after.busy_backends - before.busy_backends).abs() <= 0.2 * before.busy_backends;
    if !same_clients || after.load.demand() < 0.9 * before.load.demand() {
        return None;
    }
    let (waited, waits) = (before.load.waiting, after.load.waiting);
    let waits_more = waits > 1.25 * waited + 0.2;
    match before.tps.zip(after.tps) {
        Some((was, is)) if was < 1.0 || is >= was * if waits_more { 0.85 } else { 0.55 } => None,
        Some((was, is)) => Some(format!(
            "throughput fell from {was:.0} to {is:.0} tps, and CPU wait went from {waited:.1} to {waits:.1}"
        )),
        None => (waits_more && after.load.running < 0.85 * before.load.running).then(|| {
            format!("backends ran less, and CPU wait rose from {waited:.1} to {waits:.1}")
        }),
    }
}

fn mean(readings: &[Reading]) -> Reading {
    let count = readings.len().max(1) as f64;
    let rates: Vec<f64> = readings.iter().filter_map(|reading| reading.tps).collect();
    let load: Load = readings.iter().map(|reading| reading.load).sum();
    Reading {
        tps: (!rates.is_empty()).then(|| rates.iter().sum::<f64>() / rates.len() as f64),
        load: Load { running: load.running / count, waiting: load.waiting / count },
        busy_backends: readings.iter().map(|reading| reading.busy_backends).sum::<f64>() / count,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn reading(tps: f64, running: f64, waiting: f64, busy_backends: f64) -> Reading {
        Reading { tps: Some(tps), load: Load { running, waiting }, busy_backends }
    }

    fn undone_after(after: impl Fn(u64) -> Reading) -> bool {
        let mut guard = Guard::default();
        for second in 0..10 {
            guard.observe(reading(1000.0, 4.0, 1.0, 8.0), true, seconds(second));
        }
        guard.watch((), seconds(10));
        let undone = (0..30)
            .any(|second| guard.observe(after(second), true, seconds(10 + second)).is_some());
        assert_eq!(guard.allows(seconds(40)), !undone);
        undone
    }

    #[test]
    fn less_throughput_with_more_waiting_is_undone() {
        assert!(undone_after(|_| reading(780.0, 3.2, 2.4, 8.0)));
    }

    #[test]
    fn noise_a_passing_dip_and_clients_that_leave_are_not() {
        assert!(!undone_after(|_| reading(850.0, 4.0, 1.1, 8.0)));
        assert!(!undone_after(|second| reading(
            if second < 10 { 300.0 } else { 1000.0 },
            4.0,
            1.0,
            8.0
        )));
        assert!(!undone_after(|_| reading(300.0, 1.2, 0.1, 8.0)));
        assert!(!undone_after(|_| reading(300.0, 4.0, 1.0, 3.0)));
    }
}
