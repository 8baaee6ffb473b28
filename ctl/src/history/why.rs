//! `why`: the incidents in the stored history.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use numasteer_model::ClusterName;
use numasteer_model::history::Span;
use numasteer_model::incident::{Finding, Incident};
use numasteer_model::status::{ClusterStatus, EngineState};
use numasteer_model::text::{known, printable};
use numasteer_model::watch::{SessionTime, Totals, WatchStatus, amount};
use serde::Serialize;

use super::{Store, time};
use crate::output::{self, Table};
use crate::{CommonOptions, wrap};

const DAY: u64 = 86_400;
/// `--at` takes in this many seconds on each side.
const AROUND: u64 = 5;
/// `--json` has them all.
const MOST_SHOWN: usize = 20;
const MOST_SESSIONS: usize = 5;

#[derive(clap::Args)]
#[command(after_help = time::HELP)]
pub struct Args {
    /// Explain that moment, or that whole minute, and show whose time it was
    #[arg(long, value_name = "TIME", value_parser = time::parse, conflicts_with = "since")]
    at: Option<u64>,
    /// List the incidents from this time on [default: 24h]
    #[arg(long, value_name = "TIME", value_parser = time::parse)]
    since: Option<u64>,
    /// With --since: stop at this time
    #[arg(long, value_name = "TIME", value_parser = time::parse, requires = "since")]
    until: Option<u64>,
}

#[derive(Serialize)]
struct Answer {
    #[serde(flatten)]
    within: Span,
    /// The newest first; under `--at`, the nearest.
    incidents: Vec<Listed>,
    gaps: Vec<Span>,
    /// Running clusters whose sessions could not be seen at the end of that time, with the reason.
    unwatched: BTreeMap<ClusterName, String>,
    /// Under `--at`: sessions and CPUs on average.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    time: BTreeMap<ClusterName, Totals>,
}

#[derive(Serialize)]
pub struct Listed {
    pub cluster: Option<ClusterName>,
    #[serde(flatten)]
    pub incident: Incident,
}

/// The newest first.
pub fn incidents(store: &Store, within: Span) -> anyhow::Result<Vec<Listed>> {
    let events = store.incidents(within)?.into_iter();
    let all = events.filter_map(|it| Some(Listed { cluster: it.cluster, incident: it.incident? }));
    Ok(fold_parts(all.collect()))
}

/// Two controllers may tell of one trouble. The result has the newest first.
fn fold_parts(mut all: Vec<Listed>) -> Vec<Listed> {
    all.sort_by_key(|it| (it.incident.start, Reverse(it.incident.end)));
    let (mut folded, mut lasting) = (Vec::<Listed>::new(), Vec::<usize>::new());
    for next in all {
        lasting.retain(|at| folded[*at].incident.end >= next.incident.start);
        let is_whole = |at: &&usize| {
            folded[**at].cluster == next.cluster && next.incident.is_part_of(&folded[**at].incident)
        };
        if let Some(&at) = lasting.iter().find(is_whole) {
            let Incident { finding, also, .. } = next.incident;
            folded[at].incident.also.extend([finding].into_iter().chain(also));
        } else {
            lasting.push(folded.len());
            folded.push(next);
        }
    }
    folded.reverse();
    folded
}

