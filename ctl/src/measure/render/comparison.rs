//! A comparison's table and verdict.

use numasteer_model::analysis::comparison::{ComparedPoint, Comparison, Design};
use numasteer_model::analysis::criterion::{MOST_RUNS, RULING_OUT_CONFIDENCE};
use numasteer_model::analysis::ratio::Verdict;

use super::{figure, interval, percent};
use crate::output::Table;

pub fn text(comparison: &Comparison) -> String {
    let range = format!(">{} INTERVAL", percent(comparison.confidence));
    let mut table =
        Table::new([">CLIENTS", "ROUTE", ">BEFORE TPS", ">AFTER TPS", ">RATIO", &range, "VERDICT"]);
    for row in &comparison.rows {
        table.row([
            row.clients.to_string(),
            route(row),
            figure(row.before_tps),
            figure(row.after_tps),
            figure(row.ratio.estimate),
            interval(&row.ratio),
            word(row.verdict).into(),
        ]);
    }
    let verdict = word(comparison.verdict);
    let (left_out, differences) = (left_out(comparison), differences(comparison));
    format!("{table}{left_out}\n{differences}\nVerdict: {verdict}.{}", caveat(comparison))
}

fn left_out(comparison: &Comparison) -> String {
    let points = comparison.left_out.iter().map(|(route, clients)| format!("{clients} {route}"));
    match points.collect::<Vec<_>>().join(", ") {
        points if points.is_empty() => points,
        points => format!("Not compared, since only one side has them: {points}.\n"),
    }
}

fn caveat(comparison: &Comparison) -> String {
    const TOO_FEW: &str = " The runs are too few for how much they vary";
    match (comparison.verdict, comparison.runs_needed) {
        (Verdict::Inconclusive, Some(runs)) => {
            format!("{TOO_FEW}: it takes about {runs} runs a side (--runs {runs}).")
        }
        (Verdict::Inconclusive, None) => {
            format!(
                "{TOO_FEW}, and {MOST_RUNS} would be: use a longer --duration or a quieter host."
            )
        }
        (Verdict::NoDifference, _) if comparison.ruled_out < 1.0 => format!(
            " A change of {} or more is ruled out, with {} confidence.",
            percent(comparison.ruled_out),
            percent(RULING_OUT_CONFIDENCE)
        ),
        (Verdict::Improvement | Verdict::Regression, _)
            if comparison.design == Design::Separate =>
        {
            " The sweeps ran at different times: other load on the host counts too.".into()
        }
        _ => String::new(),
    }
}

fn differences(comparison: &Comparison) -> String {
    if comparison.differences.is_empty() {
        return "Nothing differed in the recorded environment.\n".into();
    }
    let mut table = Table::new(["WHAT DIFFERED", "BEFORE", "AFTER"]);
    for difference in &comparison.differences {
        let [before, after] =
            [&difference.before, &difference.after].map(|value| value.as_deref().unwrap_or("-"));
        table.row([&difference.key, before, after]);
    }
    table.to_string()
}

fn route(row: &ComparedPoint) -> String {
    match (row.before_route, row.after_route) {
        (before, after) if before == after => before.to_string(),
        (before, after) => format!("{before}, then {after}"),
    }
}

fn word(verdict: Verdict) -> &'static str {
    match verdict {
        Verdict::Improvement => "improvement",
        Verdict::NoDifference => "no difference",
        Verdict::Inconclusive => "inconclusive",
        Verdict::Regression => "regression",
    }
}
