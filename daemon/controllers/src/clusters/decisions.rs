//! The recent decisions, each with what was measured before and after it.

use std::collections::VecDeque;
use std::ops::Range;
use std::time::{Duration, Instant};

use numasteer_linux::clock::unix_time;
use numasteer_model::analysis::effect::{Effects, Readings};
use numasteer_model::history;
use numasteer_model::placement::{Change, ChangeKind};
use numasteer_model::status::{Decision, Measures};

const MOST_DECISIONS: usize = 256;
const SAME_TICK: Duration = Duration::from_millis(500);
/// An effect is read once the pages have been still for this long, or else after the longer time.
const EFFECT_AFTER: (Duration, Duration) = (Duration::from_secs(8), Duration::from_secs(120));
/// How long the readings on each side of a decision are gathered.
const WATCHED: Duration = Duration::from_secs(120);
/// A reading of throughput is withdrawn sooner than this, so the same value is then a new one.
const TPS_RENEWAL: Duration = Duration::from_secs(35);

struct Entry {
    decision: Decision,
    kind: ChangeKind,
    made: Instant,
    before: Readings,
    /// When the readings that show its effect are taken.
    watched: Option<Range<Instant>>,
    /// What [`History::take_news`] last gave of the parts that change.
    told: Option<(Option<Measures>, bool, Option<Effects>)>,
}

#[derive(Clone, Copy)]
struct Reading {
    at: Instant,
    measures: Measures,
    /// Where `measures.tps` is new: the start of the time that it covers, up to `at`.
    tps_since: Option<Instant>,
}

#[derive(Default)]
pub struct History {
    entries: VecDeque<Entry>,
    last_unsettled: Option<Instant>,
    /// Those of the last [`WATCHED`], the oldest first.
    readings: VecDeque<Reading>,
    last_tps: Option<(f64, Instant)>,
    /// What the stored history has yet to take, which it does every second.
    unstored: Vec<history::Reading>,
}

impl History {
    pub fn record(&mut self, change: &Change, before: Measures, now: Instant) {
        if change.kind == ChangeKind::Undo
            && let Some(trial) =
                self.entries.iter_mut().rfind(|entry| entry.kind == ChangeKind::Trial)
        {
            trial.decision.undone = true;
        }
        // What is measured from here on is this decision's doing.
        for earlier in self.entries.iter_mut().filter(|entry| now >= entry.made + SAME_TICK) {
            earlier.decision.after.get_or_insert(before);
            let watched = earlier.watched.get_or_insert(now..now);
            watched.end = watched.end.min(now);
        }
        // What an earlier decision changed would pass for noise.
        let earlier = self.entries.iter().rfind(|entry| now >= entry.made + SAME_TICK);
        let readings = readings_since(&self.readings, earlier.map(|entry| entry.made));
        if self.entries.len() == MOST_DECISIONS {
            self.entries.pop_front();
        }
        let (action, reason) = (change.action.to_string(), change.reason.to_string());
        let kind = change.kind;
        let decision = Decision {
            unix_time: unix_time(),
            action,
            reason,
            before,
            after: None,
            undone: false,
            effects: None,
            cluster: None,
        };
        let entry =
            Entry { decision, kind, made: now, before: readings, watched: None, told: None };
        self.entries.push_back(entry);
    }

    pub fn measure(&mut self, measures: Measures, settled: bool, now: Instant) {
        if !settled {
            self.last_unsettled = Some(now);
        }
        let reading = self.keep(measures, now);
        for entry in &mut self.entries {
            // The load may have changed just before the decision, and only now show.
            if reading.tps_since.is_some_and(|since| since <= entry.made) {
                entry.before.tps.extend(measures.tps);
            }
            let still_since = self.last_unsettled.map_or(entry.made, |at| at.max(entry.made));
            if now >= still_since + EFFECT_AFTER.0 || now >= entry.made + EFFECT_AFTER.1 {
                entry.decision.after.get_or_insert(measures);
                entry.watched.get_or_insert(now..now + WATCHED);
            }
            if let Some(watched) = entry.watched.as_ref().filter(|watched| watched.contains(&now)) {
                let after = readings_since(&self.readings, Some(watched.start));
                entry.decision.effects = Some(Effects::between(&entry.before, &after));
            }
        }
    }

    fn keep(&mut self, measures: Measures, now: Instant) -> Reading {
        let is_new = |tps: &f64| {
            self.last_tps.is_none_or(|(last, at)| last != *tps || now >= at + TPS_RENEWAL)
        };
        let renewed = measures.tps.filter(is_new);
        let tps_since = renewed.and_then(|tps| self.last_tps.replace((tps, now))).map(|(_, at)| at);
        let reading = Reading { at: now, measures, tps_since };
        self.readings.retain(|old| now <= old.at + WATCHED);
        self.readings.push_back(reading);
        reading
    }

    pub fn add_unstored(&mut self, readings: Vec<history::Reading>) {
        self.unstored.extend(readings);
    }

