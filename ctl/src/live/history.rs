//! `history`: what the daemon decided, why, and what came of it.

use std::time::{Duration, UNIX_EPOCH};

use numasteer_model::analysis::effect::{Change, Effects};
use numasteer_model::protocol::{JudgedDecision, JudgedHistory, Request};
use numasteer_model::text::printable;

use super::client;
use super::wording::{cpus, known, labelled, percent};
use crate::{CommonOptions, output};

#[derive(clap::Args)]
pub struct Args {
    /// Show only the newest decisions
    #[arg(long, short = 'n', value_name = "COUNT")]
    last: Option<usize>,
}

pub fn run(args: &Args, options: &CommonOptions) -> anyhow::Result<()> {
    let mut history: JudgedHistory = client::ask(options, Request::History)?;
    let older = args.last.map_or(0, |last| history.decisions.len().saturating_sub(last));
    history.decisions.drain(..older);
    Ok(output::show(options, &history, render)?)
}

fn render(history: &JudgedHistory) -> String {
    if history.decisions.is_empty() {
        return "no decisions yet".into();
    }
    history.decisions.iter().map(entry).collect::<Vec<_>>().join("\n")
}

fn entry(JudgedDecision { decision, effects, cluster }: &JudgedDecision) -> String {
    let time = UNIX_EPOCH + Duration::from_secs(decision.unix_time);
    let undone = if decision.undone { " (undone)" } else { "" };
    let whose = cluster.as_ref().map(|name| format!("{name}: ")).unwrap_or_default();
    let action = printable(&(whose + &decision.action));
    format!("{}  {action}{undone}\n", humantime::format_rfc3339_seconds(time))
        + &labelled("  because", &decision.reason)
        + &labelled("  effect", &effects.as_ref().map_or("not measured".into(), effect))
}

/// Figures are given only where they stand out from the noise.
fn effect(effects: &Effects) -> String {
    let figures = [
        ("remote", effects.remote_share, percent as fn(f64) -> String),
        ("tps", effects.tps, |tps| format!("{tps:.0}")),
        ("CPUs waiting", effects.cpu_wait, cpus),
    ];
    let part = |(verdict, lead): (Change, &str)| {
        let named = figures.iter().filter_map(|&(name, effect, show)| {
            let effect = effect.filter(|effect| effect.verdict == verdict)?;
            let (before, after) = (known(effect.before, show), known(effect.after, show));
            Some(match verdict {
                Change::Changed => format!("{name} {before} → {after}"),
                _ => name.into(),
            })
        });
        let named: Vec<String> = named.collect();
        (!named.is_empty()).then(|| format!("{lead}{}", named.join(", ")))
    };
    let leads = [
        (Change::Changed, ""),
        (Change::WithinNoise, "within noise: "),
        (Change::TooFewReadings, "too few readings: "),
    ];
    let parts: Vec<String> = leads.into_iter().filter_map(part).collect();
    if parts.is_empty() { "unavailable".into() } else { parts.join("; ") }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn an_entry_gives_the_reason_and_only_what_stands_out_from_noise() {
        let mut decision = json!({
            "unix_time": 86_400, "action": "partition", "reason": "two tenants", "undone": false,
            "before": {"remote_share": 0.5, "tps": 599.0},
            "after": {"remote_share": 0.1, "tps": 533.0},
        });
        let shown = |decision: &serde_json::Value| {
            entry(&serde::Deserialize::deserialize(decision).unwrap())
        };
        let head = "1970-01-02T00:00:00Z  partition\n  because  two tenants\n  effect   ";
        assert_eq!(shown(&decision), format!("{head}not measured\n"));
        decision["effects"] = json!({
            "remote_share": {"verdict": "changed", "before": 0.5, "after": 0.03},
            "tps": {"verdict": "within_noise", "before": 599.0, "after": 533.0},
        });
        assert_eq!(shown(&decision), format!("{head}remote 50% → 3%; within noise: tps\n"));
    }
}
