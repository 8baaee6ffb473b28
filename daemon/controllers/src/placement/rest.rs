//! While nothing changes, most ticks only check CPU load, and whether backends have come or gone.
//!
//! A full tick takes a CPU from the backends for a moment. The scheduler may answer by moving a local
//! client to another node, which costs far more than the tick.

use std::time::Duration;

const LONGEST: Duration = Duration::from_secs(10);
/// Where nothing is to be decided: the rest as a multiple of a tick's CPU time, and its limit.
const AFTER_A_DEAR_TICK: (u32, Duration) = (1500, Duration::from_secs(30));
/// The sampler holds this much at its full rate.
const SAMPLES_HELD: Duration = Duration::from_millis(1400);
/// What each backend adds to the shortest rest, since a tick costs about 10 µs for each.
const FOR_EACH_BACKEND: Duration = Duration::from_millis(3);
/// Long enough after a change for full ticks to see it, and to name a new backend.
const AWAKE: Duration = Duration::from_secs(6);
/// A change in the share of a node's CPUs that idles.
const IDLE_DRIFT: f64 = 0.15;
/// Where one node idles less than this and another more, a pool may need a loan at any moment.
const FULL: f64 = 0.2;

/// What is cheap to read.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct QuickCheck {
    /// The share of each node's CPUs, and of each cache's.
    pub idle: Vec<f64>,
    /// Whether a CPU, or one of a server's processes, has come or gone.
    pub has_news: bool,
}

/// What sets the length of a rest.
#[derive(Clone, Copy, Debug)]
pub enum RestBasis {
    /// The sampler runs at this share of its full rate. Samples are lost only to spare dear ticks.
    Samples { share: f64, backends: usize },
    /// With one node and one cache a tick only renews figures. The last took this CPU time.
    Cost { cost: Duration, backends: usize },
}

impl RestBasis {
    fn rest(self) -> Duration {
        let (times, longest) = AFTER_A_DEAR_TICK;
        match self {
            Self::Samples { share, backends } => {
                SAMPLES_HELD.div_f64(share.max(0.01)).clamp(shortest_rest(backends), LONGEST)
            }
            Self::Cost { cost, .. } => (cost * times).clamp(LONGEST, longest),
        }
    }

    /// For how long news has to wait. Where a new backend may have to be placed, it never does.
    fn pause(self) -> Duration {
        match self {
            Self::Samples { .. } => Duration::ZERO,
            Self::Cost { backends, .. } => shortest_rest(backends),
        }
    }
}

fn shortest_rest(backends: usize) -> Duration {
    FOR_EACH_BACKEND.mul_f64(backends as f64).min(LONGEST)
}

#[derive(Default)]
pub struct TickSkipper {
    paused_until: Duration,
    until: Duration,
    awake_until: Duration,
    idle: Vec<f64>,
}

impl TickSkipper {
    /// `basis` is set if every cluster is at rest.
    pub fn after_tick(&mut self, basis: Option<RestBasis>, idle: Vec<f64>, now: Duration) {
        let is_uneven = idle.iter().any(|it| *it < FULL) && idle.iter().any(|it| *it >= FULL);
        let length = basis.filter(|_| now >= self.awake_until && !is_uneven).map(RestBasis::rest);
        (self.until, self.idle) = (now + length.unwrap_or_default(), idle);
        self.paused_until = now + basis.map_or(Duration::ZERO, RestBasis::pause);
    }

    pub fn wake(&mut self, now: Duration) {
        (self.until, self.paused_until, self.awake_until) = (now, now, now + AWAKE);
    }

    /// Whether the tick that is due may be skipped. It may not if the rest ends before `next`.
    pub fn may_skip(
        &mut self,
        quick_check: impl FnOnce() -> QuickCheck,
        now: Duration,
        next: Duration,
    ) -> bool {
        if next <= self.paused_until {
            return true;
        } else if next > self.until {
            return false;
        }
        let QuickCheck { idle, has_news } = quick_check();
        let has_drifted = |(now, before): (&f64, &f64)| (now - before).abs() > IDLE_DRIFT;
        if has_news || idle.iter().zip(&self.idle).any(has_drifted) {
            self.wake(now);
        }
        now < self.until
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The seconds in which a full tick is made, beside a node that idles as `idle` says.
    fn full_ticks(share: Option<f64>, idle: impl Fn(u64) -> f64, news_at: u64) -> Vec<u64> {
        let basis = share.map(|share| RestBasis::Samples { share, backends: 8 });
        ticks(basis, idle, |second| second == news_at)
    }

    fn ticks(
        basis: Option<RestBasis>,
        idle: impl Fn(u64) -> f64,
        has_news: impl Fn(u64) -> bool,
    ) -> Vec<u64> {
        let mut rest = TickSkipper::default();
        let is_made = |&second: &u64| {
            let [now, next] = [second, second + 1].map(Duration::from_secs);
            let idle = vec![idle(second), 0.0];
            let quick_check = || QuickCheck { idle: idle.clone(), has_news: has_news(second) };
            let is_made = !rest.may_skip(quick_check, now, next);
            is_made.then(|| rest.after_tick(basis, idle, now)).is_some()
        };
        (0..22).filter(is_made).collect()
    }

    #[test]
    fn a_rest_lasts_as_long_as_the_sampler_holds_its_samples() {
        assert_eq!(full_ticks(Some(0.05), |_| 0.0, 99), [0, 10, 20]);
        assert_eq!(full_ticks(Some(0.25), |_| 0.0, 99), [0, 5, 10, 15, 20]);
        assert_eq!([Some(1.0), None].map(|share| full_ticks(share, |_| 0.0, 99).len()), [22, 22]);
    }

    #[test]
    fn thousands_of_backends_get_a_rest_at_the_full_pace_too() {
        let rest_with = |backends| RestBasis::Samples { share: 1.0, backends }.rest().as_secs();
        assert_eq!([100, 1000, 3000, 50_000].map(rest_with), [1, 3, 9, 10]);
    }

    #[test]
    fn a_dear_tick_prolongs_a_rest() {
        let rest_after = |cost| RestBasis::Cost { cost, backends: 8 }.rest().as_secs();
        assert_eq!([1, 10, 90].map(Duration::from_millis).map(rest_after), [10, 15, 30]);
    }

    #[test]
    fn with_nothing_to_place_backends_that_come_and_go_bring_few_dear_ticks() {
        let ticks_with = |backends| {
            let basis = Some(RestBasis::Cost { cost: Duration::from_millis(1), backends });
            ticks(basis, |_| 0.0, |_| true)
        };
        assert_eq!(ticks_with(100).len(), 22);
        assert_eq!(ticks_with(3100), [0, 9, 18]);
    }

    #[test]
    fn there_is_no_rest_while_one_node_is_full_and_another_idles() {
        assert_eq!(full_ticks(Some(0.05), |_| 0.5, 99).len(), 22);
    }

    #[test]
    fn a_new_backend_or_another_load_brings_every_tick_back() {
        let awake = [0, 3, 4, 5, 6, 7, 8, 9, 19];
        assert_eq!(full_ticks(Some(0.05), |_| 0.0, 3), awake);
        assert_eq!(full_ticks(Some(0.05), |second| if second < 3 { 0.0 } else { 0.18 }, 99), awake);
    }
}
