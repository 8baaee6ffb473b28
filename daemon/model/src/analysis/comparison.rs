//! Two sweeps side by side.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

use super::ratio::{CONFIDENCE, Ratio, Verdict};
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
    pub rows: Vec<ComparedPoint>,
    pub differences: Vec<Difference>,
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
        let ratio_of = match design {
            Design::Separate => Ratio::of_groups,
            Design::Alternating => Ratio::of_pairs,
        };
        let compare = |a: &Point, b: &Point| {
            let ratio = ratio_of(&a.tps(), &b.tps(), pairs.len())?;
            Some(ComparedPoint {
                clients: a.clients,
                before_route: a.route,
                after_route: b.route,
                before_tps: median(&a.tps())?,
                after_tps: median(&b.tps())?,
                ratio,
                verdict: ratio.verdict(threshold),
            })
        };
        let rows = pairs
            .iter()
            .map(|(a, b)| compare(a, b).ok_or(Incomparable::TooFewRuns(a.clients)))
            .collect::<Result<Vec<_>, _>>()?;
        let verdict = [Verdict::Regression, Verdict::Improvement]
            .into_iter()
            .find(|verdict| rows.iter().any(|row| row.verdict == *verdict))
            .unwrap_or(Verdict::NoDifference);
        let differences = differences(&facts(before), &facts(after));
        Ok(Self { design, confidence: CONFIDENCE, verdict, rows, differences })
    }
}

pub(super) fn matching_points<'a>(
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
