//! How fast to collapse: under the guard, and backing off when the kernel struggles.

use std::time::Duration;

use super::Wait;
use crate::Bytes;
use crate::back_off::BackOff;
use crate::placement::{Guard, GuardReading};
use crate::tunables::TUNABLES;

/// Less than this is copied before the guard could judge it.
const WORTH_GUARDING: Bytes = Bytes::mib(256);
/// A collapse takes 1 to 4 ms. One that compacted and took this long has stalled.
const STALL: Duration = Duration::from_millis(50);
/// The most CPU time for which a collapse may keep every other task off its CPU.
const LONGEST_UNBROKEN: Duration = Duration::from_millis(10);
const AFTER_A_STALL: (Duration, Duration) = (Duration::from_secs(2), Duration::from_secs(600));
/// So many clean collapses in a row show that memory is no longer short.
const CLEAN_RUN: u32 = 64;
/// In CPUs: a server that runs less is idle.
const IDLE: f64 = 0.05;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    Collapsed,
    /// Some page was locked or under I/O.
    Busy,
    /// The kernel had no huge page to give, or could not charge it.
    NoMemory,
}

#[derive(Clone, Copy, Debug)]
pub struct Attempt {
    pub outcome: Outcome,
    pub took: Duration,
    pub cpu_time: Duration,
    /// Whether anything on the host had to compact, or to reclaim, meanwhile.
    pub compacted: bool,
    pub reclaimed: bool,
}

#[derive(Default)]
pub struct Throttle {
    guard: Guard<()>,
    /// The readings so far, while the guard's baseline is taken.
    baseline: Option<usize>,
    stalls: BackOff,
    clean: u32,
    /// That of the last collapse. It grows with the number of processes that map the range.
    cpu_time: Option<Duration>,
}

/// The share of one CPU that collapsing may take. Beside a busy server it is 9% of the
/// host at most.
pub fn duty(cpus: usize, reading: &GuardReading) -> f64 {
    const MOST: f64 = 0.5;
    if reading.load.running < IDLE { MOST } else { (0.09 * cpus.max(1) as f64).min(MOST) }
}

impl Throttle {
    /// Whether it needs a reading each second.
    pub fn wants_readings(&self) -> bool {
        self.baseline.is_some() || self.guard.is_judging()
    }

    /// `is_still` says that nothing is being collapsed.
    pub fn observe(&mut self, reading: GuardReading, is_still: bool, now: Duration) {
        self.baseline = self.baseline.filter(|_| !is_still).map(|count| count + 1);
        // A collapse cannot be taken back, so all that is left of the verdict is its pause.
        self.guard.observe(reading, is_still, now);
    }

    /// The share of the usual pace at which `queued` may be collapsed, which takes `time`.
    pub fn pace(
        &mut self,
        queued: Bytes,
        time: Duration,
        reading: &GuardReading,
        now: Duration,
    ) -> Result<f64, Wait> {
        if !self.stalls.allows(now) {
            return Err(Wait::Stalls);
        } else if self.guard.backing_off(now) || self.guard.pace() == 0.0 {
            return Err(Wait::Harm);
        }
        if self.guard.is_judging() || queued < WORTH_GUARDING || reading.load.running < IDLE {
            self.baseline = None;
        } else if *self.baseline.get_or_insert(0) < TUNABLES.guard.window {
            return Err(Wait::Baseline);
        } else {
            self.baseline = None;
            self.guard.watch((), now, time);
        }
        Ok(self.guard.pace())
    }

    /// Whether the next collapse is expected to be short enough to run without a break.
    pub fn is_brief(&self, needs_compaction: bool) -> bool {
        !needs_compaction && self.cpu_time.is_some_and(|last| last < LONGEST_UNBROKEN)
    }

