//! `history`: what the daemon decided, why, and what came of it.

use std::time::{Duration, UNIX_EPOCH};

use numasteer_model::ClusterName;
use numasteer_model::analysis::effect::Change;
use numasteer_model::history::{Event, Span};
use numasteer_model::protocol::{History, Request};
use numasteer_model::status::Decision;
use numasteer_model::text::{cpus, known, percent, printable};
use serde::Serialize;

use super::client;
use super::wording::labelled;
use crate::history::{Store, time};
use crate::{CommonOptions, output};

#[derive(clap::Args)]
#[command(after_help = time::HELP)]
pub struct Args {
    /// Show only the newest decisions
    #[arg(long, short = 'n', value_name = "COUNT")]
    last: Option<usize>,
    /// Read the stored past from this time on, with changes and gaps; no daemon is needed
    #[arg(long, value_name = "TIME", value_parser = time::parse)]
    since: Option<u64>,
    /// With --since: stop at this time
    #[arg(long, value_name = "TIME", value_parser = time::parse, requires = "since")]
    until: Option<u64>,
}

/// What `history --since --json` prints.
#[derive(Serialize)]
struct Stored {
    decisions: Vec<Decision>,
    changes: Vec<Event>,
    gaps: Vec<Span>,
}

pub fn run(args: &Args, options: &CommonOptions) -> anyhow::Result<()> {
    if let Some(since) = args.since {
        return stored(time::between(since, args.until)?, args.last, options);
    }
    let mut history: History = client::ask(options, Request::History)?;
    let older = args.last.map_or(0, |last| history.decisions.len().saturating_sub(last));
    history.decisions.drain(..older);
    Ok(output::show(options, &history, render)?)
}

fn stored(mut within: Span, last: Option<usize>, options: &CommonOptions) -> anyhow::Result<()> {
    let store = Store::open(options)?;
    let mut events = store.events(within)?;
    let decided = events.iter().enumerate().filter(|(_, event)| event.decision.is_some());
    if let Some((at, newest_left_out)) = last.and_then(|last| decided.rev().nth(last)) {
        within.since = newest_left_out.unix_time;
        events.drain(..=at);
    }
    let gaps = store.gaps(within)?;
    store.warn_of_damage();
    if !options.json {
        return Ok(output::text(&render_stored(&events, &gaps))?);
    }
    let decisions = events.iter().filter_map(|event| event.decision.clone()).collect();
    events.retain(|event| event.decision.is_none());
    Ok(output::json(&Stored { decisions, changes: events, gaps })?)
}

fn render_stored(events: &[Event], gaps: &[Span]) -> String {
    let line = |at: u64, text: &str| (at, format!("{}  {}\n", time::shown(at), printable(text)));
    let text = |event: &Event| match &event.incident {
        Some(incident) => format!("incident: {}", incident.finding.summary),
        None => event.text.clone(),
    };
    let events = events.iter().map(|event| match (&event.decision, &event.cluster) {
        (Some(decision), _) => (event.unix_time, entry_at(&time::shown(event.unix_time), decision)),
        (_, Some(name)) if *name != ClusterName::default() => {
            line(event.unix_time, &format!("{name}: {}", text(event)))
        }
        _ => line(event.unix_time, &text(event)),
    });
    let gaps = gaps.iter().map(|gap| {
        line(gap.since, &format!("gap: nothing was recorded for {}", time::length(gap.seconds())))
    });
    let mut lines: Vec<_> = events.chain(gaps).collect();
    lines.sort_by_key(|(at, _)| *at);
    let text: String = lines.into_iter().map(|(_, line)| line).collect();
    if text.is_empty() { "no decision or change in that time".into() } else { text }
}

fn render(history: &History) -> String {
    if history.decisions.is_empty() {
        return "no decisions yet".into();
    }
    history.decisions.iter().map(entry).collect::<Vec<_>>().join("\n")
}

fn entry(decision: &Decision) -> String {
    let time = UNIX_EPOCH + Duration::from_secs(decision.unix_time);
    entry_at(&humantime::format_rfc3339_seconds(time).to_string(), decision)
}

fn entry_at(time: &str, decision: &Decision) -> String {
    let undone = if decision.undone { " (undone)" } else { "" };
    let whose = decision.cluster.as_ref().map(|name| format!("{name}: ")).unwrap_or_default();
    let action = printable(&(whose + &decision.action));
    format!("{time}  {action}{undone}\n")
        + &labelled("  because", &decision.reason)
        + &labelled("  effect", &effect(decision))
}

/// Figures are given only where they stand out from the noise.
pub fn effect(decision: &Decision) -> String {
    let Some(effects) = decision.effects else { return "not measured".into() };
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
