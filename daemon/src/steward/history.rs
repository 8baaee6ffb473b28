//! The recent decisions, each with what was measured before and after it.

use std::collections::VecDeque;
use std::time::{Duration, Instant, UNIX_EPOCH};

use numasteer_model::placement::{Event, EventKind};
use numasteer_model::status::{Decision, Measures};
use numasteer_model::text::printable;

const MOST_DECISIONS: usize = 256;
const SAME_TICK: Duration = Duration::from_millis(500);
/// An effect is read once the pages have been still for this long, or else after the longer time.
const EFFECT_AFTER: (Duration, Duration) = (Duration::from_secs(8), Duration::from_secs(120));

struct Entry {
    decision: Decision,
    kind: EventKind,
    made: Instant,
}

#[derive(Default)]
pub struct History {
    entries: VecDeque<Entry>,
    last_unsettled: Option<Instant>,
}

pub fn log(event: &Event) {
    let (action, reason) = (printable(&event.action), printable(&event.reason));
    log::info!(action = action.as_str(), reason = reason.as_str(); "{action}: {reason}");
}

impl History {
    pub fn record(&mut self, event: Event, before: Measures, now: Instant) {
        if event.kind == EventKind::Undo
            && let Some(trial) =
                self.entries.iter_mut().rfind(|entry| entry.kind == EventKind::Trial)
        {
            trial.decision.undone = true;
        }
        // What is measured from here on is this decision's doing.
        for earlier in self.entries.iter_mut().filter(|entry| now >= entry.made + SAME_TICK) {
            earlier.decision.after.get_or_insert(before);
        }
        if self.entries.len() == MOST_DECISIONS {
            self.entries.pop_front();
        }
        let unix_time = UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
        let Event { action, reason, kind } = event;
        let decision = Decision { unix_time, action, reason, before, after: None, undone: false };
        self.entries.push_back(Entry { decision, kind, made: now });
    }

    pub fn measure(&mut self, measures: Measures, settled: bool, now: Instant) {
        if !settled {
            self.last_unsettled = Some(now);
        }
        for entry in &mut self.entries {
            let still_since = self.last_unsettled.map_or(entry.made, |at| at.max(entry.made));
            if now >= still_since + EFFECT_AFTER.0 || now >= entry.made + EFFECT_AFTER.1 {
                entry.decision.after.get_or_insert(measures);
            }
        }
    }

    pub fn decisions(&self) -> Vec<Decision> {
        self.entries.iter().map(|entry| entry.decision.clone()).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_effect_is_read_after_the_pages_settle_and_an_undo_marks_its_trial() {
        let event = |kind| Event { action: "partition".into(), reason: "why".into(), kind };
        let remote = |share| Measures { remote_share: Some(share), ..Measures::default() };
        let (mut history, start) = (History::default(), Instant::now());
        let at = |second| start + Duration::from_secs(second);
        history.record(event(EventKind::Trial), remote(0.5), at(0));
        history.measure(remote(0.3), false, at(20));
        history.measure(remote(0.2), true, at(21));
        history.measure(remote(0.1), true, at(30));
        history.record(event(EventKind::Firm), remote(0.1), at(31));
        history.record(event(EventKind::Undo), remote(0.4), at(32));
        let decisions = history.decisions();
        let effects: Vec<_> = decisions.iter().map(|one| one.after).collect();
        assert_eq!(effects, [Some(remote(0.1)), Some(remote(0.4)), None]);
        assert_eq!(
            decisions.iter().map(|one| one.undone).collect::<Vec<_>>(),
            [true, false, false]
        );
    }
}
