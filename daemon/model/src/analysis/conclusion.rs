//! What a comparison lets one say. To have found no difference is not to have shown that there is
//! none: that takes runs which would have found one.

use std::ptr;

use serde::Serialize;

use super::comparison::{Comparison, Design, Incomparable, matching_points};
use super::ratio::{LogRatio, Verdict};
use super::sweep::{Point, Route, Sweep};

/// How sure "no difference" is that no change of [`Conclusions::ruled_out`] hides in the noise.
pub const RULING_OUT_CONFIDENCE: f64 = 0.95;
/// How far past the threshold a change may be and still go unseen.
const RESOLUTION: f64 = 0.10;
/// Where more are needed, it is the host that must get quieter.
pub const MOST_RUNS: u32 = 1000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Conclusion {
    Improvement,
    NoDifference,
    Inconclusive,
    Regression,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Concluded {
    pub verdict: Conclusion,
    /// For `Inconclusive`: the runs a side that would settle it, unless over [`MOST_RUNS`].
    pub runs_needed: Option<u32>,
}

#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Conclusions {
    pub comparison: Comparison,
    pub overall: Concluded,
    /// One for each row of the comparison.
    pub rows: Vec<Concluded>,
    /// The smallest change, as a share, that "no difference" rules out.
    pub ruled_out: f64,
    /// The points that only one side has, of which the verdict says nothing.
    pub left_out: Vec<(Route, u32)>,
}

impl Conclusions {
    /// Changes within `threshold`, a share, count as no difference.
    pub fn of(
        before: &Sweep,
        after: &Sweep,
        design: Design,
        threshold: f64,
    ) -> Result<Self, Incomparable> {
        let comparison = Comparison::of(before, after, design, threshold)?;
        let bar = Bar { threshold, among: comparison.rows.len() };
        // A sweep beside itself is one measurement: each run pairs with itself.
        let paired = design == Design::Alternating || before == after;
        let ratio_of = if paired { LogRatio::of_pairs } else { LogRatio::of_groups };
        let ratio = |(a, b): &(&Point, &Point)| {
            ratio_of(&a.tps(), &b.tps()).ok_or(Incomparable::TooFewRuns(a.clients))
        };
        let points = matching_points(before, after, design);
        let ratios = points.iter().map(ratio).collect::<Result<Vec<_>, _>>()?;
        let rows: Vec<Concluded> = ratios.iter().map(|ratio| bar.conclude(ratio)).collect();

        let any = |verdict| rows.iter().any(|row| row.verdict == verdict);
        let verdict = if any(Conclusion::Regression) {
            Conclusion::Regression
        } else if any(Conclusion::Improvement) && ratios.iter().all(|it| bar.rules_out_a_loss(it)) {
            Conclusion::Improvement
        } else if any(Conclusion::Inconclusive) {
            Conclusion::Inconclusive
        } else {
            Conclusion::NoDifference
        };
        let mut open = rows.iter().filter(|row| row.verdict == Conclusion::Inconclusive);
        let most = open.try_fold(0, |most, row| Some(row.runs_needed?.max(most)));
        let runs_needed = most.filter(|_| verdict == Conclusion::Inconclusive);
        let overall = Concluded { verdict, runs_needed };
        let is_compared =
            |point: &Point| points.iter().any(|(a, b)| ptr::eq(*a, point) || ptr::eq(*b, point));
        let left_out = before.points.iter().chain(&after.points).filter(|it| !is_compared(it));
        let left_out = left_out.map(|point| (point.route, point.clients)).collect();
        Ok(Self { comparison, overall, rows, ruled_out: bar.ruled_out(), left_out })
    }
}

pub(super) struct Bar {
    pub threshold: f64,
    pub among: usize,
}

impl Bar {
    pub fn ruled_out(&self) -> f64 {
        self.threshold + RESOLUTION
    }

    pub fn conclude(&self, ratio: &LogRatio) -> Concluded {
        let verdict = self.verdict(ratio);
        let is_open =
            |runs: &u32| self.verdict(&ratio.with_runs(*runs)) == Conclusion::Inconclusive;
        let runs_needed = (verdict == Conclusion::Inconclusive).then(|| {
            let counts: Vec<u32> = (2..=MOST_RUNS).collect();
            counts.get(counts.partition_point(is_open)).copied()
        });
        Concluded { verdict, runs_needed: runs_needed.flatten() }
    }

