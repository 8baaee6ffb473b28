//! A comparison's table and verdict.

use numasteer_model::analysis::comparison::{ComparedPoint, Comparison, Design};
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
    let mut text =
        format!("{table}\n{}\nVerdict: {}.", differences(comparison), word(comparison.verdict));
    if comparison.verdict == Verdict::NoDifference {
        text += " A change within the interval would not show; more runs narrow it.";
    } else if comparison.design == Design::Separate {
        text += " The sweeps ran at different times: other load on the host counts too.";
    }
    text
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
        Verdict::Regression => "regression",
    }
}
