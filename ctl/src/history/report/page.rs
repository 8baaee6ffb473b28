//! The report's page.

use numasteer_controllers::watch::report::SESSIONS;
use numasteer_model::history::{ClusterFigures, Event, EventKind, Mean};
use numasteer_model::status::Status;
use numasteer_model::text::{cpus, percent};
use numasteer_model::watch::duration;
use numasteer_model::{Bytes, ClusterName};

use super::columns::{Columns, Series};
use super::incidents;
use super::time_axis::time_axis;
use crate::history::time;
use crate::history::why::Listed;
use crate::live::history::effect;
use crate::live::wording::REMOTE_CAVEAT;
use crate::page::chart::{Chart, Line, YAxis, number};
use crate::page::{self, COLOURS, Colour, GREY, PINK, table, text};

const PEAK: Colour = Colour(0xb5, 0xd6, 0xea);
const HEIGHT: u32 = 200;
const MOST_LISTED: usize = 200;
/// A longer list is folded.
const MOST_SHOWN: usize = 12;
const MEGABYTE: f64 = (1 << 20) as f64;

pub struct Report {
    pub columns: Columns,
    pub events: Vec<Event>,
    pub incidents: Vec<Listed>,
    /// Whether the host has one node and one cache.
    pub is_uniform: bool,
    pub is_damaged: bool,
}

