//! When to correct a setting that something else keeps changing.

use std::collections::BTreeMap;
use std::time::Duration;

const WAIT: (Duration, Duration) = (Duration::from_secs(30), Duration::MAX);
/// A rival that has won this often will go on winning; writing again only flaps the setting.
const MOST_CORRECTIONS: u32 = 5;
/// A key that has held for this long starts afresh.
const CALM: Duration = Duration::from_secs(3600);

/// Corrects a key at once, then after 30 s, 1, 2 and 4 minutes, and then only reports it.
#[derive(Clone, Debug, Default)]
pub struct BackOff(BTreeMap<String, Attempts>);

#[derive(Clone, Debug, Default)]
struct Attempts {
    back_off: crate::back_off::BackOff,
    last_seen: Duration,
}

impl BackOff {
    /// Of the keys that differ at `now`, a time on any steady clock, those to correct now.
    pub fn due<'a>(
        &mut self,
        drifted: impl IntoIterator<Item = &'a str>,
        now: Duration,
    ) -> Vec<String> {
        self.0.retain(|_, attempts| now.saturating_sub(attempts.last_seen) < CALM);
        let mut due = Vec::new();
        for key in drifted {
            let attempts = self.0.entry(key.into()).or_default();
            attempts.last_seen = now;
            if attempts.back_off.setbacks() < MOST_CORRECTIONS && attempts.back_off.allows(now) {
                attempts.back_off.fail(now, WAIT);
                due.push(key.into());
            }
        }
        due
    }

    pub fn has_given_up(&self, key: &str) -> bool {
        self.0.get(key).is_some_and(|attempts| attempts.back_off.setbacks() >= MOST_CORRECTIONS)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rival_that_always_wins_causes_no_write_loop() {
        let mut back_off = BackOff::default();
        let is_due = |second: &u64| !back_off.due(["k"], Duration::from_secs(*second)).is_empty();
        let corrections: Vec<u64> = (0..86_400).step_by(10).filter(is_due).collect();
        assert_eq!(corrections, [0, 30, 90, 210, 450]);
        assert!(back_off.has_given_up("k"));
        assert_eq!(back_off.due(["k", "other"], Duration::from_secs(86_400)), ["other"]);
        assert_eq!(back_off.due(["k"], Duration::from_secs(86_400) + CALM), ["k"]);
    }
}
