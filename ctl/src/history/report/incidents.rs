//! The top of the report: the incidents, and where the sessions' time went.

use numasteer_controllers::watch::report::{self as watch, SESSIONS};
use numasteer_model::history::ClusterFigures;
use numasteer_model::incident::{Finding, Incident};
use numasteer_model::text::known;
use numasteer_model::watch::{Spent, Totals, amount};

use super::columns::{Columns, Series};
use crate::history::time;
use crate::history::why::Listed;
use crate::page::chart::{Chart, Line, XAxis, YAxis, number};
use crate::page::{self, Colour, table};

const HEIGHT: u32 = 260;
/// The rest are folded, up to the second number.
const MOST_SHOWN: usize = 6;
const MOST_LISTED: usize = 200;
const MOST_SESSIONS: usize = 8;

fn colour(spent: Spent) -> Colour {
    match spent {
        Spent::Running => Colour(0x00, 0x9e, 0x73),
        Spent::Queued => Colour(0xe6, 0x9f, 0x00),
        Spent::Throttled => Colour(0xf0, 0xe4, 0x42),
        Spent::Stolen => Colour(0x66, 0x44, 0x11),
        Spent::Reclaiming => Colour(0x33, 0x22, 0x88),
        Spent::Lock => Colour(0xd5, 0x5e, 0x00),
        Spent::Lwlock => Colour(0xcc, 0x79, 0xa7),
        Spent::Disk => Colour(0x00, 0x72, 0xb2),
        Spent::Other => Colour(0x55, 0x5c, 0x66),
        Spent::Client => Colour(0x9f, 0xd3, 0xf2),
    }
}

pub fn list(all: &[Listed], has_several_clusters: bool) -> String {
    let row = |Listed { cluster, incident }: &Listed| {
        let Incident { start, end, felt, finding, also } = incident;
        let cluster = cluster.as_ref().filter(|_| has_several_clusters);
        let cluster =
            cluster.map(|it| format!("<br>{}", page::name(it.as_str()))).unwrap_or_default();
        let (start, length) =
            (time::shown(*start), time::length(end.saturating_sub(*start).max(1)));
        let causes = [finding].into_iter().chain(also);
        [
            format!(
                r#"<span class="time">{start}</span><br><span class="quiet">for {length}</span>{cluster}"#
            ),
            causes.map(explanation).collect(),
            page::name(felt),
        ]
    };
    let rows =
        |some: &[Listed]| table(["INCIDENT", "CAUSE", "WHAT CLIENTS FELT"], some.iter().map(row));
    let (shown, rest) = all.split_at(MOST_SHOWN.min(all.len()));
    match rest.len() {
        _ if all.is_empty() => "<p>No incident was recorded in this time.</p>".into(),
        0 => rows(shown),
        count => format!(
            "{}<details><summary><b>Earlier incidents</b> ({count}; all are in <code>why --json</code>)</summary>{}</details>",
            rows(shown),
            rows(&rest[..count.min(MOST_LISTED)]),
        ),
    }
}

fn explanation(Finding { cause, summary, culprit, evidence, remedy }: &Finding) -> String {
    let keys = remedy.policy.iter().map(|(key, value)| {
        format!("<br><code>{}</code>", page::text(&format!("{key} = {value}")))
    });
    format!(
        r#"<details class="cause"><summary><b>{}</b> {}<br><span class="quiet">{}</span></summary>{}.<br>{}{}</details>"#,
        cause.name(),
        page::name(summary),
        page::name(&culprit.to_string()),
        page::name(&evidence.join("; ")),
        page::text(&remedy.text),
        String::from_iter(keys),
    )
}

/// The sum of these clusters. Nothing if none was watched.
pub fn stacked(columns: &Columns, x: &XAxis, clusters: &[&Series]) -> anyhow::Result<String> {
    let read =
        |it: &ClusterFigures, spent: Spent| it.series.get(SESSIONS)?.get(spent.name())?.mean();
    let count = clusters.first().map_or(0, |series| series.columns.len());
    let (mut tops, mut lines) = (vec![None; count], Vec::new());
    for spent in Spent::ALL {
        let mut was_spent = spent == Spent::Running;
        for (at, top) in tops.iter_mut().enumerate() {
            for value in clusters.iter().filter_map(|series| read(&series.columns[at], spent)) {
                *top = Some(top.unwrap_or(0.0) + value);
                was_spent |= value > 0.0;
            }
        }
        let (name, runs) = (spent.name().into(), columns.runs(&tops));
        lines.extend(was_spent.then(|| Line {
            name,
            colour: colour(spent),
            runs,
            spreads: Vec::new(),
        }));
    }
    if tops.iter().all(Option::is_none) {
        return Ok(String::new());
    }
    let chart =
        Chart { height: HEIGHT, x, y: YAxis::FromZero { least_top: 0.1, label: number }, lines };
    Ok(format!("<h3>Where the time went, in sessions</h3>{}", chart.stacked_html()?))
}

/// Nothing if no session was seen.
pub fn sessions(totals: &Totals, seconds: u64) -> String {
    let mut totals = totals.scaled(1.0 / seconds.max(1) as f64);
    totals.cut(MOST_SESSIONS);
    if totals.sessions.is_empty() {
        return String::new();
    }
    let rows = totals.sessions.iter();
    let rows = rows.map(|it| {
        [
            page::name(&it.name()),
            known(it.who.query_id, |id| id.to_string()),
            amount(it.time.total()),
            watch::time(&it.time),
        ]
    });
    let others = totals.ranked_others().into_iter().filter(|(_, cpus)| *cpus >= 0.005);
    let others: Vec<_> =
        others.map(|(name, cpus)| format!("{} {}", page::name(name), amount(cpus))).collect();
    let others = (!others.is_empty()).then(|| {
        format!(r#"<p class="quiet">Other processes, in CPUs: {}.</p>"#, others.join(", "))
    });
    table(["DATABASE/ROLE/APPLICATION", ">QUERY ID", ">SESSIONS", "SPENT"], rows)
        + &others.unwrap_or_default()
}
