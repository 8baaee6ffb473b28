//! Whether a decision changed a figure, or the figure only wandered as it does anyway.
//!
//! Readings of a live server follow its load, so they are not independent and a t test would see
//! effects everywhere. A change counts when the readings before and after it lie further apart than
//! both sets range together.

use serde::{Deserialize, Serialize};

use super::runs::Spread;

/// Of figures that are read every second, and of throughput, which is read every 5 to 30.
const LEAST_READINGS: usize = 8;
const LEAST_TPS_READINGS: usize = 3;
/// Smaller changes are within what the figures can resolve.
const LEAST_REMOTE_CHANGE: f64 = 0.03;
const LEAST_TPS_SHARE: f64 = 0.05;
const LEAST_CPU_WAIT_CHANGE: f64 = 0.1;
/// A load is steady while its slowest reading is at least this share of its fastest.
const STEADY_LOAD: f64 = 0.75;

/// The known values of each figure during some stretch of time.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Readings {
    pub remote_share: Vec<f64>,
    pub tps: Vec<f64>,
    pub cpu_wait: Vec<f64>,
}

/// A figure that could not be read on either side is `None`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Effects {
    pub remote_share: Option<Effect>,
    pub tps: Option<Effect>,
    pub cpu_wait: Option<Effect>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Effect {
    pub verdict: Change,
    /// The median of the readings.
    pub before: Option<f64>,
    pub after: Option<f64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Change {
    Changed,
    WithinNoise,
    #[serde(other)]
    TooFewReadings,
}

impl Effects {
    pub fn between(before: &Readings, after: &Readings) -> Self {
        let spreads = || [&before.tps, &after.tps].into_iter().filter_map(|tps| Spread::of(tps));
        // Throughput and waiting are the clients' doing unless the load holds still.
        let is_steady = spreads().all(|tps| tps.min >= STEADY_LOAD * tps.max);
        let if_steady = |least_change| if is_steady { least_change } else { f64::INFINITY };
        let tps_change = LEAST_TPS_SHARE * spreads().map(|tps| tps.median).fold(0.0, f64::max);
        Self {
            remote_share: Effect::of(
                [&before.remote_share, &after.remote_share],
                LEAST_READINGS,
                LEAST_REMOTE_CHANGE,
            ),
            tps: Effect::of([&before.tps, &after.tps], LEAST_TPS_READINGS, if_steady(tps_change)),
            cpu_wait: Effect::of(
                [&before.cpu_wait, &after.cpu_wait],
                LEAST_READINGS,
                if_steady(LEAST_CPU_WAIT_CHANGE),
            ),
        }
    }
}

impl Effect {
    fn of(sides: [&[f64]; 2], least_readings: usize, least_change: f64) -> Option<Self> {
        let [before, after] = sides.map(Spread::of);
        before.or(after)?;
        let enough = sides.iter().all(|side| side.len() >= least_readings);
        let verdict =
            before.zip(after).filter(|_| enough).map_or(Change::TooFewReadings, |(a, b)| {
                let gap = f64::max(b.min - a.max, a.min - b.max);
                let noise = (a.max - a.min) + (b.max - b.min);
                let is_clear = gap > noise && (b.median - a.median).abs() > least_change;
                if is_clear { Change::Changed } else { Change::WithinNoise }
            });
        let [before, after] = [before, after].map(|side| side.map(|side| side.median));
        Some(Self { verdict, before, after })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn tps_verdict(before: &[f64], after: &[f64]) -> Change {
        let readings = |tps: &[f64]| Readings { tps: tps.into(), ..Readings::default() };
        Effects::between(&readings(before), &readings(after)).tps.unwrap().verdict
    }

    #[test]
    fn a_step_between_two_steady_levels_is_an_effect() {
        assert_eq!(
            tps_verdict(&[990.0, 1010.0, 1000.0], &[1300.0, 1280.0, 1310.0]),
            Change::Changed
        );
    }

    #[test]
    fn scatter_a_ramp_a_trifle_and_a_load_that_has_just_begun_are_not() {
        for (before, after) in [
            ([900.0, 1100.0, 1000.0], [1150.0, 1300.0, 1200.0]),
            ([1000.0, 1050.0, 1100.0], [1200.0, 1250.0, 1300.0]),
            ([1000.0, 1000.1, 1000.2], [1010.0, 1010.1, 1010.2]),
            ([0.1, 0.1, 800.0], [5000.0, 5010.0, 4990.0]),
        ] {
            assert_eq!(tps_verdict(&before, &after), Change::WithinNoise, "{before:?}");
        }
    }

    #[test]
    fn one_reading_says_nothing_of_the_noise() {
        assert_eq!(tps_verdict(&[599.0], &[533.0]), Change::TooFewReadings);
        assert_eq!(
            Effects::between(&Readings::default(), &Readings::default()),
            Effects::default()
        );
    }
}
