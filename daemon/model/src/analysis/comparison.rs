//! Two sweeps side by side.

use std::collections::{BTreeMap, BTreeSet};
use std::ptr;

use serde::Serialize;

use super::criterion::Criterion;
use super::ratio::{CONFIDENCE, LogRatio, Ratio, Verdict};
use super::runs::median;
use super::sweep::{Point, Route, Sweep};

/// How the two sweeps' runs relate.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Design {
    /// Taken at different times. Points meet those of the same route and client count.
    Separate,
    /// Taken in turns, one route each: run `n` of one side belongs with run `n` of the other.
    Alternating,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Comparison {
    pub design: Design,
    pub confidence: f64,
    /// A regression at any client count is a regression.
    pub verdict: Verdict,
    /// For `Inconclusive`: the runs a side that would settle every row, if any number would.
    pub runs_needed: Option<u32>,
    pub rows: Vec<ComparedPoint>,
    pub differences: Vec<Difference>,
    /// The smallest change, as a share, that "no difference" rules out.
    #[serde(skip)]
    pub ruled_out: f64,
    /// The points that only one side has, of which the verdict says nothing.
    #[serde(skip)]
    pub left_out: Vec<(Route, u32)>,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct ComparedPoint {
    pub clients: u32,
    pub before_route: Route,
    pub after_route: Route,
    pub before_tps: f64,
    pub after_tps: f64,
    pub ratio: Ratio,
    pub verdict: Verdict,
    pub runs_needed: Option<u32>,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Difference {
    pub key: String,
    pub before: Option<String>,
    pub after: Option<String>,
}

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Incomparable {
    #[error("the results are of different workloads or scripts ({0} and {1})")]
    Workloads(String, String),
    #[error("the results have no client count in common")]
    NoCommonPoint,
    #[error("at {0} clients an interval needs two runs on each side, all with some throughput")]
    TooFewRuns(u32),
}

impl Comparison {
    /// Changes within `threshold`, a share, count as no difference.
    pub fn of(
        before: &Sweep,
        after: &Sweep,
        design: Design,
        threshold: f64,
    ) -> Result<Self, Incomparable> {
        let (first, second) = (&before.workload, &after.workload);
        if (&first.name, &first.script) != (&second.name, &second.script) {
            return Err(Incomparable::Workloads(first.name.clone(), second.name.clone()));
        }
        let pairs = matching_points(before, after, design);
        if pairs.is_empty() {
            return Err(Incomparable::NoCommonPoint);
        }
        let criterion = Criterion { threshold, among: pairs.len() };
        // A sweep beside itself is one measurement: each run pairs with itself.
        let is_paired = design == Design::Alternating || before == after;
        let ratio_of = if is_paired { LogRatio::of_pairs } else { LogRatio::of_groups };
        let (mut rows, mut may_hide_a_loss) = (Vec::new(), false);
        for (a, b) in &pairs {
            let too_few = || Incomparable::TooFewRuns(a.clients);
            let ratio = ratio_of(&a.tps(), &b.tps()).ok_or_else(too_few)?;
            may_hide_a_loss |= !criterion.rules_out_a_loss(&ratio);
            rows.push(ComparedPoint {
                clients: a.clients,
                before_route: a.route,
                after_route: b.route,
                before_tps: median(&a.tps()).ok_or_else(too_few)?,
                after_tps: median(&b.tps()).ok_or_else(too_few)?,
                ratio: ratio.among(pairs.len()),
                verdict: criterion.verdict(&ratio),
                runs_needed: criterion.runs_needed(&ratio),
            });
        }
        let verdict = overall(&rows, may_hide_a_loss);
        let mut open = rows.iter().filter(|row| row.verdict == Verdict::Inconclusive);
        let most_runs = open.try_fold(0, |most, row| Some(row.runs_needed?.max(most)));
        let is_compared =
            |point: &Point| pairs.iter().any(|(a, b)| ptr::eq(*a, point) || ptr::eq(*b, point));
        let left_out = before.points.iter().chain(&after.points).filter(|it| !is_compared(it));
        Ok(Self {
            design,
            confidence: CONFIDENCE,
            verdict,
            runs_needed: most_runs.filter(|_| verdict == Verdict::Inconclusive),
            rows,
            differences: differences(&facts(before), &facts(after)),
            ruled_out: criterion.ruled_out(),
            left_out: left_out.map(|point| (point.route, point.clients)).collect(),
        })
    }
}

fn overall(rows: &[ComparedPoint], may_hide_a_loss: bool) -> Verdict {
    let any = |verdict| rows.iter().any(|row| row.verdict == verdict);
    if any(Verdict::Regression) {
        Verdict::Regression
    } else if any(Verdict::Improvement) && !may_hide_a_loss {
        Verdict::Improvement
    } else if any(Verdict::Inconclusive) {
        Verdict::Inconclusive
    } else {
        Verdict::NoDifference
    }
}

fn matching_points<'a>(
    before: &'a Sweep,
    after: &'a Sweep,
    design: Design,
) -> Vec<(&'a Point, &'a Point)> {
    let meet = |a: &Point, b: &Point| {
        a.clients == b.clients && (design == Design::Alternating || a.route == b.route)
    };
    let mut pairs: Vec<_> = (before.points.iter())
        .filter_map(|a| Some((a, after.points.iter().find(|b| meet(a, b))?)))
        .collect();
    pairs.sort_by_key(|(a, _)| (a.route, a.clients));
    pairs
}

fn facts(sweep: &Sweep) -> BTreeMap<String, String> {
    let mut facts = sweep.environment.facts();
    facts.insert("workload.protocol".into(), sweep.workload.protocol.clone());
    facts.insert("workload.scale".into(), sweep.workload.scale.to_string());
    facts.insert("workload.run_seconds".into(), sweep.workload.run_seconds.to_string());
    facts
}

fn differences(
    before: &BTreeMap<String, String>,
    after: &BTreeMap<String, String>,
) -> Vec<Difference> {
    let keys: BTreeSet<&String> = before.keys().chain(after.keys()).collect();
    keys.into_iter()
        .map(|key| Difference {
            key: key.clone(),
            before: before.get(key).cloned(),
            after: after.get(key).cloned(),
        })
        .filter(|difference| difference.before != difference.after)
        .collect()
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

    fn compared(before: &[&[f64]], after: &[&[f64]]) -> Comparison {
        let (before, after) = (sweep(1, before), sweep(2, after));
        Comparison::of(&before, &after, Design::Separate, 0.02).unwrap()
    }

    #[test]
    fn the_runs_that_are_asked_for_do_settle_it() {
        let tenth = [60.0, 150.0];
        let found = compared(&[WILD], &[&tenth]);
        assert_eq!(found.verdict, Verdict::Inconclusive);
        let pairs = found.runs_needed.unwrap().div_ceil(2) as usize;
        let longer = compared(&[&WILD.repeat(pairs)], &[&tenth.repeat(pairs)]);
        assert_eq!((longer.verdict, longer.runs_needed), (Verdict::Regression, None));
    }

    #[test]
    fn equal_means_are_no_difference_only_if_one_would_have_shown() {
        assert_eq!(compared(&[STEADY], &[STEADY]).verdict, Verdict::NoDifference);
        let noisy = compared(&[STEADY, WILD], &[STEADY, WILD]);
        assert!(noisy.verdict == Verdict::Inconclusive && noisy.runs_needed > Some(50));
        let hopeless: &[f64] = &[1.0, 10_000.0];
        assert_eq!(compared(&[hopeless], &[hopeless]).runs_needed, None);
    }

    #[test]
    fn a_row_that_may_hide_a_loss_holds_back_an_improvement_but_no_regression() {
        let faster: Vec<f64> = STEADY.iter().map(|tps| tps * 2.0).collect();
        assert_eq!(compared(&[STEADY, STEADY], &[&faster, STEADY]).verdict, Verdict::Improvement);
        assert_eq!(compared(&[STEADY, WILD], &[&faster, WILD]).verdict, Verdict::Inconclusive);
        assert_eq!(compared(&[&faster, WILD], &[STEADY, WILD]).verdict, Verdict::Regression);
    }
}
