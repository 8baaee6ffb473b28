//! When the host's processes are scanned. A scan lists every one, the servers' thousands too.

use std::time::Duration;

/// A scan that explains nothing is repeated after twice the time, within these.
const REPEATS: (Duration, Duration) = (Duration::from_millis(500), Duration::from_secs(16));
/// While nobody is held up, other processes are looked for only to be stored.
const FOR_THE_RECORD: Duration = Duration::from_secs(30);
/// In CPUs.
const WORTH_STORING: f64 = 0.25;

/// What one second shows.
#[derive(Clone, Copy, Debug)]
pub struct ScanNeed {
    /// The CPUs that neither a server nor a known process accounts for.
    pub unexplained: f64,
    /// So many could be what holds a server up. Infinite while no session queues.
    pub much: f64,
    pub waits_for_disk_or_memory: bool,
    pub is_at_rest: bool,
}

#[derive(Debug, Default)]
pub struct ScanPace {
    scanned_at: Option<Duration>,
    repeat_after: Duration,
    /// The CPUs that the last scan left unaccounted for.
    unexplained: f64,
    was_waiting: bool,
}

impl ScanPace {
    pub fn is_due(&mut self, need: ScanNeed, now: Duration) -> bool {
        let ScanNeed { unexplained, much, waits_for_disk_or_memory: is_waiting, is_at_rest } = need;
        self.unexplained = self.unexplained.min(unexplained + 0.5 * much);
        let was_waiting = std::mem::replace(&mut self.was_waiting, is_waiting);
        // Many small processes hover about `much`, and are nothing new each time that they pass it.
        let is_calm = unexplained < 0.5 * much && !is_waiting;
        if is_calm || unexplained >= self.unexplained + much || is_waiting && !was_waiting {
            self.repeat_after = Duration::ZERO;
        }
        let after = match () {
            () if unexplained >= much || is_waiting => self.repeat_after,
            () if !is_at_rest && unexplained >= WORTH_STORING => FOR_THE_RECORD,
            () => return false,
        };
        self.scanned_at.is_none_or(|at| now >= at + after)
    }

    pub fn note_scan(&mut self, left_unexplained: f64, now: Duration) {
        (self.scanned_at, self.unexplained) = (Some(now), left_unexplained);
        self.repeat_after = (2 * self.repeat_after).clamp(REPEATS.0, REPEATS.1);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The seconds with a scan, on two full CPUs, if none explains anything.
    fn scans(unexplained: impl Fn(u64) -> f64, waits_from: u64) -> Vec<u64> {
        let mut pace = ScanPace::default();
        let has_scan = |&second: &u64| {
            let (unexplained, now) = (unexplained(second), Duration::from_secs(second));
            let waits_for_disk_or_memory = second >= waits_from;
            let need =
                ScanNeed { unexplained, much: 0.2, waits_for_disk_or_memory, is_at_rest: false };
            pace.is_due(need, now).then(|| pace.note_scan(unexplained, now)).is_some()
        };
        (0..44).filter(has_scan).collect()
    }

    fn hovering(second: u64) -> f64 {
        if second.is_multiple_of(2) { 0.22 } else { 0.18 }
    }

    #[test]
    fn time_that_hovers_about_the_threshold_is_looked_for_ever_more_seldom() {
        assert_eq!(scans(hovering, 99), [0, 2, 4, 6, 10, 18, 34]);
    }

    #[test]
    fn a_new_program_or_a_new_wait_for_the_disk_is_looked_for_at_once() {
        let with_a_hog = |second| hovering(second) + if second >= 41 { 0.5 } else { 0.0 };
        assert!(scans(with_a_hog, 99).ends_with(&[34, 41, 42, 43]));
        assert!(scans(hovering, 41).ends_with(&[34, 41, 42, 43]));
    }

    #[test]
    fn after_a_calm_second_a_small_rise_is_new_again() {
        let with_a_lull = |second| if second == 39 { 0.0 } else { hovering(second) };
        assert!(scans(with_a_lull, 99).ends_with(&[34, 40, 42]));
    }
}
