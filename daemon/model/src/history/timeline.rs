//! Cutting the daemon's time into dated spans, whatever the wall clock does.

use std::time::Duration;

use serde::{Deserialize, Serialize};

/// At most this much of the history is lost if the daemon is killed.
pub const LONGEST_SPAN: Duration = Duration::from_secs(10);
/// Ticks come a little over a second apart, so the next one would be too late.
const DUE: Duration = LONGEST_SPAN.saturating_sub(Duration::from_millis(1400));
/// With no tick for this long the daemon was frozen, and saw nothing.
const STALL: Duration = Duration::from_secs(8);
const CLOCK_STEP_SECONDS: f64 = 2.0;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Span {
    pub since: u64,
    pub until: u64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Tick {
    /// This long after the last.
    After(Duration),
    /// The open span was given up.
    Stalled,
    /// The same, since the wall clock was set by this many seconds.
    ClockStepped(i64),
}

/// `at` is monotonic time, and `wall` the time since 1970.
pub struct Timeline {
    at: Duration,
    wall: Duration,
    opened_at: Duration,
    since: u64,
    steady_since: Duration,
}

impl Span {
    pub fn seconds(self) -> u64 {
        self.until.saturating_sub(self.since)
    }
}

impl Timeline {
    pub fn new(at: Duration, wall: Duration) -> Self {
        Self { at, wall, opened_at: at, since: wall.as_secs(), steady_since: at }
    }

    pub fn tick(&mut self, at: Duration, wall: Duration) -> Tick {
        let passed = at.saturating_sub(self.at);
        let step = wall.as_secs_f64() - (self.wall + passed).as_secs_f64();
        if step.abs() > CLOCK_STEP_SECONDS {
            *self = Self::new(at, wall);
            Tick::ClockStepped(step.round() as i64)
        } else if passed > STALL {
            *self = Self { steady_since: self.steady_since, ..Self::new(at, wall) };
            Tick::Stalled
        } else {
            (self.at, self.wall) = (at, wall);
            Tick::After(passed)
        }
    }

    pub fn unix_time(&self) -> u64 {
        self.wall.as_secs()
    }

    pub fn steady_for(&self) -> Duration {
        self.at - self.steady_since
    }

    pub fn is_due(&self) -> bool {
        self.at >= self.opened_at + DUE
    }

    /// Ends the open span at the last tick, and opens the next.
    pub fn close(&mut self) -> Span {
        let span = Span { since: self.since, until: self.unix_time().max(self.since) };
        (self.opened_at, self.since) = (self.at, span.until);
        span
    }
}

/// What `spans` leave uncovered of `within`. The last seconds may not have been written yet.
pub fn gaps(mut spans: Vec<Span>, within: Span) -> Vec<Span> {
    spans.sort_by_key(|span| span.since);
    let (mut gaps, mut covered) = (Vec::new(), within.since);
    for span in spans {
        let gap = Span { since: covered, until: span.since.min(within.until) };
        gaps.extend((gap.seconds() > 0).then_some(gap));
        covered = covered.max(span.until);
    }
    let rest = Span { since: covered, until: within.until };
    gaps.extend((rest.seconds() > LONGEST_SPAN.as_secs() + 1).then_some(rest));
    gaps
}

#[cfg(test)]
mod tests {
    use super::*;

    fn span(since: u64, until: u64) -> Span {
        Span { since, until }
    }

    /// The spans that ticks at these seconds of both clocks give.
    fn spans(ticks: impl Iterator<Item = (f64, f64)>) -> (Vec<Span>, Timeline) {
        let mut timeline = Timeline::new(Duration::ZERO, Duration::from_secs(1000));
        let close = |(at, wall)| {
            timeline.tick(Duration::from_secs_f64(at), Duration::from_secs_f64(wall));
            timeline.is_due().then(|| timeline.close())
        };
        (ticks.filter_map(close).collect(), timeline)
    }

    #[test]
    fn spans_follow_each_other_and_none_is_longer_than_a_kill_may_lose() {
        for pace in [1.0, 1.003, 1.1, 1.3] {
            let (spans, _) = spans((1..999).map(|n| f64::from(n) * pace).map(|at| (at, 1e3 + at)));
            assert!(spans.iter().all(|span| (8..=10).contains(&span.seconds())), "{spans:?}");
            assert_eq!(gaps(spans, span(1000, 1990)), []);
        }
    }

    #[test]
    fn a_freeze_or_a_step_of_the_clock_leaves_a_gap_and_only_a_step_unsettles_it() {
        let ticks = || (1..=40).map(f64::from);
        let later = |at: f64, by: f64| if at > 20.0 { at + by } else { at };
        let (frozen, timeline) =
            spans(ticks().map(|at| (later(at, 500.0), 1e3 + later(at, 500.0))));
        assert_eq!(gaps(frozen, span(1000, 1540)), [span(1018, 1521)]);
        assert_eq!(timeline.steady_for().as_secs(), 540);
        let (stepped, timeline) = spans(ticks().map(|at| (at, 1e3 + later(at, 500.0))));
        assert_eq!(gaps(stepped, span(1000, 1540)), [span(1018, 1521)]);
        assert_eq!(timeline.steady_for().as_secs(), 19);
        let (back, _) = spans(ticks().map(|at| (at, 1e3 + later(at, -500.0))));
        assert_eq!(back[1..3], [span(1009, 1018), span(521, 530)]);
    }
}
