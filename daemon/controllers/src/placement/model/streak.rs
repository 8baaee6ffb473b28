//! Acting on what lasts.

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
