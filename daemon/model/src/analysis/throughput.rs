//! Transactions a second, from a counter that is read seldom.

use std::ops::Range;
use std::time::Duration;

/// For this long after it was taken, a rate may stand for the present.
const FRESH: Duration = Duration::from_secs(12);
/// In CPUs. Smaller changes of load are noise.
const LEAST_LOAD_CHANGE: f64 = 0.01;

/// The mean between two readings of the counter.
#[derive(Clone, Debug, PartialEq)]
pub struct Rate {
    pub tps: f64,
    pub covers: Range<Duration>,
}

/// All its times are on one clock that never steps.
#[derive(Debug, Default)]
pub struct Throughput {
    counted: Option<(u64, Duration)>,
    latest: Option<Rate>,
    /// The CPUs that backends ran on when the counter was last asked for.
    load_when_asked: f64,
    load_has_changed: bool,
}

impl Throughput {
    /// Gives no rate if the count fell, as when the statistics are reset.
    pub fn count(&mut self, transactions: u64, now: Duration) -> Option<Rate> {
        self.latest = self.counted.replace((transactions, now)).and_then(|(before, then)| {
            let tps = transactions.checked_sub(before)? as f64 / (now - then).as_secs_f64();
            tps.is_finite().then_some(Rate { tps, covers: then..now })
        });
        self.latest.clone()
    }

    /// The next count cannot be compared with the last.
    pub fn restart(&mut self) {
        self.counted = None;
    }

    pub fn current(&self, now: Duration) -> Option<f64> {
        self.latest.as_ref().filter(|rate| now <= rate.covers.end + FRESH).map(|rate| rate.tps)
    }

    /// Returns true if the load has doubled or halved since the counter was asked for. A count is
    /// then due, or one mean would blur the two loads.
    pub fn note_load(&mut self, load: f64) -> bool {
        let (low, high) = (load.min(self.load_when_asked), load.max(self.load_when_asked));
        self.load_has_changed |= high > 2.0 * low + LEAST_LOAD_CHANGE;
        self.load_has_changed
    }

    pub fn note_asked(&mut self, load: f64) {
        self.load_when_asked = load;
        self.load_has_changed = false;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rate_covers_the_time_before_it_and_is_not_carried_far_past_it() {
        let (mut throughput, at) = (Throughput::default(), Duration::from_secs);
        assert_eq!(throughput.count(500, at(0)), None);
        assert_eq!(
            throughput.count(15_500, at(15)),
            Some(Rate { tps: 1e3, covers: at(0)..at(15) })
        );
        assert_eq!([20, 30].map(|second| throughput.current(at(second))), [Some(1e3), None]);
        assert_eq!(throughput.count(7, at(40)), None);
    }

    #[test]
    fn a_count_is_due_after_a_burst_and_not_for_noise() {
        let mut throughput = Throughput::default();
        throughput.note_asked(1.0);
        assert_eq!(
            [1.5, 0.6, 0.0, 1.0].map(|it| throughput.note_load(it)),
            [false, false, true, true]
        );
        throughput.note_asked(0.0);
        assert!(!throughput.note_load(0.005));
    }
}