    pub fn verdict(&self, ratio: &LogRatio) -> Conclusion {
        match ratio.among(self.among).verdict(self.threshold) {
            Verdict::Improvement => Conclusion::Improvement,
            Verdict::Regression => Conclusion::Regression,
            Verdict::NoDifference => match self.largest_changes(ratio) {
                (loss, gain) if loss.max(gain) < self.ruled_out() => Conclusion::NoDifference,
                _ => Conclusion::Inconclusive,
            },
        }
    }

    fn rules_out_a_loss(&self, ratio: &LogRatio) -> bool {
        self.largest_changes(ratio).0 < self.ruled_out()
    }

    /// The loss and the gain that cannot be ruled out, each as a share of the faster side. These
    /// are two one-sided tests, and since every row must pass both, more rows need no wider bounds.
    fn largest_changes(&self, ratio: &LogRatio) -> (f64, f64) {
        let bounds = ratio.covering(2.0 * RULING_OUT_CONFIDENCE - 1.0);
        (1.0 - bounds.low, 1.0 - 1.0 / bounds.high)
    }
}

#[cfg(test)]
mod tests {
    use super::super::sweep::{Environment, Run, Workload};
    use super::*;

    const STEADY: &[f64] = &[1000.0, 1010.0, 990.0, 1005.0];
    const WILD: &[f64] = &[600.0, 1500.0];

    fn sweep(unix_time: u64, points: &[&[f64]]) -> Sweep {
        let (name, protocol) = ("read-only".into(), "simple".into());
        let workload = Workload { name, script: None, protocol, scale: 1, run_seconds: 1 };
        let mut sweep = Sweep::new(unix_time, workload, Environment::default());
        for (clients, runs) in (1..).zip(points) {
            let runs = runs.iter().map(|&tps| Run { tps, p99_ms: None, failed: 0 });
            sweep.point_mut(Route::Direct, clients).runs.extend(runs);
        }
        sweep
    }

    fn overall(before: &[&[f64]], after: &[&[f64]]) -> Concluded {
        let (before, after) = (sweep(1, before), sweep(2, after));
        Conclusions::of(&before, &after, Design::Separate, 0.02).unwrap().overall
    }

    #[test]
    fn the_runs_that_are_asked_for_do_settle_it() {
        let tenth = [60.0, 150.0];
        let found = overall(&[WILD], &[&tenth]);
        assert_eq!(found.verdict, Conclusion::Inconclusive);
        let pairs = found.runs_needed.unwrap().div_ceil(2) as usize;
        let longer = overall(&[&WILD.repeat(pairs)], &[&tenth.repeat(pairs)]);
        assert_eq!(longer, Concluded { verdict: Conclusion::Regression, runs_needed: None });
    }

    #[test]
    fn equal_means_are_no_difference_only_if_one_would_have_shown() {
        assert_eq!(overall(&[STEADY], &[STEADY]).verdict, Conclusion::NoDifference);
        let noisy = overall(&[STEADY, WILD], &[STEADY, WILD]);
        assert!(noisy.verdict == Conclusion::Inconclusive && noisy.runs_needed > Some(50));
        let hopeless: &[f64] = &[1.0, 10_000.0];
        assert_eq!(overall(&[hopeless], &[hopeless]).runs_needed, None);
    }

    #[test]
    fn a_row_that_may_hide_a_loss_holds_back_an_improvement_but_no_regression() {
        let faster: Vec<f64> = STEADY.iter().map(|tps| tps * 2.0).collect();
        assert_eq!(overall(&[STEADY, STEADY], &[&faster, STEADY]).verdict, Conclusion::Improvement);
        assert_eq!(overall(&[STEADY, WILD], &[&faster, WILD]).verdict, Conclusion::Inconclusive);
        assert_eq!(overall(&[&faster, WILD], &[STEADY, WILD]).verdict, Conclusion::Regression);
    }
}
