//! Transactions a second, from a counter that is read seldom.

use std::ops::Range;
use std::time::Duration;

/// For this long after it was taken, a rate may stand for the present.
const FRESH: Duration = Duration::from_secs(12);
/// In CPUs. Smaller changes of load are noise.
const LEAST_LOAD_CHANGE: f64 = 0.01;
/// A rate is shown as the present one only if it is no older than this, and covers no more.
const SHOWN: Duration = Duration::from_secs(30);
/// The least and the most time for which a reader of the status is expected back.
const EXPECTED: (Duration, Duration) = (Duration::from_secs(6), Duration::from_secs(150));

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

    pub fn last(&self, now: Duration) -> Option<Counted> {
        let Rate { tps, covers } = self.latest.as_ref()?;
        let (over, age) = (covers.end - covers.start, now.saturating_sub(covers.end));
        Some(Counted { tps: *tps, over, age })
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

/// The last rate that was counted.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Counted {
    pub tps: f64,
    pub over: Duration,
    pub age: Duration,
}

impl Counted {
    pub fn as_present(self) -> Option<f64> {
        (self.over <= SHOWN && self.age <= SHOWN).then_some(self.tps)
    }
}

/// Whether somebody keeps reading the status or the metrics. Each count takes a session of the
/// server's, so it is made often only for them.
#[derive(Clone, Copy, Debug, Default)]
pub struct Readers {
    last: Option<Duration>,
    expected_until: Duration,
}

impl Readers {
    /// One who has come twice is expected again within twice that time.
    pub fn note(&mut self, now: Duration) {
        let gap = self.last.replace(now).map(|last| now.saturating_sub(last));
        let expected = gap.map(|gap| 2 * gap).filter(|it| *it <= EXPECTED.1).unwrap_or_default();
        self.expected_until = self.expected_until.max(now + expected.max(EXPECTED.0));
    }

    pub fn are_expected(self, now: Duration) -> bool {
        now < self.expected_until
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_scraper_is_expected_back_and_a_single_look_is_not() {
        let expected_for = |reads: &[u64]| {
            let (mut readers, last) = (Readers::default(), reads[reads.len() - 1]);
            reads.iter().for_each(|at| readers.note(Duration::from_secs(*at)));
            (last..).take_while(|at| readers.are_expected(Duration::from_secs(*at))).count()
        };
        assert_eq!([&[9][..], &[1, 2, 3], &[0, 60], &[0, 600]].map(expected_for), [6, 6, 120, 6]);
        // A look by hand does not cut the scraper's time short.
        assert_eq!(expected_for(&[0, 60, 61]), 119);
    }

    #[test]
    fn a_long_mean_or_an_old_one_is_not_shown_as_the_present() {
        let shown = |(over, age)| {
            let [over, age] = [over, age].map(Duration::from_secs);
            Counted { tps: 7.0, over, age }.as_present()
        };
        assert_eq!([(10, 9), (120, 0), (10, 60)].map(shown), [Some(7.0), None, None]);
    }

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
