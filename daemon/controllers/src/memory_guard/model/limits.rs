//! When to read backends, so that none gets far past its class's limit unseen.
//!
//! No backend can have grown by more than the kernel has allocated meanwhile, and that is one
//! cheap figure. Backends are read only when it says that one of them could be near a limit.

use std::time::Duration;

use super::{Backend, LONGEST_WAIT, SHORTEST_WAIT};
use crate::Bytes;

/// Bytes a second. One process cannot touch new memory much faster.
const FASTEST: u64 = 4 << 30;
/// How far past its limit a backend at that speed may be at the next look.
const SLACK: Bytes = Bytes::mib(64);

/// For one server. Its large backends are read on their own, and so more often than all.
#[derive(Clone, Copy, Debug, Default)]
pub struct LimitWatch {
    smallest_limit: Bytes,
    all: Allowance,
    /// `None` while there is no large backend.
    large: Option<Allowance>,
    /// The most workers that a large one has.
    workers: u32,
}

/// What may be allocated before some backend could pass a limit.
#[derive(Clone, Copy, Debug, Default)]
struct Allowance {
    from: Bytes,
    size: Bytes,
}

impl Allowance {
    fn left(&self, allocated: Bytes) -> Bytes {
        (self.from + self.size).saturating_sub(allocated)
    }

    /// Renewing it early keeps the looks from crowding at its end.
    fn is_half_used(&self, allocated: Bytes) -> bool {
        2 * self.left(allocated).0 <= self.size.0
    }
}

impl LimitWatch {
    pub fn new(smallest_limit: Bytes) -> Self {
        Self { smallest_limit, ..Self::default() }
    }

    pub fn smallest_limit(&self) -> Bytes {
        self.smallest_limit
    }

    pub fn large_from(&self) -> Bytes {
        Bytes(self.smallest_limit.0 / 4)
    }

    /// By how much a small backend's size may be out of date.
    pub fn tolerance(&self) -> Bytes {
        Bytes(self.smallest_limit.0 / 8)
    }

    pub fn wants_all(&self, allocated: Bytes) -> bool {
        self.all.is_half_used(allocated)
    }

    pub fn wants_large(&self, allocated: Bytes) -> bool {
        self.large.is_some_and(|it| it.is_half_used(allocated))
    }

    /// `allocated` is from before the backends were read, here and below.
    pub fn has_read_all(&mut self, allocated: Bytes) {
        let size = self.smallest_limit.saturating_sub(self.large_from() + self.tolerance());
        self.all = Allowance { from: allocated, size: size.max(SLACK) };
    }

    pub fn has_read_large(&mut self, allocated: Bytes, backends: &[Backend]) {
        let (smallest, large_from) = (self.smallest_limit, self.large_from());
        let large = || backends.iter().filter(move |it| it.size >= large_from);
        let gap = |it: &Backend| match it.limit {
            _ if it.size <= smallest => smallest.saturating_sub(it.size),
            Some(limit) if it.size <= limit => limit.saturating_sub(it.size),
            // Its class may not be known yet, or may change.
            None if it.is_growing() => Bytes::ZERO,
            _ => smallest,
        };
        self.large = large().map(gap).min().map(|size| Allowance { from: allocated, size });
        self.workers = large().map(|it| it.workers).max().unwrap_or(0);
        // New workers are found only by reading all.
        let limited =
            large().filter(|it| it.is_growing() && it.limit.is_some_and(|at| it.size <= at));
        self.all.size = limited.map(|it| gap(it) + SLACK).fold(self.all.size, Bytes::min);
    }

    pub fn next_look(&self, allocated: Bytes) -> Duration {
        let time = |allowance: Allowance, processes: u32| {
            let rate = FASTEST * u64::from(processes);
            Duration::from_secs_f64((allowance.left(allocated) + SLACK).0 as f64 / rate as f64)
        };
        let for_large = self.large.map_or(LONGEST_WAIT, |it| time(it, 1 + self.workers));
        time(self.all, 1).min(for_large).clamp(SHORTEST_WAIT, LONGEST_WAIT)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::Pid;

    /// One backend starts to grow after `delay`, while others allocate too. Returns how far past
    /// its limit it is seen, and how often all backends were read before it started.
    fn run(limit: Bytes, rate: f64, noise: f64, delay: f64) -> (Bytes, u32) {
        let (mut watch, mut now, mut idle_readings) = (LimitWatch::new(limit), 0.0, 0);
        let mut is_large = false;
        loop {
            let size = Bytes((rate * f64::max(0.0, now - delay)) as u64);
            let allocated = size + Bytes((noise * now) as u64);
            let reads_all = watch.wants_all(allocated);
            if reads_all {
                watch.has_read_all(allocated);
                idle_readings += u32::from(now < delay);
                is_large = size >= watch.large_from();
            }
            if is_large && (reads_all || watch.wants_large(allocated)) {
                let backend =
                    Backend { limit: Some(limit), growth: size, ..Backend::new(Pid(1), size) };
                if backend.passed_limit().is_some() {
                    return (size.saturating_sub(limit), idle_readings);
                }
                watch.has_read_large(allocated, &[backend]);
            }
            now += watch.next_look(allocated).as_secs_f64();
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]
        #[test]
        fn a_backend_at_full_speed_is_seen_soon_after_its_limit(
            limit in 64..16_000u64, rate in 500..4000u64, noise in 0..1000u64, delay in 0.0..3.0,
        ) {
            let [limit, rate, noise] = [limit, rate, noise].map(Bytes::mib);
            let (past, _) = run(limit, rate.0 as f64, noise.0 as f64, delay);
            prop_assert!(past <= SLACK + Bytes::mib(1), "{past}");
            prop_assert!(past.0 as f64 / (rate.0 as f64) < 0.05);
        }
    }

    #[test]
    fn a_quiet_host_has_its_backends_read_once() {
        assert_eq!(run(Bytes::gib(2), 1e9, 1e6, 60.0).1, 1);
    }
}