pub fn run(args: &Args, options: &CommonOptions) -> anyhow::Result<()> {
    let mut within = match args.at {
        Some(at) => {
            let until = at + if at.is_multiple_of(60) { 60 } else { AROUND };
            Span { since: at.saturating_sub(AROUND), until: until.min(time::now().max(at)) }
        }
        None => time::between(args.since.unwrap_or(time::now().saturating_sub(DAY)), args.until)?,
    };
    let store = Store::open(options)?;
    let mut incidents = incidents(&store, within)?;
    let spans = store.reader.spans(within)?;
    // The time before the store began is no gap.
    if store.reader.before(within.since)?.is_none() {
        within.since = spans.iter().map(|it| it.since).min().unwrap_or(0).max(within.since);
    }
    let last = spans.iter().map(|span| span.until.min(within.until)).max();
    let last = last.and_then(|time| store.at(time).ok()).map(|it| it.status.clusters);
    let mut time = BTreeMap::new();
    if let Some(at) = args.at {
        let distance = |it: &Incident| it.start.saturating_sub(at) + at.saturating_sub(it.end);
        incidents.sort_by_key(|it| (distance(&it.incident), Reverse(it.incident.start)));
        time = whose_time(&store, within)?;
    }
    let answer = Answer {
        within,
        incidents,
        gaps: match spans.is_empty() {
            true => vec![within],
            false => numasteer_model::history::gaps(spans, within),
        },
        unwatched: last.iter().flatten().filter_map(unwatched).collect(),
        time,
    };
    store.warn_of_damage();
    Ok(output::show(options, &answer, render)?)
}

fn unwatched(cluster: &ClusterStatus) -> Option<(ClusterName, String)> {
    let why = WatchStatus::of(cluster)
        .map_or(Some("numasteerd did not watch them yet".into()), |it| it.reason);
    Some((cluster.name.clone(), why.filter(|_| cluster.engine.state == EngineState::Running)?))
}

/// Over the records that reach into that time.
fn whose_time(store: &Store, within: Span) -> anyhow::Result<BTreeMap<ClusterName, Totals>> {
    let (mut all, mut seconds) = (BTreeMap::<ClusterName, Totals>::new(), 0);
    store.reader.figures(within, |span, figures| {
        seconds += span.seconds();
        for (name, its) in figures.0.into_iter().filter(|(name, _)| store.is_about(name)) {
            *all.entry(name).or_default() += &its.totals;
        }
    })?;
    all.retain(|_, totals| !totals.is_empty());
    for totals in all.values_mut() {
        *totals = totals.scaled(1.0 / seconds.max(1) as f64);
        totals.cut(MOST_SESSIONS);
    }
    Ok(all)
}

fn line(label: &str, text: &str) -> String {
    if text.is_empty() { String::new() } else { wrap::beside(&format!("  {label:10}"), text, 80) }
}

/// Nothing for the one cluster of a policy that names none.
fn named(cluster: Option<&ClusterName>) -> String {
    let name = cluster.filter(|name| **name != ClusterName::default());
    name.map(|name| format!(" in {}", printable(name.as_str()))).unwrap_or_default()
}

fn render(Answer { within, incidents, gaps, unwatched, time }: &Answer) -> String {
    let mut parts: Vec<String> = incidents.iter().take(MOST_SHOWN).map(entry).collect();
    let [since, until] = [within.since, within.until].map(time::shown);
    let mut notes = match incidents.len() {
        0 if gaps[..] == [*within] => {
            return format!("Nothing was recorded from {since} to {until}.");
        }
        0 => format!("No incident from {since} to {until}.\n"),
        1..=MOST_SHOWN => String::new(),
        count => format!(
            "{} earlier ones are left out; see --json, or give --until.\n",
            count - MOST_SHOWN
        ),
    };
    if let Some(longest) = gaps.iter().max_by_key(|gap| gap.seconds()) {
        let all = time::length(gaps.iter().map(|gap| gap.seconds()).sum());
        let began = time::shown(longest.since);
        notes += &format!("Nothing was recorded for {all}; the longest gap began {began}.\n");
    }
    for (name, why) in unwatched {
        notes += &wrap::beside(
            "",
            &format!("Sessions{} were not watched: {why}.", named(Some(name))),
            80,
        );
    }
    parts.extend(Some(notes).filter(|notes| !notes.is_empty()));
    parts.extend(time.iter().map(|(name, totals)| sessions(name, totals)));
    parts.join("\n")
}

