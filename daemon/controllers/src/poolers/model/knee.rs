//! How many transactions a pooler lets run at once: as many as still add throughput.
//!
//! That depends on the load. Transactions that only compute need a few for each core, and those that
//! wait for a disk or a client need far more. So while clients queue, twice or half as many are tried.

use std::ops::RangeInclusive;
use std::time::Duration;

use crate::back_off::BackOff;
use crate::tunables::TUNABLES;

/// A few seconds of one pooler.
#[derive(Clone, Copy, Debug)]
pub struct Window {
    pub tps: f64,
    /// Whether clients waited for a backend throughout.
    pub has_queue: bool,
    /// The share of its node's CPU time.
    pub idle: f64,
}

#[derive(Clone, Debug, Default)]
pub struct Knee {
    size: u32,
    /// The size before, and its throughput.
    trial: Option<(u32, f64)>,
    /// The window after a change is spent on opening connections.
    is_settling: bool,
    /// The throughput, and the time, at which the last trial ended.
    known: (f64, Duration),
    /// A change of load that is yet to be acted on. A trial meanwhile must not hide it.
    has_changed: bool,
    /// Whether the load has changed since fewer were last found to be too few.
    is_doubtful: bool,
    more: BackOff,
    fewer: BackOff,
}

impl Knee {
    /// The size for the next window.
    pub fn next(&mut self, window: Window, limits: RangeInclusive<u32>, now: Duration) -> u32 {
        let (least, most) = limits.into_inner();
        if !(least..=most).contains(&self.size) {
            *self =
                Self { size: self.size.clamp(least, most), is_settling: true, ..Self::default() };
        } else if !std::mem::take(&mut self.is_settling) {
            match self.trial.take() {
                Some((before, its_tps)) => {
                    self.judge(before.clamp(least, most), its_tps, window, now)
                }
                None if window.has_queue => self.try_another(window, least..=most, now),
                None => {}
            }
        }
        self.size
    }

    fn judge(&mut self, before: u32, its_tps: f64, window: Window, now: Duration) {
        let (rules, is_larger) = (&TUNABLES.admission, self.size > before);
        let (tried, opposite) = if is_larger {
            (&mut self.more, &mut self.fewer)
        } else {
            (&mut self.fewer, &mut self.more)
        };
        // Ending the queue is a gain too.
        let needed =
            if is_larger && window.has_queue { 1.0 + rules.gain } else { 1.0 - rules.loss };
        let is_kept = window.tps >= needed * its_tps;
        self.is_doubtful &= is_kept != is_larger;
        if is_kept {
            opposite.fail(now, rules.rest);
            self.known = (window.tps, now);
        } else {
            tried.fail(now, rules.rest);
            (self.size, self.is_settling, self.known) = (before, true, (its_tps, now));
        }
    }

    fn try_another(&mut self, window: Window, limits: RangeInclusive<u32>, now: Duration) {
        let (rules, (known_tps, known_at)) = (&TUNABLES.admission, self.known);
        self.has_changed |= (window.tps / known_tps).ln().abs() > rules.change.ln();
        if self.has_changed && now >= known_at + rules.rest.0 {
            (self.more, self.fewer, self.known) =
                (BackOff::default(), BackOff::default(), (window.tps, now));
            (self.has_changed, self.is_doubtful) = (false, true);
        }
        // Too few cost much, so fewer are tried only on a sign that they will do.
        let is_full = window.idle < rules.idle;
        let wanted = if !is_full && self.size < *limits.end() && self.more.allows(now) {
            self.size * 2
        } else if (is_full || self.is_doubtful) && self.fewer.allows(now) {
            self.size / 2
        } else {
            self.size
        };
        let wanted = wanted.clamp(*limits.start(), *limits.end());
        if wanted != self.size {
            (self.trial, self.size, self.is_settling) =
                (Some((self.size, window.tps)), wanted, true);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Throughput and idle CPU time at a size.
    type Load = fn(f64) -> (f64, f64);

    const COMPUTES: Load = |size| (3000.0 / (1.0 + size / 200.0), 0.05);
    const WAITS: Load = |size| ((100.0 * size).min(3000.0), (1.0 - size / 30.0).max(0.05));
    const HOT_ROW: Load = |size| (800.0 / (1.0 + size / 100.0), 0.6);

    /// The size in each window of each load, with a few percent of noise.
    fn sizes<const N: usize>(loads: [Load; N], windows: u64, has_queue: bool) -> [Vec<u32>; N] {
        let (mut knee, mut size, mut at) = (Knee::default(), 6, 0);
        loads.map(|load| {
            let window = |_| {
                at += 1;
                let (tps, idle) = load(size.into());
                let tps = tps * (1.0 + 0.03 * (at as f64 * 2.4).sin());
                size = knee.next(
                    Window { tps, has_queue, idle },
                    6..=200,
                    Duration::from_secs(2 * at),
                );
                size
            };
            (0..windows).map(window).collect()
        })
    }

    fn share_at(sizes: &[u32], wanted: RangeInclusive<u32>) -> f64 {
        sizes.iter().filter(|size| wanted.contains(size)).count() as f64 / sizes.len() as f64
    }

    #[test]
    fn it_follows_the_knee_up_and_down_as_the_load_changes() {
        let [computing, waiting, on_a_row, waiting_again] =
            sizes([COMPUTES, WAITS, HOT_ROW, WAITS], 400, true);
        assert_eq!(share_at(&computing, 6..=6), 1.0);
        // The rest are trials.
        assert!(share_at(&waiting[30..], 24..=48) > 0.9, "{waiting:?}");
        assert!(share_at(&on_a_row[40..], 6..=6) > 0.9, "{on_a_row:?}");
        // This change hardly shows in throughput, so it takes the next trial: 5 minutes at most.
        assert!(share_at(&waiting_again[160..], 24..=48) > 0.9, "{waiting_again:?}");
    }

    #[test]
    fn nothing_is_tried_without_a_queue_and_vain_trials_become_rare() {
        assert_eq!(share_at(&sizes([WAITS], 100, false)[0], 6..=6), 1.0);
        assert!(share_at(&sizes([HOT_ROW], 1800, true)[0], 6..=6) > 0.98);
    }
}
