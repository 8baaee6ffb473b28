//! A sweep's table, and its conclusions in words.

use numasteer_model::analysis::sweep::{Findings, Route, Row, Sweep};
use numasteer_model::analysis::wait_class::WaitClass;
use numasteer_model::analysis::waits::RankedWait;
use numasteer_model::text::printable;

use super::{UNAVAILABLE, clients, figure, percent};
use crate::output::Table;

/// A heading that starts with `>` is over figures.
pub const HEADINGS: [&str; 6] =
    [">CLIENTS", ">TPS", ">MIN to MAX", ">SCALING", ">P99 MS", "TOP WAITS"];

/// Smaller waits are not worth a remedy.
const LEAST_SHARE: f64 = 0.03;

pub fn text(sweep: &Sweep, findings: &[Findings]) -> String {
    let mut text = printable(&sweep.workload.to_string()) + "\n";
    for found in findings {
        let mut table = Table::new(HEADINGS);
        found.rows.iter().for_each(|row| table.row(cells(row)));
        text += &format!("\n{}\n{table}", title(found.route));
    }
    text += "\n";
    for sentence in conclusions(sweep, findings) {
        text += &(printable(&sentence) + "\n");
    }
    if let Some((heading, waits)) = culprits(findings) {
        text += &format!("\n{heading}:\n");
        for wait in waits {
            text += &format!("  {:>4} {}: {}\n", percent(wait.share), wait.name, wait.remedy);
        }
    }
    text
}

pub fn title(route: Route) -> &'static str {
    match route {
        Route::Direct => "Direct",
        Route::Pooled => "Pooled",
    }
}

pub fn cells(row: &Row) -> [String; 6] {
    let top = row.waits.iter().take(2).map(|wait| format!("{} {}", wait.name, percent(wait.share)));
    [
        row.clients.to_string(),
        figure(row.tps.median),
        format!("{} to {}", figure(row.tps.min), figure(row.tps.max)),
        row.scaling.map_or("-".into(), |factor| format!("{}×", figure(factor))),
        row.p99_ms.map_or(UNAVAILABLE.into(), figure),
        top.collect::<Vec<_>>().join(", "),
    ]
}

pub fn conclusions(sweep: &Sweep, findings: &[Findings]) -> Vec<String> {
    let mut sentences = Vec::new();
    for found in findings {
        let route = title(found.route);
        sentences.push(format!("{route}: {}", shape(found, sweep.environment.cores)));
        for row in &found.rows {
            let at = format!("{route}, {}", clients(row.clients));
            sentences.extend(row.two_modes.map(|modes| {
                format!(
                    "{at}: two modes, {} runs near {} tps and {} near {}. Suspect placement; see `doctor`.",
                    modes.slow_runs,
                    figure(modes.slow),
                    modes.fast_runs,
                    figure(modes.fast)
                )
            }));
            if row.failed > 0 {
                sentences.push(format!("{at}: {} transactions failed.", row.failed));
            }
        }
    }
    if let [direct, pooled] = findings {
        sentences.extend(pooling(direct, pooled));
    }
    sentences.extend(sweep.notes.iter().cloned());
    sentences
}

fn shape(found: &Findings, cores: Option<u32>) -> String {
    let curve = &found.curve;
    let peak = format!("peak of {} tps at {}", figure(curve.peak_tps), clients(curve.peak_clients));
    let knee =
        curve.knee_clients.map_or("no knee in this range".into(), |at| format!("knee at {at}"));
    let rule = cores.map(|cores| format!(" (2 × cores is {})", cores.saturating_mul(2)));
    let no_collapse = found.doubtful_collapse().map_or("No collapse.".into(), |row| {
        let left = percent(row.tps.median / curve.peak_tps);
        format!(
            "Inconclusive on a collapse: {left} of the peak at {}, but the runs overlap the peak's.",
            row.clients
        )
    });
    let collapse = curve.collapse.map_or(no_collapse, |fall| {
        let left = percent(fall.share_of_peak);
        format!(
            "Collapse from {}, to {left} of the peak at {}.",
            fall.from_clients, fall.worst_clients
        )
    });
    format!("{peak}; {knee}{}. {collapse}", rule.unwrap_or_default())
}

/// At the most and at the fewest clients: pooling pays at one end and costs at the other.
fn pooling(direct: &Findings, pooled: &Findings) -> Option<String> {
    let mut ratios = direct.rows.iter().filter(|row| row.tps.median > 0.0).filter_map(|row| {
        let ratio = pooled.row(row.clients)?.tps.median / row.tps.median;
        Some(format!("{}× at {}", figure(ratio), row.clients))
    });
    let most = ratios.next_back()?;
    let fewest = ratios.next().map(|fewest| format!(", and {fewest}")).unwrap_or_default();
    Some(format!("Pooled over direct: {most} clients{fewest}."))
}

/// The largest waits at the bottom of the cliff, or else at the most clients.
pub fn culprits(findings: &[Findings]) -> Option<(String, Vec<&RankedWait>)> {
    let found = findings.first()?;
    let (what, row) = match found.curve.collapse {
        Some(fall) => ("What the cliff is made of", found.row(fall.worst_clients)?),
        None => ("Where the time goes", found.rows.last()?),
    };
    // Behind one dominant wait, the next largest still say what to expect once it is gone.
    let worth_naming = |(rank, wait): &(usize, &RankedWait)| {
        wait.share >= LEAST_SHARE || (*rank < 3 && wait.class != WaitClass::Other)
    };
    let waits: Vec<_> = row.waits.iter().enumerate().filter(worth_naming).map(|it| it.1).collect();
    let heading = format!("{what}, at {} {} clients", row.clients, found.route);
    (!waits.is_empty()).then_some((heading, waits))
}