pub fn page(report: &Report) -> anyhow::Result<String> {
    let Report { columns, events, incidents, is_uniform, is_damaged } = report;
    let Columns { within, gaps, clusters, width, host } = columns;
    let sections = clusters.iter().enumerate().map(|(number, (name, series))| {
        let title = format!(r#"<h2 id="c{number}">{}</h2>"#, page::name(name.as_str()));
        let its = events.iter().filter(|event| event.cluster.as_ref() == Some(name));
        Ok(title
            + &incidents::sessions(&series.whole.totals, within.seconds())
            + &plots(report, Some(name), series)?
            + &listed("Decisions and changes", its))
    });
    let sections = sections.collect::<anyhow::Result<String>>()?;
    let of_host = host.as_ref().map(|series| plots(report, None, series));
    let of_host = of_host.transpose()?.unwrap_or_default();
    let x = time_axis(columns, [].into_iter(), incidents.iter().map(|it| &it.incident));
    let stacked = incidents::stacked(columns, &x, &Vec::from_iter(clusters.values()))?;
    let caveat =
        if *is_uniform { String::new() } else { format!("The remote share {REMOTE_CAVEAT}.") };
    let is_plotted = |name: &ClusterName| clusters.contains_key(name);
    let rest = events.iter().filter(|event| !event.cluster.as_ref().is_some_and(is_plotted));
    let gaps = gaps
        .iter()
        .map(|gap| [unbroken(gap.since), unbroken(gap.until), time::length(gap.seconds())]);
    let gaps = folded("Gaps", ["FROM", "TO", "NOTHING RECORDED FOR"], gaps);
    let damage = if *is_damaged { " Damaged records were left out, and show as gaps." } else { "" };
    let [since, until] = [within.since, within.until].map(time::shown);
    let body = format!(
        r#"<h1>PostgreSQL on {host}</h1>
<p class="quiet">{since} to {until}. Each point is the mean of {width}, or of a longer record.
{caveat}{damage}</p>
{incidents}{stacked}
{summary}
<p><span class="key decision">▼ a decision</span><span class="key change">▼ a change of policy, host or engine</span>{incident_key}{gap_key}<span class="key quiet">Point at a mark to read it.</span></p>
{sections}<h2>The host</h2>{of_host}{rest}{gaps}"#,
        host = page::name(&nix::unistd::gethostname().unwrap_or_default().to_string_lossy()),
        width = time::length(*width),
        incidents = incidents::list(incidents, clusters.len() > 1),
        incident_key = page::area_key(PINK, "an incident"),
        summary = summary(report),
        gap_key = page::area_key(GREY, "nothing recorded"),
        rest = listed("Changes", rest),
    );
    Ok(page::document(&format!("numasteer: {since} to {until}"), &body))
}

fn size(bytes: f64) -> String {
    Bytes(bytes.round() as u64).human()
}

fn unbroken(unix_time: u64) -> String {
    format!(r#"<span class="time">{}</span>"#, time::shown(unix_time))
}

fn summary(Report { columns, events, incidents, is_uniform, .. }: &Report) -> String {
    if columns.clusters.is_empty() {
        return "<p>No cluster was observed in this time.</p>".into();
    }
    let figure =
        |value: Option<f64>, show: fn(f64) -> String| value.map_or("unavailable".into(), show);
    let rows = columns.clusters.iter().enumerate().map(|(number, (name, Series { whole, .. }))| {
        let decisions = events.iter().filter(|event| event.decision.is_some());
        [
            format!(r##"<a href="#c{number}">{}</a>"##, page::name(name.as_str())),
            figure(whole.running.mean(), cpus),
            figure(whole.running.peak(), cpus),
            figure(whole.waiting.mean(), cpus),
            incidents.iter().filter(|it| it.cluster.as_ref() == Some(name)).count().to_string(),
            decisions.filter(|event| event.cluster.as_ref() == Some(name)).count().to_string(),
            figure(whole.remote_share.mean(), percent),
            figure(whole.moved.total(), size),
        ]
    });
    let headings = [
        "CLUSTER",
        ">CPUS RUNNING",
        ">AT MOST",
        ">CPUS WAITING",
        ">INCIDENTS",
        ">DECISIONS",
        ">REMOTE",
        ">MOVED",
    ];
    fn without_placement<T>([rest @ .., _remote, _moved]: [T; 8]) -> [T; 6] {
        rest
    }
    match is_uniform {
        true => table(without_placement(headings), rows.map(without_placement)),
        false => table(headings, rows),
    }
}

/// One cluster's, or without a name the host's.
fn plots(report: &Report, name: Option<&ClusterName>, series: &Series) -> anyhow::Result<String> {
    let Report { columns, events, incidents, is_uniform, .. } = report;
    let is_marked = |event: &&Event| {
        event.kind != EventKind::Daemon
            && event.cluster.as_ref().is_none_or(|its| Some(its) == name)
    };
    let its = incidents.iter().filter(|it| it.cluster.as_ref() == name).map(|it| &it.incident);
    let x = time_axis(columns, events.iter().filter(is_marked), its);
    let line = |name: &str, colour, read: &dyn Fn(&ClusterFigures) -> Option<f64>| Line {
        name: name.into(),
        colour,
        runs: columns.runs(&Vec::from_iter(series.columns.iter().map(read))),
        spreads: Vec::new(),
    };
    let only = |read: &dyn Fn(&ClusterFigures) -> Option<f64>| vec![line("", COLOURS[0], read)];
    // The busiest, since the colours run out.
    let mut classes: Vec<_> = series.whole.classes.iter().collect();
    let demand = |loads: &[Mean; 2]| loads.iter().filter_map(|it| it.total()).sum::<f64>();
    classes.sort_by(|(_, a), (_, b)| demand(b).total_cmp(&demand(a)));
    let of_classes = |at: usize| {
        let one = |((name, _), colour): (&(&String, _), _)| {
            line(name, colour, &|it| it.classes.get(*name)?[at].mean())
        };
        classes.iter().zip(COLOURS).map(one).collect()
    };
    let which = if classes.len() > COLOURS.len() { "The busiest classes" } else { "Classes" };
    let load = vec![
        line("highest running", PEAK, &|it| it.running.peak()),
        line("running", COLOURS[0], &|it| it.running.mean()),
        line("waiting for a CPU", COLOURS[1], &|it| it.waiting.mean()),
    ];
    let plain = |least_top| YAxis::FromZero { least_top, label: number };
    let mut plots = vec![
        ("Load, in CPUs".to_owned(), load, plain(0.1)),
        ("Transactions a second".into(), only(&|it| it.tps.mean()), plain(1.0)),
    ];
    if !is_uniform {
        let shares = YAxis::FromZero { least_top: 0.25, label: percent };
        plots.push(("Remote share".into(), only(&|it| it.remote_share.mean()), shares));
        let moves = only(&|it| Some(it.moved.mean()? / MEGABYTE));
        plots.push(("Moves, in MB a second".into(), moves, plain(0.1)));
    }
    plots.retain(|_| name.is_some());
    if !classes.is_empty() {
        plots.push((format!("{which}: CPUs running"), of_classes(0), plain(0.1)));
        plots.push((format!("{which}: CPUs waiting"), of_classes(1), plain(0.1)));
    }
    if series.whole.lag_seconds.peak().is_some() {
        plots.push((
            "Longest lag, in seconds".into(),
            only(&|it| it.lag_seconds.peak()),
            plain(1.0),
        ));
    }
    let declared = numasteer_controllers::series(&Status::default());
    for declared in declared.into_iter().filter(|it| it.name != SESSIONS) {
        let Some((title, lines)) = declared.plot.zip(series.whole.series.get(declared.name)) else {
            continue;
        };
        let one = |(label, colour): (&String, _)| {
            line(label, colour, &|it| it.series.get(declared.name)?.get(label)?.mean())
        };
        let axis = match declared.name.rsplit('_').next() {
            Some("ratio") => YAxis::FromZero { least_top: 1.0, label: percent },
            Some("bytes") => YAxis::FromZero { least_top: MEGABYTE, label: size },
            Some("seconds") => YAxis::FromZero { least_top: 0.001, label: duration },
            _ => plain(1.0),
        };
        plots.push((title.into(), lines.keys().zip(COLOURS).map(one).collect(), axis));
    }
    let section = |(title, mut lines, y): (String, Vec<Line>, YAxis)| {
        const NONE: &str =
            r#"<p class="quiet">Unavailable throughout; <code>status --at</code> says why.</p>"#;
        lines.retain(|line| !line.runs.is_empty());
        let chart = Chart { height: HEIGHT, x: &x, y, lines };
        Ok((title, if chart.lines.is_empty() { NONE.into() } else { chart.html()? }))
    };
    // That of the only cluster is at the top of the page.
    let own = if columns.clusters.len() > 1 { &[series][..] } else { &[] };
    Ok(incidents::stacked(columns, &x, own)?
        + &page::side_by_side(plots.into_iter().map(section).collect::<anyhow::Result<Vec<_>>>()?))
}

fn listed<'a>(title: &str, events: impl Iterator<Item = &'a Event>) -> String {
    let events: Vec<&Event> = events.collect();
    let row = |event: &&Event| {
        let decision = event.decision.as_ref();
        let undone = if decision.is_some_and(|it| it.undone) { " (undone)" } else { "" };
        let why =
            decision.map(|it| format!(r#"<br><span class="quiet">{}</span>"#, text(&it.reason)));
        [
            unbroken(event.unix_time),
            page::name(&event.text) + undone + &why.unwrap_or_default(),
            decision.map(effect).unwrap_or_default(),
        ]
    };
    let effects = if events.iter().any(|it| it.decision.is_some()) { "EFFECT" } else { "" };
    folded(title, ["TIME", "WHAT", effects], events.iter().map(row))
}

/// Nothing if there is no row.
fn folded(
    title: &str,
    headings: [&str; 3],
    rows: impl ExactSizeIterator<Item = [String; 3]>,
) -> String {
    let count = rows.len();
    let (state, note) = match count {
        0 => return String::new(),
        1..=MOST_SHOWN => ("open", String::new()),
        _ if count <= MOST_LISTED => ("", String::new()),
        _ => (
            "",
            format!("; the last {MOST_LISTED} are here, and all in <code>history --since</code>"),
        ),
    };
    let table = table(headings, rows.skip(count.saturating_sub(MOST_LISTED)));
    format!("<details {state}><summary><b>{title}</b> ({count}{note})</summary>{table}</details>")
}
