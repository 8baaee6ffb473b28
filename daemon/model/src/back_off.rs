//! Holding off after what failed.

use std::time::Duration;

/// How long setbacks are remembered once their pause is over.
const MEMORY: Duration = Duration::from_secs(3600);

/// A pause that doubles with each setback. Times are on any clock that never goes back.
#[derive(Clone, Copy, Debug, Default)]
pub struct BackOff {
    setbacks: u32,
    until: Duration,
}

impl BackOff {
    /// Returns the length of the pause, which is within `first` and `longest`.
    pub fn fail(&mut self, now: Duration, (first, longest): (Duration, Duration)) -> Duration {
        if now > self.until + MEMORY {
            self.setbacks = 0;
        }
        let pause = (first * 2u32.pow(self.setbacks.min(16))).min(longest);
        (self.setbacks, self.until) = (self.setbacks.saturating_add(1), now + pause);
        pause
    }

    pub fn allows(&self, now: Duration) -> bool {
        now >= self.until
    }

    pub fn setbacks(&self) -> u32 {
        self.setbacks
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_pause_doubles_up_to_its_longest_and_a_quiet_hour_forgets_it() {
        let (mut back_off, seconds) = (BackOff::default(), Duration::from_secs);
        let mut fail = |at| back_off.fail(seconds(at), (seconds(1), seconds(5))).as_secs();
        assert_eq!([0, 1, 3, 7, 12, 4000].map(&mut fail), [1, 2, 4, 5, 5, 1]);
        assert!(!back_off.allows(seconds(4000)) && back_off.allows(seconds(4001)));
    }
}