    pub fn take_unstored(&mut self) -> Vec<history::Reading> {
        std::mem::take(&mut self.unstored)
    }

    /// The oldest first.
    pub fn decisions(&self) -> Vec<Decision> {
        self.entries.iter().map(|entry| entry.decision.clone()).collect()
    }

    /// The decisions that were made, measured or undone since the last call.
    pub fn take_news(&mut self) -> Vec<Decision> {
        let news = self.entries.iter_mut().filter_map(|entry| {
            let now = (entry.decision.after, entry.decision.undone, entry.decision.effects);
            (entry.told.replace(now) != Some(now)).then(|| entry.decision.clone())
        });
        news.collect()
    }
}

/// Throughput counts once for each time that it was read, and only if all that it covers is in.
fn readings_since(all: &VecDeque<Reading>, start: Option<Instant>) -> Readings {
    let mut readings = Readings::default();
    for Reading { measures, tps_since, .. } in all.iter().filter(|one| Some(one.at) >= start) {
        readings.remote_share.extend(measures.remote_share);
        readings.cpu_wait.extend(measures.cpu_wait);
        readings.tps.extend(tps_since.filter(|since| Some(*since) >= start).and(measures.tps));
    }
    readings
}

#[cfg(test)]
mod tests {
    use numasteer_model::analysis::effect::Change;
    use numasteer_model::placement::{Action, Reason};

    use super::*;

    fn change(kind: ChangeKind) -> super::Change {
        super::Change {
            action: Action::Partition(Default::default()),
            reason: Reason::Policy,
            kind,
        }
    }

    /// The verdicts on the remote share and on throughput, for a decision after `DECIDED` seconds.
    fn verdicts(
        seconds: u64,
        remote: impl Fn(u64) -> f64,
        tps: impl Fn(u64) -> f64,
    ) -> [Change; 2] {
        let (mut history, start) = (History::default(), Instant::now());
        for second in 0..seconds {
            let (remote_share, tps) = (Some(remote(second)), Some(tps(second)));
            let measures = Measures { remote_share, tps, cpu_wait: None };
            let now = start + Duration::from_secs(second);
            history.measure(measures, true, now);
            if second == DECIDED {
                history.record(&change(ChangeKind::Firm), measures, now);
            }
        }
        let effects = history.decisions()[0].effects.unwrap();
        [effects.remote_share, effects.tps].map(|effect| effect.unwrap().verdict)
    }

    const DECIDED: u64 = 62;

    fn step(before: f64, after: f64) -> impl Fn(u64) -> f64 {
        move |second| if second <= DECIDED { before } else { after }
    }

    #[test]
    fn under_varying_load_only_the_true_change_is_an_effect() {
        for period in [7.0, 20.0, 45.0, 90.0] {
            let load = |second: u64| 1000.0 + 400.0 * ((second / 5 * 5) as f64 / period).sin();
            assert_eq!(
                verdicts(300, step(0.5, 0.04), load),
                [Change::Changed, Change::WithinNoise]
            );
            let wandering = |second| load(second) / 2000.0;
            assert_eq!(verdicts(300, wandering, load), [Change::WithinNoise; 2]);
        }
    }

    #[test]
    fn throughput_counts_once_however_often_it_is_repeated() {
        let renewed_every = |pace: u64| {
            move |second: u64| step(1000.0, 1400.0)(second / pace * pace) + (second / pace) as f64
        };
        assert_eq!(verdicts(100, |_| 0.5, renewed_every(30))[1], Change::TooFewReadings);
        let gain = |second: u64| if second < 70 { 1000.0 } else { 1400.0 } + (second / 5) as f64;
        assert_eq!(verdicts(100, |_| 0.5, gain), [Change::WithinNoise, Change::Changed]);
    }

    #[test]
    fn an_effect_is_read_after_the_pages_settle_and_an_undo_marks_its_trial() {
        let remote = |share| Measures { remote_share: Some(share), ..Measures::default() };
        let (mut history, start) = (History::default(), Instant::now());
        let at = |second| start + Duration::from_secs(second);
        history.record(&change(ChangeKind::Trial), remote(0.5), at(0));
        history.measure(remote(0.3), false, at(20));
        history.measure(remote(0.2), true, at(21));
        history.measure(remote(0.1), true, at(30));
        history.record(&change(ChangeKind::Firm), remote(0.1), at(31));
        assert_eq!([history.take_news().len(), history.take_news().len()], [2, 0]);
        history.record(&change(ChangeKind::Undo), remote(0.4), at(32));
        assert_eq!(history.take_news(), history.decisions());
        let decisions = history.decisions();
        let effects: Vec<_> = decisions.iter().map(|one| one.after).collect();
        assert_eq!(effects, [Some(remote(0.1)), Some(remote(0.4)), None]);
        assert_eq!(
            decisions.iter().map(|one| one.undone).collect::<Vec<_>>(),
            [true, false, false]
        );
    }
}
