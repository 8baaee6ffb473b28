//! Acting on what lasts, and holding off after what failed.

use std::time::Duration;

/// How long a condition has held without a break.
#[derive(Clone, Copy, Debug, Default)]
pub struct Streak(Option<Duration>);

impl Streak {
    pub fn lasts(&mut self, condition: bool, now: Duration, long: Duration) -> bool {
        self.0 = condition.then(|| self.0.unwrap_or(now));
        self.0.is_some_and(|since| now - since >= long)
    }

    pub fn has_begun(&self) -> bool {
        self.0.is_some()
    }
}

/// A pause that doubles with each setback, and is forgotten after a quiet hour.
#[derive(Clone, Copy, Debug, Default)]
pub struct BackOff {
    setbacks: u32,
    until: Duration,
}

impl BackOff {
    const LONGEST: Duration = Duration::from_secs(3600);

    /// Returns the length of the pause.
    pub fn fail(&mut self, now: Duration, first: Duration) -> Duration {
        if now > self.until + Self::LONGEST {
            self.setbacks = 0;
        }
        let pause = (first * 2u32.pow(self.setbacks.min(12))).min(Self::LONGEST);
        (self.setbacks, self.until) = (self.setbacks + 1, now + pause);
        pause
    }

    pub fn allows(&self, now: Duration) -> bool {
        now >= self.until
    }
}

pub const fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}
