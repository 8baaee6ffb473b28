//! Group commit: which values of `commit_delay` to try, and which one won.

use serde::Serialize;

use super::ratio::{Ratio, Verdict};
use super::runs::median;

/// PostgreSQL's own limit.
const LONGEST_DELAY_US: f64 = 100_000.0;
/// A delay adds latency to every commit, so a smaller gain is not worth having.
const LEAST_GAIN: f64 = 0.03;

/// The throughput of the runs at one `commit_delay`.
#[derive(Clone, Debug, PartialEq)]
pub struct DelayRuns {
    pub delay_us: u32,
    pub tps: Vec<f64>,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct DelayResult {
    pub commit_delay_us: u32,
    pub tps: Option<f64>,
    /// Against the server's present value; `None` for that value itself.
    pub ratio: Option<Ratio>,
    pub won: bool,
}

/// The present value first, then none, and a quarter, a half and the whole of one flush.
pub fn delays_to_try(present_us: u32, flush_us: f64) -> Vec<u32> {
    let mut delays = vec![present_us];
    for share in [0.0, 0.25, 0.5, 1.0] {
        let delay = (flush_us * share).round().min(LONGEST_DELAY_US) as u32;
        if !delays.contains(&delay) {
            delays.push(delay);
        }
    }
    delays
}

/// `tried` ran in turns, and the first is the server's present value. At most one result wins.
pub fn judge(tried: &[DelayRuns]) -> Vec<DelayResult> {
    let result = |(index, runs): (usize, &DelayRuns)| DelayResult {
        commit_delay_us: runs.delay_us,
        tps: median(&runs.tps),
        ratio: Ratio::of_pairs(&tried[0].tps, &runs.tps, tried.len() - 1).filter(|_| index > 0),
        won: false,
    };
    let mut results: Vec<DelayResult> = tried.iter().enumerate().map(result).collect();
    let best = (results.iter_mut())
        .filter_map(|result| Some((result.ratio?, result)))
        .filter(|(ratio, _)| ratio.shown_change(LEAST_GAIN) == Some(Verdict::Improvement))
        .max_by(|(a, _), (b, _)| a.estimate.total_cmp(&b.estimate));
    if let Some((_, result)) = best {
        result.won = true;
    }
    results
}

#[cfg(test)]
mod tests {
    use super::*;

    fn winner(tried: &[(u32, [f64; 4])]) -> Option<u32> {
        let tried: Vec<_> =
            tried.iter().map(|&(delay_us, tps)| DelayRuns { delay_us, tps: tps.into() }).collect();
        judge(&tried).iter().find(|result| result.won).map(|result| result.commit_delay_us)
    }

    #[test]
    fn delays_lie_around_half_a_flush_and_within_the_servers_range() {
        assert_eq!(delays_to_try(0, 2000.0), [0, 500, 1000, 2000]);
        assert_eq!(delays_to_try(500, 2000.0), [500, 0, 1000, 2000]);
        assert_eq!(delays_to_try(0, 300_000.0), [0, 75_000, 100_000]);
        assert_eq!(delays_to_try(0, 0.4), [0]);
    }

    #[test]
    fn the_best_sure_gain_wins_and_a_lucky_one_does_not() {
        let present = (0, [100.0, 104.0, 98.0, 101.0]);
        let lucky = (2000, [400.0, 90.0, 300.0, 95.0]);
        let (good, better) =
            ((500, [120.0, 125.0, 117.0, 122.0]), (1000, [150.0, 157.0, 146.0, 152.0]));
        assert_eq!(winner(&[present, good, better, lucky]), Some(1000));
        assert_eq!(winner(&[present, lucky]), None);
    }
}
