//! From a ratio to a verdict. To have found no difference is not to have shown that there is none:
//! that takes runs which would have found one.

use super::ratio::{LogRatio, Verdict};

/// How sure "no difference" is that no change of `Criterion::ruled_out` hides in the noise.
pub const RULING_OUT_CONFIDENCE: f64 = 0.95;
/// How far past the threshold a change may be and still go unseen.
const RESOLUTION: f64 = 0.10;
/// Where more are needed, it is the host that must get quieter.
pub const MOST_RUNS: u32 = 1000;

pub(super) struct Criterion {
    /// Changes within this share count as no difference.
    pub threshold: f64,
    /// The number of ratios in the report.
    pub among: usize,
}

impl Criterion {
    /// The smallest change, as a share, that "no difference" rules out.
    pub fn ruled_out(&self) -> f64 {
        self.threshold + RESOLUTION
    }

    pub fn verdict(&self, ratio: &LogRatio) -> Verdict {
        ratio.among(self.among).shown_change(self.threshold).unwrap_or_else(|| {
            let (loss, gain) = largest_changes(ratio);
            if loss.max(gain) < self.ruled_out() {
                Verdict::NoDifference
            } else {
                Verdict::Inconclusive
            }
        })
    }

    /// For an inconclusive ratio: the runs a side that would settle it, unless over [`MOST_RUNS`].
    pub fn runs_needed(&self, ratio: &LogRatio) -> Option<u32> {
        let is_open = |ratio: &LogRatio| self.verdict(ratio) == Verdict::Inconclusive;
        let counts: Vec<u32> = is_open(ratio).then_some(2..=MOST_RUNS)?.collect();
        counts.get(counts.partition_point(|runs| is_open(&ratio.with_runs(*runs)))).copied()
    }

    pub fn rules_out_a_loss(&self, ratio: &LogRatio) -> bool {
        largest_changes(ratio).0 < self.ruled_out()
    }
}

/// The loss and the gain that cannot be ruled out, each as a share of the faster side. These are
/// two one-sided tests, and since every row must pass both, more rows need no wider bounds.
fn largest_changes(ratio: &LogRatio) -> (f64, f64) {
    let bounds = ratio.covering(2.0 * RULING_OUT_CONFIDENCE - 1.0);
    (1.0 - bounds.low, 1.0 - 1.0 / bounds.high)
}
