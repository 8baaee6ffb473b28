//! A sweep as one HTML page that needs no other file, script or network.

use std::time::{Duration, UNIX_EPOCH};

use numasteer_model::analysis::sweep::{Findings, Sweep};
use numasteer_model::analysis::wait_class::WaitClass;
use numasteer_model::text::printable;

use super::sweep::{HEADINGS, cells, conclusions, culprits, title};
use super::{chart, percent};

/// Told apart with any colour vision. Waits past the last of these share it.
const WAIT_COLOURS: [&str; 8] =
    ["#332288", "#44aa99", "#ddcc77", "#cc6677", "#88ccee", "#117733", "#aa4499", "#bbbbbb"];
const LAST_SECOND_OF_9999: u64 = 253_402_300_799;

pub fn page(sweep: &Sweep) -> anyhow::Result<String> {
    let findings = sweep.findings();
    let time = UNIX_EPOCH + Duration::from_secs(sweep.unix_time.min(LAST_SECOND_OF_9999));
    let sentences = conclusions(sweep, &findings).into_iter();
    let routes: String = (findings.iter())
        .map(|found| {
            let plotters::style::RGBColor(red, green, blue) = chart::colour(found.route);
            key(&format!("rgb({red},{green},{blue})"), title(found.route))
        })
        .collect();
    let runs = findings.iter().map(|found| {
        format!("<h3>{}</h3>{}", title(found.route), table(&HEADINGS, found.rows.iter().map(cells)))
    });
    let facts = sweep.environment.facts().into_iter().map(<[String; 2]>::from);
    let script = sweep.workload.script.as_ref().map(|script| {
        let lines: Vec<String> = script.lines().map(escaped).collect();
        format!("<h2>Script</h2><pre>{}</pre>", lines.join("\n"))
    });
    Ok(format!(
        r#"<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>PostgreSQL client sweep: {workload}</title>
<style>{style}</style>
<h1>PostgreSQL client sweep</h1>
<p class="quiet">{workload}; measured by numasteer at {time}</p>
<ul class="findings">{sentences}</ul>
<div class="side-by-side">
<section><h2>Transactions a second</h2>{routes}<span class="quiet">median, slowest and fastest run</span>{throughput}</section>
<section><h2>99th percentile latency, ms</h2>{routes}{latency}</section>
</div>
{waits}{remedies}
<h2>Figures</h2>{runs}{script}
<h2>Environment</h2>{facts}
</html>
"#,
        workload = escaped(&sweep.workload.to_string()),
        style = include_str!("page.css"),
        time = humantime::format_rfc3339_seconds(time),
        sentences = sentences.map(|it| format!("<li>{}</li>", escaped(&it))).collect::<String>(),
        throughput = chart::throughput(&findings, sweep.environment.cores)?,
        latency = chart::latency(&findings, sweep.environment.cores)?,
        waits = wait_bars(&findings),
        remedies = remedies(&findings).unwrap_or_default(),
        runs = runs.collect::<String>(),
        script = script.unwrap_or_default(),
        facts = table(&["FACT", "VALUE"], facts),
    ))
}

fn wait_bars(findings: &[Findings]) -> String {
    let classes = classes_by_size(findings);
    let last = WAIT_COLOURS.len() - 1;
    let colour =
        |class| WAIT_COLOURS[classes.iter().take(last).position(|it| *it == class).unwrap_or(last)];
    let mut html = String::from("<h2>What busy sessions were doing, by client count</h2><p>");
    html.extend(classes.iter().take(last).map(|&class| key(colour(class), class.name())));
    html.extend((classes.len() > last).then(|| key(WAIT_COLOURS[last], "the rest")));
    html += r#"</p><div class="side-by-side">"#;
    for found in findings {
        html += &format!("<section><h3>{}</h3>", title(found.route));
        for row in &found.rows {
            html += &format!(r#"<div class="bar"><b>{}</b>"#, row.clients);
            let in_order =
                classes.iter().filter_map(|it| row.waits.iter().find(|wait| wait.class == *it));
            html.extend(in_order.map(|wait| {
                let (width, colour) = (wait.share * 1000.0, colour(wait.class));
                let label = escaped(&format!("{} {}", wait.name, percent(wait.share)));
                format!(
                    r#"<i style="flex-grow:{width:.0};background:{colour}" title="{label}"></i>"#
                )
            }));
            html += "</div>";
        }
        html += "</section>";
    }
    html + "</div>"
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
        table(&["WAIT", ">SHARE", "EVENTS", "USUAL REMEDY"], rows)
    ))
}

fn key(colour: &str, name: &str) -> String {
    format!(r#"<span class="key"><i style="background:{colour}"></i>{name}</span> "#)
}

/// A heading that starts with `>` is over figures.
fn table<const N: usize>(headings: &[&str; N], rows: impl Iterator<Item = [String; N]>) -> String {
    let line = |tag: &str, cells: [String; N]| {
        let cells = cells.iter().zip(headings).map(|(cell, heading)| {
            let class = if heading.starts_with('>') { r#" class="figure""# } else { "" };
            format!("<{tag}{class}>{}</{tag}>", escaped(cell))
        });
        format!("<tr>{}</tr>\n", cells.collect::<String>())
    };
    let head = line("th", headings.map(|heading| heading.trim_start_matches('>').into()));
    let body: String = rows.map(|row| line("td", row)).collect();
    format!(r#"<div class="scrolls"><table>{head}{body}</table></div>"#)
}

fn escaped(text: &str) -> String {
    let entities = [("&", "&amp;"), ("<", "&lt;"), (">", "&gt;"), ("\"", "&quot;")];
    let text = printable(&text.replace('\t', "    "));
    entities.iter().fold(text, |text, (from, to)| text.replace(from, to))
}