fn entry(Listed { cluster, incident }: &Listed) -> String {
    let Incident { start, end, felt, finding, also } = incident;
    let length = time::length(end.saturating_sub(*start).max(1));
    let mut text = format!("{}  for {length}{}\n", time::shown(*start), named(cluster.as_ref()));
    text += &line("Felt", felt);
    text += &explanation("Cause", finding);
    also.iter().fold(text, |text, finding| text + &explanation("Also", finding))
}

fn explanation(label: &str, finding: &Finding) -> String {
    let Finding { cause, summary, culprit, evidence, remedy } = finding;
    // A key stays on one line, to be copied.
    let keys = remedy.policy.iter().map(|(key, value)| {
        format!("  {:10}{}\n", "Policy", printable(&format!("{key} = {value}")))
    });
    line(label, &format!("{}: {summary}", cause.name()))
        + &line("Culprit", &culprit.to_string())
        + &line("Evidence", &evidence.join("; "))
        + &line("Remedy", &remedy.text)
        + &String::from_iter(keys)
}

fn sessions(cluster: &ClusterName, totals: &Totals) -> String {
    let whose = format!("SESSIONS{}", named(Some(cluster)));
    let mut table = Table::new([&whose, ">QUERY ID", ">BUSY", "MOSTLY"]);
    for session @ SessionTime { who, time } in &totals.sessions {
        let query_id = known(who.query_id, |id| id.to_string());
        let mostly = time.ranked().into_iter().take(2).map(|(spent, _)| spent.name());
        table.row([
            session.name(),
            query_id,
            amount(time.total()),
            Vec::from_iter(mostly).join(", "),
        ]);
    }
    let others =
        totals.ranked_others().into_iter().map(|(name, cpus)| format!("{name} {}", amount(cpus)));
    let others = Vec::from_iter(others).join(", ");
    let others = Some(others).filter(|it| !it.is_empty());
    let others = others.map(|it| wrap::beside("Other processes, in CPUs: ", &it, 80));
    table.to_string() + &others.unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use numasteer_model::incident::{Cause, Culprit, Remedy};

    use super::*;

    #[test]
    fn what_the_guard_does_to_an_incidents_culprit_is_told_within_it() {
        let listed = |(start, end, cause, pid)| {
            let culprit = Culprit { pid: Some(numasteer_model::Pid(pid)), ..Culprit::default() };
            let finding = Finding { cause, culprit, ..Finding::default() };
            Listed {
                cluster: None,
                incident: Incident { start, end, finding, ..Incident::default() },
            }
        };
        let all = [
            (14, 14, Cause::Memory, 7),
            (10, 20, Cause::Memory, 7),
            (15, 15, Cause::Memory, 8),
            (16, 19, Cause::Lock, 7),
            (30, 30, Cause::Memory, 7),
        ];
        let folded = fold_parts(all.map(listed).into());
        let folded = folded.iter().map(|it| (it.incident.start, it.incident.also.len()));
        assert_eq!(Vec::from_iter(folded), [(30, 0), (16, 0), (15, 0), (10, 1)]);
    }

    #[test]
    fn an_entry_has_each_cause_and_no_name_reaches_the_terminal_raw() {
        let finding = |cause| Finding {
            cause,
            summary: "it was slow".into(),
            culprit: Culprit { application: Some("a\x1b[2J\nb".into()), ..Culprit::default() },
            evidence: vec!["one".into(), "two".into()],
            remedy: Remedy::new("Wait.").with("memory.guard", "on"),
        };
        let also = vec![finding(Cause::Connections)];
        let incident = Incident {
            start: 5,
            end: 17,
            finding: finding(Cause::Lock),
            also,
            ..Incident::default()
        };
        let text = entry(&Listed { cluster: Some("shop".parse().unwrap()), incident });
        for wanted in [
            "for 12s in shop\n  Cause     lock: it",
            "Also      connections",
            "one; two",
            "memory.guard = on",
        ] {
            assert!(text.contains(wanted) && !text.contains('\x1b'), "no {wanted:?} in\n{text}");
        }
    }
}
