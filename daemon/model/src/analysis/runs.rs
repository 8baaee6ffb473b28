//! Repeated measurements of one thing: their middle, their spread, and whether they are one crowd.

use serde::Serialize;

/// The slowest fast run must beat the fastest slow one by this factor.
const LEAST_MODE_GAP: f64 = 1.3;
/// One stray run is an outlier, not a mode.
const LEAST_RUNS_IN_MODE: usize = 2;

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Spread {
    pub median: f64,
    pub min: f64,
    pub max: f64,
}

impl Spread {
    pub fn of(values: &[f64]) -> Option<Self> {
        let sorted = sorted(values);
        let (min, max) = (*sorted.first()?, *sorted.last()?);
        let median = f64::midpoint(sorted[(sorted.len() - 1) / 2], sorted[sorted.len() / 2]);
        Some(Self { median, min, max })
    }
}

pub fn median(values: &[f64]) -> Option<f64> {
    Spread::of(values).map(|spread| spread.median)
}

/// The least value that `share` of the values do not exceed.
pub fn percentile(values: &[f64], share: f64) -> Option<f64> {
    let rank = (share * values.len() as f64).ceil() as usize;
    sorted(values).get(rank.saturating_sub(1)).copied()
}

/// Identical runs that fall into a slow and a fast group.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct TwoModes {
    pub slow: f64,
    pub slow_runs: usize,
    pub fast: f64,
    pub fast_runs: usize,
}

impl TwoModes {
    /// Looks for a gap that is wide in itself, and twice as wide as the group on either side.
    pub fn find(values: &[f64]) -> Option<Self> {
        let sorted = sorted(values);
        (LEAST_RUNS_IN_MODE..=sorted.len().checked_sub(LEAST_RUNS_IN_MODE)?).find_map(|split| {
            let (slow, fast) = (Spread::of(&sorted[..split])?, Spread::of(&sorted[split..])?);
            let gap = fast.min / slow.max;
            let widest_group = f64::max(slow.max / slow.min, fast.max / fast.min);
            (gap >= LEAST_MODE_GAP && gap >= widest_group.powi(2)).then_some(Self {
                slow: slow.median,
                slow_runs: split,
                fast: fast.median,
                fast_runs: sorted.len() - split,
            })
        })
    }
}

fn sorted(values: &[f64]) -> Vec<f64> {
    let mut sorted = values.to_vec();
    sorted.sort_by(f64::total_cmp);
    sorted
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_median_of_an_even_count_lies_between_the_middle_two() {
        let spread = Spread::of(&[4.0, 1.0, 9.0, 2.0]);
        assert_eq!(spread, Some(Spread { median: 3.0, min: 1.0, max: 9.0 }));
        assert_eq!(median(&[5.0, 1.0, 3.0]), Some(3.0));
        assert_eq!(median(&[]), None);
    }

    #[test]
    fn a_percentile_is_one_of_the_values() {
        let values: Vec<f64> = (1..=200).rev().map(f64::from).collect();
        assert_eq!(percentile(&values, 0.99), Some(198.0));
        assert_eq!(percentile(&[7.0], 0.99), Some(7.0));
        assert_eq!(percentile(&[], 0.99), None);
    }

    #[test]
    fn runs_reported_from_a_large_host_have_two_modes() {
        let modes = TwoModes::find(&[158_905.0, 157_192.0, 370_757.0, 162_594.0, 372_170.0]);
        let expected = TwoModes { slow: 158_905.0, slow_runs: 3, fast: 371_463.5, fast_runs: 2 };
        assert_eq!(modes, Some(expected));
    }

    #[test]
    fn noise_an_outlier_and_an_even_smear_are_one_mode() {
        for runs in [
            &[100.0, 101.0, 114.0, 115.0][..],
            &[100.0, 101.0, 99.0, 102.0, 40.0],
            &[100.0, 140.0, 196.0, 274.0, 384.0],
            &[100.0, 300.0],
            &[],
        ] {
            assert_eq!(TwoModes::find(runs), None, "{runs:?}");
        }
    }
}
