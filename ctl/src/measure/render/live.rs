//! A live comparison as text.

use std::time::Duration;

use numasteer_model::analysis::criterion::MOST_RUNS;
use numasteer_model::analysis::live::{Measure, Row, Sessions, Verdict};
use numasteer_model::text::printable;

use super::super::live::Outcome;
use super::{UNAVAILABLE, figure, interval};
use crate::output::Table;

pub fn text(outcome: &Outcome) -> String {
    let Outcome { a, b, findings, seconds, stopped_early, notes, .. } = outcome;
    let early = stopped_early.iter().map(|why| format!("it stopped early: {why}"));
    let gaps = findings.measures.iter().filter(|_| findings.blocks > 0).filter_map(|row| {
        Some(format!("{} is {UNAVAILABLE}: {}", row.measure.name(), row.reason?))
    });
    let notes = early.chain(gaps).chain(notes.iter().cloned());
    let notes: String = notes.map(|note| format!("Note: {}.\n", printable(&note))).collect();
    format!(
        "A  {}\nB  {}\n{} blocks under the server's own load, in {}\n\n{}\n{}{notes}Verdict: {}. {}.{}",
        printable(a),
        printable(b),
        findings.blocks,
        time(*seconds),
        measures(&findings.measures),
        sessions(&findings.sessions),
        word(findings.verdict),
        capitalised(&findings.reason),
        advice(outcome),
    )
}

pub fn measures(rows: &[Row]) -> Table {
    let mut table = Table::new(["MEASURE", ">A", ">B", ">B/A", "INTERVAL", "VERDICT"]);
    for row in rows {
        let show = |value: Option<f64>| match (value, row.measure) {
            (_, Measure::CpuWaitFactor) => factor(value),
            (None, _) => "-".into(),
            (Some(value), Measure::Tps) => figure(value),
            (Some(ms), _) if ms < 1.0 => format!("{} µs", figure(1000.0 * ms)),
            (Some(ms), _) => format!("{} ms", figure(ms)),
        };
        table.row([
            row.measure.name().into(),
            show(row.a),
            show(row.b),
            row.ratio.map_or("-".into(), |ratio| figure(ratio.estimate)),
            row.ratio.as_ref().map_or("-".into(), interval),
            row.verdict.map_or(UNAVAILABLE, word).into(),
        ]);
    }
    table
}

/// Shows who pays for a gain, so one group alone needs none.
pub fn sessions(all: &[Sessions]) -> String {
    let mut table =
        Table::new(["DATABASE/ROLE/APPLICATION", ">CPUS A", ">CPUS B", ">WAITING A", ">WAITING B"]);
    for Sessions { identity: who, cpus, cpu_wait_factor, .. } in all {
        let names = [&who.database, &who.role, &who.application];
        let name = names.map(|name| name.as_deref().unwrap_or_default()).join("/");
        table.row([name].into_iter().chain(cpus.map(figure)).chain(cpu_wait_factor.map(factor)));
    }
    if all.len() > 1 { format!("{table}\n") } else { String::new() }
}

fn advice(Outcome { findings, runs_needed, seconds_needed, .. }: &Outcome) -> String {
    let is_measured = findings.measures.iter().any(|row| row.verdict.is_some());
    match runs_needed.zip(*seconds_needed) {
        Some((runs, seconds)) => {
            format!(" A verdict would take about {} (--runs {runs}).", time(seconds))
        }
        None if findings.verdict != Verdict::Inconclusive || !is_measured => String::new(),
        None if findings.is_trade_off() => " More time would not change that.".into(),
        None => format!(" {MOST_RUNS} would be too few: try a longer --duration, or another hour."),
    }
}

fn factor(value: Option<f64>) -> String {
    value.map_or("-".into(), |value| format!("{}×", figure(value)))
}

fn time(seconds: f64) -> String {
    let step = if seconds < 600.0 { 1 } else { 60 };
    let rounded = (seconds.round() as u64).next_multiple_of(step);
    humantime::format_duration(Duration::from_secs(rounded)).to_string()
}

fn capitalised(text: &str) -> String {
    text.chars().take(1).flat_map(char::to_uppercase).chain(text.chars().skip(1)).collect()
}

fn word(verdict: Verdict) -> &'static str {
    match verdict {
        Verdict::Better => "better",
        Verdict::Worse => "worse",
        Verdict::NoDifference => "no difference",
        Verdict::Inconclusive => "inconclusive",
    }
}
