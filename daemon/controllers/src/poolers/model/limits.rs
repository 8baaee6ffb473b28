//! How a pooler's share of the server's connections is divided, and when a pooler is given up.

use std::time::Duration;

pub const IDLE_TIMEOUT: Duration = Duration::from_secs(60);
const IDLE_TIMEOUT_WHEN_SHORT: Duration = Duration::from_secs(1);
const FROZEN_AFTER: Duration = Duration::from_secs(10);
const SPINNING_AFTER: Duration = Duration::from_secs(60);

/// The connections of one role to one database.
#[derive(Clone, Copy, Debug, Default)]
pub struct PoolUse {
    pub waiting_clients: u32,
    pub busy_backends: u32,
    pub idle_backends: u32,
}

impl PoolUse {
    pub fn demand(&self) -> u32 {
        self.waiting_clients + self.busy_backends
    }

    pub fn backends(&self) -> u32 {
        self.busy_backends + self.idle_backends
    }
}

/// The largest pool size, up to `wanted`, at which the pools together stay within `share`. It is
/// never 0, so no pool waits for another's backends.
pub fn fair_size(pools: &[PoolUse], share: u32, wanted: u32) -> u32 {
    let total_at = |size: u32| pools.iter().map(|pool| pool.demand().min(size)).sum::<u32>();
    (1..=wanted).rev().find(|&size| total_at(size) <= share).unwrap_or(1)
}

/// Idle backends must not hold the slots that another role needs.
pub fn idle_timeout(pools: &[PoolUse], share: u32) -> Duration {
    let held: u32 = pools.iter().map(PoolUse::backends).sum();
    if held > share { IDLE_TIMEOUT_WHEN_SHORT } else { IDLE_TIMEOUT }
}

/// A restart drops every client, so a pooler that may only be overloaded gets longer.
pub fn is_hung(silent_for: Duration, has_used_cpu: bool) -> bool {
    silent_for >= if has_used_cpu { SPINNING_AFTER } else { FROZEN_AFTER }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn queues(lengths: &[u32]) -> Vec<PoolUse> {
        lengths.iter().map(|&it| PoolUse { waiting_clients: it, ..PoolUse::default() }).collect()
    }

    #[test]
    fn busy_pools_share_what_the_others_leave() {
        assert_eq!(fair_size(&queues(&[300, 1]), 50, 6), 6);
        assert_eq!(fair_size(&queues(&[300, 300, 2]), 50, 48), 24);
        assert_eq!(fair_size(&queues(&[9; 80]), 50, 6), 1);
    }

    #[test]
    fn idle_backends_give_way_and_do_not_shrink_a_busy_pool() {
        let mut pools = vec![PoolUse { idle_backends: 6, ..PoolUse::default() }; 9];
        pools.extend(queues(&[300]));
        assert_eq!(fair_size(&pools, 50, 6), 6);
        assert_eq!(idle_timeout(&pools, 50), IDLE_TIMEOUT_WHEN_SHORT);
        assert_eq!(idle_timeout(&pools[1..], 50), IDLE_TIMEOUT);
    }

    #[test]
    fn a_pooler_that_still_runs_is_given_longer() {
        let hung = |seconds, has_used_cpu| is_hung(Duration::from_secs(seconds), has_used_cpu);
        assert!(!hung(4, false) && hung(10, false));
        assert!(!hung(30, true) && hung(60, true));
    }
}
