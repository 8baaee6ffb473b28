//! Comparing throughput and CPU wait before and after a change, to take back one that clearly hurt.
//!
//! Clients come and go by themselves, so a fall in throughput alone proves nothing. It counts only
//! while about as many backends want as much CPU as before.
//!
//! It judges while pages still move, which for a large segment is most of the time. Harm then may
//! come from the moving itself, and going back would double it. So the pages are first held still.

use std::collections::VecDeque;
use std::time::Duration;

use super::change::Reason;
use super::samples::Load;
use crate::back_off::BackOff;
use crate::tunables::TUNABLES;

#[derive(Clone, Copy, Debug, Default)]
pub struct Reading {
    pub tps: Option<f64>,
    pub load: Load,
    pub busy_backends: f64,
}

#[derive(Clone, Debug)]
struct Probation<T> {
    undo: T,
    deadline: Duration,
    before: Reading,
    /// The window so far, and whether pages were moving in it.
    after: Vec<Reading>,
    moving: bool,
    was_worse: bool,
    holds_pages: bool,
    pace: f64,
}

/// `T` is what it takes to go back.
#[derive(Clone, Debug)]
pub struct Guard<T> {
    recent: VecDeque<Reading>,
    probation: Option<Probation<T>>,
    back_off: BackOff,
}

impl<T> Default for Guard<T> {
    fn default() -> Self {
        Self { recent: VecDeque::new(), probation: None, back_off: BackOff::default() }
    }
}

impl<T> Guard<T> {
    /// One change at a time, or none could be blamed.
    pub fn allows(&self, now: Duration) -> bool {
        self.probation.is_none() && self.back_off.allows(now)
    }

    pub fn is_judging(&self) -> bool {
        self.probation.is_some()
    }

    pub fn backing_off(&self, now: Duration) -> bool {
        !self.back_off.allows(now)
    }

    /// `whole_move` is how long the budget takes to move the segment.
    pub fn watch(&mut self, undo: T, now: Duration, whole_move: Duration) {
        self.probation = Some(Probation {
            undo,
            deadline: now
                + TUNABLES.guard.longest_trial.0.max(TUNABLES.guard.longest_trial.1 * whole_move),
            before: baseline(self.recent.make_contiguous()),
            after: Vec::new(),
            moving: true,
            was_worse: false,
            holds_pages: false,
            pace: 1.0,
        });
    }

    /// The share of the usual pace at which pages may move now.
    pub fn pace(&self) -> f64 {
        self.probation
            .as_ref()
            .map_or(1.0, |probation| if probation.holds_pages { 0.0 } else { probation.pace })
    }

    pub fn cancel(&mut self) {
        self.probation = None;
    }

    /// Returns the way back, and the reason, if the change under trial has to go.
    pub fn observe(
        &mut self,
        reading: Reading,
        settled: bool,
        now: Duration,
    ) -> Option<(T, Reason)> {
        if self.recent.len() == TUNABLES.guard.window {
            self.recent.pop_front();
        }
        self.recent.push_back(reading);
        let probation = self.probation.as_mut()?;
        let arrived = settled || now >= probation.deadline;
        let moving = !arrived && !probation.holds_pages;
        if std::mem::replace(&mut probation.moving, moving) != moving {
            (probation.after, probation.was_worse) = (Vec::new(), false);
        }
        probation.after.push(reading);
        if probation.after.len() < TUNABLES.guard.window {
            return None;
        }
        let after = mean(&std::mem::take(&mut probation.after));
        let harm = is_worse(&probation.before, &after).then_some(after);
        let was_worse = std::mem::replace(&mut probation.was_worse, harm.is_some());
        match harm {
            Some(_) if !was_worse => return None,
            Some(_) if moving => {
                probation.holds_pages = true;
                return None;
            }
            None if !arrived => {
                if std::mem::take(&mut probation.holds_pages) {
                    probation.pace = (probation.pace / 2.0).max(TUNABLES.guard.slowest);
                }
                return None;
            }
            _ => {}
        }
        let (Probation { undo, before, .. }, after) = (self.probation.take()?, harm?);
        let (tps, waiting) = (before.tps.zip(after.tps), (before.load.waiting, after.load.waiting));
        Some((
            undo,
            Reason::Harm { tps, waiting, pause: self.back_off.fail(now, TUNABLES.guard.back_off) },
        ))
    }
}

