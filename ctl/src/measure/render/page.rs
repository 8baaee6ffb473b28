//! A sweep as a page.

use std::time::{Duration, UNIX_EPOCH};

use numasteer_model::analysis::sweep::{Findings, Row, Sweep};
use numasteer_model::analysis::wait_class::WaitClass;

use super::sweep::{HEADINGS, cells, conclusions, culprits, title};
use super::{chart, percent};
use crate::page::{self, COLOURS, GREY, area_key, side_by_side, text, text_table};

pub const TITLE: &str = "PostgreSQL client sweep";
const LAST_SECOND_OF_9999: u64 = 253_402_300_799;

pub fn page(sweep: &Sweep) -> anyhow::Result<String> {
    let findings = sweep.findings();
    let time = UNIX_EPOCH + Duration::from_secs(sweep.unix_time.min(LAST_SECOND_OF_9999));
    let sentences = conclusions(sweep, &findings).into_iter();
    let clients = chart::clients_axis(&findings, sweep.environment.cores);
    let spread = r#"<span class="key quiet">median, slowest and fastest run</span>"#;
    let charts = side_by_side([
        ("Transactions a second".into(), chart::throughput(&findings, &clients)? + spread),
        ("99th percentile latency, ms".into(), chart::latency(&findings, &clients)?),
    ]);
    let runs = findings.iter().map(|found| {
        format!(
            "<h3>{}</h3>{}",
            title(found.route),
            text_table(HEADINGS, found.rows.iter().map(cells))
        )
    });
    let facts = sweep.environment.facts().into_iter().map(<[String; 2]>::from);
    let script = sweep.workload.script.as_ref().map(|script| {
        let lines: Vec<String> = script.replace('\t', "    ").lines().map(text).collect();
        format!("<h2>Script</h2><pre>{}</pre>", lines.join("\n"))
    });
    let body = format!(
        r#"<h1>{TITLE}</h1>
<p class="quiet">{workload}; measured by numasteer at {time}</p>
<ul class="findings">{sentences}</ul>
{charts}{waits}{remedies}
<h2>Figures</h2>{runs}{script}
<h2>Environment</h2>{facts}"#,
        workload = text(&sweep.workload.to_string()),
        time = humantime::format_rfc3339_seconds(time),
        sentences = sentences.map(|it| format!("<li>{}</li>", text(&it))).collect::<String>(),
        waits = wait_bars(&findings),
        remedies = remedies(&findings).unwrap_or_default(),
        runs = runs.collect::<String>(),
        script = script.unwrap_or_default(),
        facts = text_table(["FACT", "VALUE"], facts),
    );
    Ok(page::document(&format!("{TITLE}: {}", sweep.workload), &body))
}

fn wait_bars(findings: &[Findings]) -> String {
    let classes = classes_by_size(findings);
    let coloured = || classes.iter().zip(COLOURS.into_iter().chain(std::iter::repeat(GREY)));
    let bar = |row: &Row| {
        let parts = coloured().filter_map(|(class, colour)| {
            let wait = row.waits.iter().find(|wait| wait.class == *class)?;
            let (width, colour) = (wait.share * 1000.0, page::css(colour));
            let label = text(&format!("{} {}", wait.name, percent(wait.share)));
            Some(format!(
                r#"<i style="flex-grow:{width:.0};background:{colour}" title="{label}"></i>"#
            ))
        });
        format!(r#"<div class="bar"><b>{}</b>{}</div>"#, row.clients, parts.collect::<String>())
    };
    let keys = coloured().take(COLOURS.len()).map(|(class, colour)| area_key(colour, class.name()));
    let rest = (classes.len() > COLOURS.len()).then(|| area_key(GREY, "the rest"));
    let routes =
        findings.iter().map(|it| (title(it.route).into(), it.rows.iter().map(bar).collect()));
    format!(
        "<h2>What busy sessions were doing, by client count</h2><p>{}</p>{}",
        keys.chain(rest).collect::<String>(),
        side_by_side(routes)
    )
}

fn classes_by_size(findings: &[Findings]) -> Vec<WaitClass> {
    let mut totals = std::collections::BTreeMap::<WaitClass, f64>::new();
    for wait in findings.iter().flat_map(|found| &found.rows).flat_map(|row| &row.waits) {
        *totals.entry(wait.class).or_default() += wait.share;
    }
    let mut classes: Vec<WaitClass> = totals.keys().copied().collect();
    classes.sort_by(|a, b| totals[b].total_cmp(&totals[a]));
    classes
}

fn remedies(findings: &[Findings]) -> Option<String> {
    let (heading, waits) = culprits(findings)?;
    let rows = waits.iter().map(|wait| {
        [wait.name.into(), percent(wait.share), wait.events.join(", "), wait.remedy.into()]
    });
    Some(format!(
        "<h2>{heading}</h2>{}",
        text_table(["WAIT", ">SHARE", "EVENTS", "USUAL REMEDY"], rows)
    ))
}