    /// An error means that it now backs off.
    pub fn record(&mut self, attempt: Attempt, now: Duration) -> Result<(), Wait> {
        let Attempt { outcome, took, cpu_time, compacted, reclaimed } = attempt;
        self.cpu_time = Some(cpu_time);
        if outcome == Outcome::NoMemory || reclaimed || compacted && took > STALL {
            self.clean = 0;
            self.stalls.fail(now, AFTER_A_STALL);
            return Err(Wait::Stalls);
        }
        self.clean += 1;
        if self.clean == CLEAN_RUN {
            self.stalls = BackOff::default();
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::placement::Load;
    use crate::tunables::seconds;

    const QUICK: Attempt = Attempt {
        outcome: Outcome::Collapsed,
        took: Duration::from_millis(2),
        cpu_time: Duration::from_millis(2),
        compacted: true,
        reclaimed: false,
    };

    fn busy(tps: f64) -> GuardReading {
        GuardReading {
            tps: Some(tps),
            load: Load { running: 4.0, waiting: 1.0 },
            busy_backends: 8.0,
        }
    }

    /// The pace in each of 200 seconds, on a server whose throughput is `tps` of the last pace.
    fn paces(tps: impl Fn(f64) -> f64) -> Vec<Result<f64, Wait>> {
        let (mut throttle, mut pace) = (Throttle::default(), Err(Wait::Baseline));
        let step = |second| {
            let reading = busy(tps(pace.unwrap_or(0.0)));
            throttle.observe(reading, false, seconds(second));
            pace = throttle.pace(Bytes::gib(100), seconds(600), &reading, seconds(second));
            pace
        };
        (0..200).map(step).collect()
    }

    #[test]
    fn the_guard_takes_a_baseline_and_slows_what_hurts() {
        let harmless = paces(|_| 1000.0);
        assert_eq!(harmless[9..11], [Err(Wait::Baseline), Ok(1.0)]);
        assert_eq!(harmless[199], Ok(1.0));
        let harmful = paces(|pace| if pace > 0.3 { 400.0 } else { 1000.0 });
        assert!(harmful.contains(&Err(Wait::Harm)));
        assert_eq!(harmful[199], Ok(0.25));
    }

    #[test]
    fn a_little_or_an_idle_server_needs_no_baseline() {
        let pace =
            |queued, reading| Throttle::default().pace(queued, seconds(1), &reading, seconds(0));
        assert_eq!(pace(Bytes::mib(20), busy(1.0)), Ok(1.0));
        assert_eq!(pace(Bytes::gib(20), GuardReading::default()), Ok(1.0));
    }

    #[test]
    fn only_what_is_known_to_be_brief_runs_without_a_break() {
        let mut throttle = Throttle::default();
        assert!(!throttle.is_brief(false));
        throttle.record(QUICK, seconds(0)).unwrap();
        assert!(throttle.is_brief(false) && !throttle.is_brief(true));
        let long = Attempt { cpu_time: Duration::from_millis(30), ..QUICK };
        throttle.record(long, seconds(0)).unwrap();
        assert!(!throttle.is_brief(false));
    }

    #[test]
    fn stalls_bring_longer_and_longer_pauses_and_quick_compaction_none() {
        let quick = QUICK;
        let slow = Attempt { took: seconds(1), ..quick };
        let failed = Attempt { outcome: Outcome::NoMemory, ..quick };
        let tried_at = |attempt| {
            let mut throttle = Throttle::default();
            let tries = |second: &u64| {
                let now = seconds(*second);
                let may = throttle.pace(Bytes(1), now, &GuardReading::default(), now).is_ok();
                may.then(|| throttle.record(attempt, now)).is_some()
            };
            (0..40).filter(tries).collect::<Vec<_>>()
        };
        assert_eq!(tried_at(quick).len(), 40);
        for attempt in [slow, failed, Attempt { reclaimed: true, ..quick }] {
            assert_eq!(tried_at(attempt), [0, 2, 6, 14, 30]);
        }
    }
}
