//! How much faster one set of runs is than another, and how sure that is.
//!
//! Throughput varies by a share of itself, so the intervals are Student's, on logarithms.

use serde::Serialize;
use statrs::distribution::{ContinuousCDF, StudentsT};

/// The chance that all the intervals of one report hold their true ratios.
pub const CONFIDENCE: f64 = 0.99;

/// The second throughput over the first.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Ratio {
    pub estimate: f64,
    pub low: f64,
    pub high: f64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Improvement,
    NoDifference,
    Inconclusive,
    Regression,
}

impl Ratio {
    /// For runs taken in alternation, where drift hits both of a pair alike.
    ///
    /// `among` is the number of ratios in the report: each gets a wider interval, so that
    /// trying many does not make one look real. Needs two pairs, and throughputs above zero.
    pub fn of_pairs(first: &[f64], second: &[f64], among: usize) -> Option<Self> {
        Some(LogRatio::of_pairs(first, second)?.among(among))
    }

    /// A gain or a loss counts if the interval leaves out 1 and the estimate is over `threshold` off.
    /// `None` does not show that there is no difference: see `Criterion`.
    pub fn shown_change(&self, threshold: f64) -> Option<Verdict> {
        if self.low > 1.0 && self.estimate > 1.0 + threshold {
            Some(Verdict::Improvement)
        } else if self.high < 1.0 && self.estimate < 1.0 - threshold {
            Some(Verdict::Regression)
        } else {
            None
        }
    }
}

/// The logarithm of a ratio, with the scatter of the runs behind it.
pub(super) struct LogRatio {
    mean: f64,
    /// One for pairs, and one a side for groups.
    scatters: Vec<LogMean>,
}

impl LogRatio {
    pub fn of_pairs(first: &[f64], second: &[f64]) -> Option<Self> {
        let ratios: Vec<f64> = first.iter().zip(second).map(|(a, b)| b / a).collect();
        let logs = LogMean::of(&ratios)?;
        Some(Self { mean: logs.mean, scatters: vec![logs] })
    }

    /// For runs taken at different times: Welch's interval.
    pub fn of_groups(first: &[f64], second: &[f64]) -> Option<Self> {
        let (a, b) = (LogMean::of(first)?, LogMean::of(second)?);
        Some(Self { mean: b.mean - a.mean, scatters: vec![a, b] })
    }

    /// What this many runs a side would give, if they fell as these did.
    pub fn with_runs(&self, runs: u32) -> Self {
        let grown = |logs: &LogMean| {
            let freedom = logs.freedom.max(f64::from(runs) - 1.0);
            let variance = logs.variance * (logs.freedom + 1.0) / (freedom + 1.0);
            LogMean { mean: logs.mean, variance, freedom }
        };
        Self { mean: self.mean, scatters: self.scatters.iter().map(grown).collect() }
    }

    /// As one of `count` ratios in a report.
    pub fn among(&self, count: usize) -> Ratio {
        self.covering(1.0 - (1.0 - CONFIDENCE) / count.max(1) as f64)
    }

    pub fn covering(&self, coverage: f64) -> Ratio {
        let variance: f64 = self.scatters.iter().map(|logs| logs.variance).sum();
        let weights = self.scatters.iter().map(|logs| logs.variance.powi(2) / logs.freedom);
        let freedom = (variance.powi(2) / weights.sum::<f64>()).max(1.0);
        // Capped, since JSON has no infinity.
        let margin = (student_bound(coverage, freedom) * variance.sqrt()).min(20.0);
        let [estimate, low, high] = [0.0, -margin, margin].map(|off| (self.mean + off).exp());
        Ratio { estimate, low, high }
    }
}

/// The mean of some values' logarithms, and the variance of that mean.
struct LogMean {
    mean: f64,
    variance: f64,
    freedom: f64,
}

impl LogMean {
    fn of(values: &[f64]) -> Option<Self> {
        let count = values.len() as f64;
        let mean = values.iter().map(|value| value.ln()).sum::<f64>() / count;
        let squares: f64 = values.iter().map(|value| (value.ln() - mean).powi(2)).sum();
        let freedom = count - 1.0;
        (values.len() >= 2 && mean.is_finite()).then(|| Self {
            mean,
            variance: squares / freedom / count,
            freedom,
        })
    }
}

/// The `t` for which Student's distribution has `coverage` between `-t` and `t`.
fn student_bound(coverage: f64, freedom: f64) -> f64 {
    let student = StudentsT::new(0.0, 1.0, freedom);
    student.map_or(f64::MAX, |student| student.inverse_cdf((1.0 + coverage) / 2.0))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn of_groups(first: &[f64], second: &[f64]) -> Option<Ratio> {
        Some(LogRatio::of_groups(first, second)?.among(1))
    }

    #[test]
    fn bounds_match_the_printed_tables() {
        for (coverage, freedom, t) in [
            (0.95, 1.0, 12.706),
            (0.95, 10.0, 2.228),
            (0.99, 4.0, 4.604),
            (0.99, 120.0, 2.617),
            (0.999, 3.0, 12.924),
            (0.9, 1998.0, 1.646),
        ] {
            assert!((student_bound(coverage, freedom) - t).abs() < 0.002, "{coverage} {freedom}");
        }
    }

    #[test]
    fn losing_a_third_is_a_regression() {
        let (before, after) = ([300.0, 310.0, 295.0, 305.0], [200.0, 207.0, 196.0, 203.0]);
        let ratio = of_groups(&before, &after).unwrap();
        assert!(ratio.low < 0.666 && 0.666 < ratio.high && ratio.high < 0.72, "{ratio:?}");
        assert_eq!(ratio.shown_change(0.02), Some(Verdict::Regression));
        assert_eq!(
            of_groups(&after, &before).unwrap().shown_change(0.02),
            Some(Verdict::Improvement)
        );
    }

    #[test]
    fn pairing_sees_a_small_gain_through_drift() {
        let (first, second) = ([100.0, 150.0, 80.0, 120.0], [110.0, 166.0, 87.5, 132.0]);
        assert_eq!(of_groups(&first, &second).unwrap().shown_change(0.02), None);
        assert_eq!(
            Ratio::of_pairs(&first, &second, 1).unwrap().shown_change(0.02),
            Some(Verdict::Improvement)
        );
    }

    #[test]
    fn a_sure_but_tiny_change_is_no_difference() {
        let ratio = of_groups(&[100.0, 100.0], &[99.0, 99.0]).unwrap();
        assert_eq!(
            (ratio.shown_change(0.02), ratio.shown_change(0.0)),
            (None, Some(Verdict::Regression))
        );
    }

    #[test]
    fn one_run_or_no_throughput_gives_no_ratio() {
        assert_eq!(of_groups(&[1.0], &[1.0, 2.0]), None);
        assert_eq!(Ratio::of_pairs(&[1.0, 0.0], &[1.0, 2.0], 1), None);
    }

    #[test]
    fn noise_alone_is_called_a_difference_about_once_in_a_hundred() {
        let mut seed = 7_u64;
        let mut uniform = || {
            seed = seed.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
            (seed >> 11) as f64 / (1_u64 << 53) as f64
        };
        let mut runs = || [(); 5].map(|()| 850.0 + 150.0 * (uniform() + uniform()));
        let alarms = (0..500)
            .filter_map(|_| Ratio::of_pairs(&runs(), &runs(), 1))
            .filter(|ratio| ratio.shown_change(0.0).is_some())
            .count();
        assert!((1..=12).contains(&alarms), "{alarms} false alarms in 500");
    }
}
