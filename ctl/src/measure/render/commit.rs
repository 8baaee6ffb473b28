//! Flush times, the delays that were tried, and the settings that won.

use numasteer_model::analysis::ratio::CONFIDENCE;

use super::{UNAVAILABLE, figure, interval, percent};
use crate::measure::commit::Outcome;
use crate::output::Table;

/// One timing of each method is too rough to mention a smaller lead.
const NOTABLY_FASTER: f64 = 0.7;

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
        return "No value of commit_delay won: leave it as it is.".into();
    }
    let lines = outcome.settings.iter().map(|(name, value)| format!("    {name}: {value}\n"));
    format!("Add to the policy:\n\nengine:\n  settings:\n{}", lines.collect::<String>())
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
