//! `history`: what the daemon decided, why, and what came of it.

use std::time::{Duration, UNIX_EPOCH};

use numasteer_model::protocol::{History, Request};
use numasteer_model::status::{Decision, Measures};
use numasteer_model::text::printable;

use super::client;
use super::wording::{cpus, known, labelled, percent};
use crate::{Options, output};

#[derive(clap::Args)]
pub struct Args {
    /// Show only the newest decisions
    #[arg(long, short = 'n', value_name = "COUNT")]
    last: Option<usize>,
}

pub fn run(args: &Args, options: &Options) -> anyhow::Result<()> {
    let mut history: History = client::call(&options.socket, &Request::History)?;
    let older = args.last.map_or(0, |last| history.decisions.len().saturating_sub(last));
    history.decisions.drain(..older);
    Ok(output::show(options, &history, render)?)
}

fn render(history: &History) -> String {
    if history.decisions.is_empty() {
        return "no decisions yet".into();
    }
    history.decisions.iter().map(entry).collect::<Vec<_>>().join("\n")
}

fn entry(decision: &Decision) -> String {
    let time = UNIX_EPOCH + Duration::from_secs(decision.unix_time);
    let undone = if decision.undone { " (undone)" } else { "" };
    let action = printable(&decision.action);
    format!("{}  {action}{undone}\n", humantime::format_rfc3339_seconds(time))
        + &labelled("  because", &decision.reason)
        + &labelled("  effect", &effect(decision.before, decision.after))
}

fn effect(before: Measures, after: Option<Measures>) -> String {
    let Some(after) = after else { return "not measured".into() };
    let change = |name: &str, before: Option<f64>, after: Option<f64>, show: fn(f64) -> String| {
        before.or(after).map(|_| format!("{name} {} → {}", known(before, show), known(after, show)))
    };
    let changes = [
        change("remote", before.remote_share, after.remote_share, percent),
        change("tps", before.tps, after.tps, |tps| format!("{tps:.0}")),
        change("CPUs waiting", before.cpu_wait, after.cpu_wait, cpus),
    ];
    let changes: Vec<String> = changes.into_iter().flatten().collect();
    if changes.is_empty() { "unavailable".into() } else { changes.join(", ") }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_entry_gives_the_reason_and_only_what_was_measured() {
        let measures = |share| Measures { remote_share: Some(share), ..Measures::default() };
        let decision = Decision {
            unix_time: 86_400,
            action: "partition".into(),
            reason: "two tenants".into(),
            before: measures(0.5),
            after: Some(measures(0.03)),
            undone: false,
        };
        assert_eq!(
            entry(&decision),
            "1970-01-02T00:00:00Z  partition\n  because  two tenants\n  effect   remote 50% → 3%\n"
        );
    }
}
