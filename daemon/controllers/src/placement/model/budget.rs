//! The move budget as others see it: what placement leaves of it goes to huge pages.

use std::time::Duration;

use crate::{Bytes, Rate};

#[derive(Clone, Copy, Debug, Default)]
pub struct SharedBudget {
    a_second: f64,
    /// In bytes, within one second's worth either way.
    credit: f64,
    credited_at: Duration,
}

impl SharedBudget {
    pub fn set_rate(&mut self, rate: Rate) {
        self.a_second = rate.0.0 as f64;
    }

    /// How long it takes to copy that much.
    pub fn time_for(&self, bytes: Bytes) -> Duration {
        Duration::from_secs_f64(bytes.0 as f64 / self.a_second.max(1.0))
    }

    /// For placement, which keeps to the budget by itself and goes first.
    pub fn spend(&mut self, bytes: Bytes, now: Duration) {
        self.refill(now);
        self.credit = (self.credit - bytes.0 as f64).max(self.credit.min(-self.a_second));
    }

    /// An error says how long to wait.
    pub fn take(&mut self, bytes: Bytes, now: Duration) -> Result<(), Duration> {
        self.refill(now);
        if self.credit <= 0.0 {
            return Err(self.time_for(Bytes(-self.credit as u64)));
        }
        self.credit -= bytes.0 as f64;
        Ok(())
    }

    fn refill(&mut self, now: Duration) {
        let earned = self.a_second * now.saturating_sub(self.credited_at).as_secs_f64();
        self.credit = (self.credit + earned).min(self.a_second);
        self.credited_at = self.credited_at.max(now);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn huge_pages_get_what_placement_leaves() {
        let collapsed_mb = |moved_mb: u64| {
            let mut budget = SharedBudget::default();
            budget.set_rate(Rate(Bytes::mib(100)));
            let step = |now| {
                budget.spend(Bytes(Bytes::mib(moved_mb).0 / 100), now);
                2 * (0..9).filter(|_| budget.take(Bytes::mib(2), now).is_ok()).count()
            };
            (0..1000).map(|step| Duration::from_millis(10 * step)).map(step).sum::<usize>()
        };
        assert_eq!([0, 60, 100].map(|moved| (collapsed_mb(moved) + 5) / 10), [100, 40, 0]);
    }
}
