//! When the next pass over the segment starts, and how much of a CPU it may take.
//!
//! A new plan gets brisk passes until one finds little. After that, passes follow the buffers that
//! eviction hands to other relations, and grow rarer and slower for as long as they find nothing.

use std::time::Duration;

use crate::tunables::TUNABLES;
use crate::{Bytes, Rate};

/// What one whole pass found.
#[derive(Clone, Copy, Debug)]
pub struct Pass {
    pub segment: Bytes,
    pub out_of_place: Bytes,
    /// Of that, what the kernel refused or there was no room for.
    pub stuck: Bytes,
    pub took: Duration,
}

#[derive(Clone, Debug)]
pub struct Passes {
    /// Since the plan's outline last changed.
    made: u32,
    rest: Duration,
    duty: f64,
    settled: bool,
}

impl Default for Passes {
    fn default() -> Self {
        Self { made: 0, rest: Duration::ZERO, duty: TUNABLES.passes.brisk, settled: false }
    }
}

impl Passes {
    pub fn record(&mut self, pass: Pass, budget: Rate, has_homes: bool) {
        let (found, stuck) = (pass.out_of_place.0 as f64, pass.stuck.0 as f64);
        let possible = budget.0.0 as f64 * pass.took.as_secs_f64();
        // The first pass finds what the plan changed, however slowly it gets there.
        let trickle = if self.made == 0 { 0.0 } else { TUNABLES.passes.little.1 * possible };
        self.made += 1;
        self.settled =
            found - stuck <= (TUNABLES.passes.little.0 * pass.segment.0 as f64).max(trickle);
        // Work that keeps coming back is eviction if relations have homes, and futile otherwise.
        let fruitful = !self.settled && stuck <= found / 2.0 && (self.made < 3 || has_homes);
        (self.duty, self.rest) = match fruitful {
            true if self.made < 2 => (TUNABLES.passes.brisk, Duration::ZERO),
            true => (TUNABLES.passes.following, Duration::ZERO),
            false => (
                if self.settled { TUNABLES.passes.checking } else { TUNABLES.passes.following },
                (2 * self.rest).clamp(TUNABLES.passes.rest.0, TUNABLES.passes.rest.1),
            ),
        };
    }

    /// Single relations change homes all day, and that is no reason for a brisk pass.
    pub fn refine(&mut self) {
        self.duty = self.duty.max(TUNABLES.passes.refining);
    }

    /// For when samples show more remote accesses than the plan should leave.
    pub fn hasten(&mut self) {
        self.duty = self.duty.max(TUNABLES.passes.following);
    }

    /// The time from the end of one pass to the start of the next.
    pub fn rest(&self, astray: bool) -> Duration {
        if astray { self.rest.min(TUNABLES.passes.rest_while_astray) } else { self.rest }
    }

    pub fn duty(&self) -> f64 {
        self.duty
    }

    pub fn is_hurrying(&self) -> bool {
        self.duty >= TUNABLES.passes.following
    }

    /// Whether nothing is expected to be out of place.
    pub fn only_checks(&self) -> bool {
        self.duty <= TUNABLES.passes.checking
    }

    pub fn has_made_one(&self) -> bool {
        self.made > 0
    }

    pub fn is_settled(&self) -> bool {
        self.settled
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tunables::seconds;

    const TERABYTE: Bytes = Bytes::gib(1024);

    /// A first pass that moves half of the segment, and then this one.
    fn after(segment: Bytes, out_of_place: Bytes, stuck: Bytes, took: u64) -> Passes {
        let (mut passes, budget) = (Passes::default(), Rate(Bytes::gib(1)));
        let first =
            Pass { segment, out_of_place: Bytes(segment.0 / 2), stuck, took: seconds(100_000) };
        passes.record(first, budget, true);
        assert!(!passes.is_settled());
        passes.record(Pass { out_of_place, took: seconds(took), ..first }, budget, true);
        passes
    }

    #[test]
    fn a_terabyte_settles_under_a_trickle_of_eviction() {
        // 5 MB a second, for the twenty minutes of a pass.
        assert!(after(TERABYTE, Bytes::mib(6000), Bytes::ZERO, 1200).is_settled());
        let churning = after(TERABYTE, Bytes::gib(100), Bytes::ZERO, 1200);
        assert_eq!((churning.is_settled(), churning.rest(false)), (false, Duration::ZERO));
    }

    #[test]
    fn pages_that_will_not_move_are_tried_seldom_and_slowly() {
        let passes = after(Bytes::gib(64), Bytes::gib(8), Bytes::gib(8), 1);
        assert_eq!((passes.is_settled(), passes.duty()), (true, TUNABLES.passes.checking));
    }
}