fn is_worse(before: &Reading, after: &Reading) -> bool {
    let same_clients =
        (after.busy_backends - before.busy_backends).abs() <= 0.2 * before.busy_backends;
    if !same_clients || after.load.demand() < 0.9 * before.load.demand() {
        return false;
    }
    let waits_more = after.load.waiting > 1.25 * before.load.waiting + 0.2;
    let least = if waits_more { TUNABLES.guard.worse.0 } else { TUNABLES.guard.worse.1 };
    match before.tps.zip(after.tps) {
        Some((was, is)) => was >= 1.0 && is < was * least,
        None => waits_more && after.load.running < TUNABLES.guard.worse.0 * before.load.running,
    }
}

/// A rate is a mean over the time before it, so the older ones may be of other clients. A fall that
/// came before the change is not its fault.
fn baseline(recent: &[Reading]) -> Reading {
    let (mean, newest) = (mean(recent), recent.iter().rev().find_map(|reading| reading.tps));
    Reading { tps: mean.tps.zip(newest).map(|(mean, newest)| mean.min(newest)), ..mean }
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
    use crate::tunables::seconds;

    fn reading(tps: f64, running: f64, waiting: f64, busy_backends: f64) -> Reading {
        Reading { tps: Some(tps), load: Load { running, waiting }, busy_backends }
    }

    fn undone_after(after: impl Fn(u64) -> Reading) -> bool {
        let mut guard = Guard::default();
        for second in 0..10 {
            guard.observe(reading(1000.0, 4.0, 1.0, 8.0), true, seconds(second));
        }
        guard.watch((), seconds(10), Duration::ZERO);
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
    fn a_rate_from_earlier_clients_is_not_held_against_a_change() {
        let mut guard = Guard::default();
        for (second, tps) in (0..10).zip([1000.0; 5].into_iter().chain([12.0; 5])) {
            guard.observe(reading(tps, 4.0, 1.0, 8.0), true, seconds(second));
        }
        guard.watch((), seconds(10), Duration::ZERO);
        let scans = reading(12.0, 4.0, 1.0, 8.0);
        assert!((10..40).all(|second| guard.observe(scans, true, seconds(second)).is_none()));
        assert!(guard.allows(seconds(40)));
    }

    /// A move that takes 87 minutes. Returns when it was undone, and the last pace above zero.
    fn long_move(hurts: impl Fn(u64, f64) -> bool) -> (Option<u64>, f64) {
        let (good, bad) = (reading(1000.0, 4.0, 1.0, 8.0), reading(500.0, 3.2, 2.4, 8.0));
        let (mut guard, mut pace) = (Guard::default(), 1.0);
        guard.observe(good, true, Duration::ZERO);
        guard.watch((), Duration::ZERO, seconds(87 * 60));
        let undone = (1..87 * 60).find(|&second| {
            pace = Some(guard.pace()).filter(|pace| *pace > 0.0).unwrap_or(pace);
            let reading = if hurts(second, guard.pace()) { bad } else { good };
            guard.observe(reading, false, seconds(second)).is_some()
        });
        (undone, pace)
    }

    #[test]
    fn harm_is_undone_at_any_point_of_a_long_move() {
        assert_eq!(long_move(|_, _| true).0, Some(40));
        assert_eq!(long_move(|second, _| second > 3000).0, Some(3040));
    }

    #[test]
    fn harm_from_the_moving_itself_slows_it_and_undoes_nothing() {
        assert_eq!(long_move(|_, pace| pace > 0.3), (None, 0.25));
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
