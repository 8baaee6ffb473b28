//! Flush times, the delays that were tried, and the settings that won.

use numasteer_model::analysis::commit::DelayResult;
use numasteer_model::analysis::ratio::CONFIDENCE;

use super::{UNAVAILABLE, figure, interval, percent};
use crate::measure::commit::Outcome;
use crate::output::Table;

/// One timing of each method is too rough to mention a smaller lead.
const NOTABLY_FASTER: f64 = 0.7;
/// An interval that reaches this ratio may hold a gain worth having.
const NOTABLE_GAIN: f64 = 1.15;

pub fn text(outcome: &Outcome) -> String {
    let mut flushes = Table::new(["WAL_SYNC_METHOD", ">FLUSH µS", ""]);
    for flush in &outcome.flushes {
        let mark = if flush.wal_sync_method == outcome.wal_sync_method { "in use" } else { "" };
        let time = flush.microseconds.map_or("unsupported".into(), figure);
        flushes.row([flush.wal_sync_method, &time, mark]);
    }
    let range = format!(">{} INTERVAL", percent(CONFIDENCE));
    let tps = format!(">TPS AT {} CLIENTS", outcome.clients);
    let mut delays = Table::new([">COMMIT_DELAY", &tps, ">RATIO", &range, ""]);
    for (index, delay) in outcome.delays.iter().enumerate() {
        let mark = [(index == 0, "in use"), (delay.won, "won")].into_iter().find(|mark| mark.0);
        delays.row([
            delay.commit_delay_us.to_string(),
            delay.tps.map_or(UNAVAILABLE.into(), figure),
            delay.ratio.map(|ratio| figure(ratio.estimate)).unwrap_or_default(),
            delay.ratio.as_ref().map(interval).unwrap_or_default(),
            mark.map_or("", |mark| mark.1).into(),
        ]);
    }
    let notes = outcome.notes.iter().cloned().chain(faster_method(outcome));
    let notes: String = notes.map(|note| note + "\n").collect();
    format!("{flushes}\n{delays}\n{notes}{}", settings(outcome))
}

fn settings(outcome: &Outcome) -> String {
    if outcome.settings.is_empty() {
        return no_winner(&outcome.delays);
    }
    let lines = outcome.settings.iter().map(|(name, value)| format!("    {name}: {value}\n"));
    format!("Add to the policy:\n\nengine:\n  settings:\n{}", lines.collect::<String>())
}

fn no_winner(delays: &[DelayResult]) -> String {
    let highest = delays.iter().filter_map(|delay| delay.ratio).map(|ratio| ratio.high);
    if highest.fold(0.0, f64::max) > NOTABLE_GAIN {
        return "Inconclusive: no value of commit_delay won, but the runs vary enough to hide a gain. \
                Leave it as it is, or add --runs."
            .into();
    }
    "No value of commit_delay won: leave it as it is.".into()
}

fn faster_method(outcome: &Outcome) -> Option<String> {
    let timed =
        || outcome.flushes.iter().filter_map(|it| Some((it.wal_sync_method, it.microseconds?)));
    let (_, in_use) = timed().find(|(method, _)| *method == outcome.wal_sync_method)?;
    let (method, fastest) = timed().min_by(|a, b| a.1.total_cmp(&b.1))?;
    (fastest < NOTABLY_FASTER * in_use).then(|| {
        format!("{method} flushed faster. Only a whole server can try it: use `bench compare`.")
    })
}

#[cfg(test)]
mod tests {
    use numasteer_model::analysis::commit::{DelayRuns, judge};

    #[test]
    fn runs_that_could_hide_a_gain_are_inconclusive() {
        let said = |tps: [f64; 3]| {
            let present = DelayRuns { delay_us: 0, tps: vec![100.0, 101.0, 99.0] };
            super::no_winner(&judge(&[present, DelayRuns { delay_us: 500, tps: tps.into() }]))
        };
        assert!(said([400.0, 90.0, 300.0]).starts_with("Inconclusive"));
        assert!(said([100.0, 100.5, 99.5]).starts_with("No value"));
    }
}
