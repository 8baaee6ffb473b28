//! How many pages the next move may take: within the byte budget, and in short batches.
//!
//! A move visits every backend's mapping, so its cost is learnt rather than assumed. A call cannot
//! be stopped once made. So calls are sized far below the cap, a batch makes its last one early, and
//! none is made larger than would end by the cap at the cost of the one before.

use std::time::Duration;

use crate::policy::PlacementPolicy;
use crate::status::BatchStatus;
use crate::tunables::TUNABLES;
use crate::{Bytes, Rate};

pub const BATCH_CAP: Duration = Duration::from_millis(500);
const MOST_PAGES_A_CALL: u64 = 512;

/// For a policy that states none: enough to move the whole segment in ten minutes.
pub fn default_budget(segment: Bytes) -> Rate {
    let scaled = Rate(Bytes(segment.0 / TUNABLES.pacing.whole_segment_in.as_secs()));
    PlacementPolicy::default().move_budget.max(scaled)
}

#[derive(Clone, Debug)]
pub struct Pacing {
    /// Bytes that may be moved now. A page above a second's budget drives it below zero.
    credit: f64,
    credited_at: Duration,
    pages_a_call: u64,
    tiny_call: Duration,
    /// In the last call.
    seconds_a_byte: f64,
    status: BatchStatus,
}

impl Default for Pacing {
    fn default() -> Self {
        let status = BatchStatus { cap_ms: milliseconds(BATCH_CAP), ..BatchStatus::default() };
        Self {
            credit: 0.0,
            credited_at: Duration::ZERO,
            pages_a_call: 1,
            tiny_call: Duration::ZERO,
            seconds_a_byte: 0.0,
            status,
        }
    }
}

fn milliseconds(time: Duration) -> f64 {
    time.as_secs_f64() * 1000.0
}

impl Pacing {
    /// Credit builds up for one second at most, so that a quiet hour buys no burst.
    pub fn refill(&mut self, budget: Rate, now: Duration) {
        let a_second = budget.0.0 as f64;
        self.credit =
            (self.credit + a_second * (now - self.credited_at).as_secs_f64()).min(a_second);
        self.credited_at = now;
    }

    /// Starts again from one page a call, for when each page may have become dearer.
    pub fn relearn(&mut self) {
        self.pages_a_call = 1;
    }

    /// Zero ends the batch.
    pub fn pages_allowed(&self, page_size: Bytes, batch_so_far: Duration) -> u64 {
        if self.credit <= 0.0 || batch_so_far >= TUNABLES.pacing.last_call {
            return 0;
        }
        let within_cap = (BATCH_CAP - batch_so_far).as_secs_f64() / self.seconds_a_byte;
        (self.credit.min(within_cap) as u64 / page_size.0).clamp(1, self.pages_a_call)
    }

    /// `took` is the call's length, and `batch_so_far` includes it.
    pub fn record_call(
        &mut self,
        pages: u64,
        refused: u64,
        page_size: Bytes,
        took: Duration,
        batch_so_far: Duration,
    ) {
        // A refused page cost time, which is counted below, but no traffic.
        self.credit -= (pages.saturating_sub(refused) * page_size.0) as f64;
        self.status.failed_pages += refused;
        self.seconds_a_byte = took.as_secs_f64() / (pages * page_size.0).max(1) as f64;
        if pages <= 8 {
            self.tiny_call = (self.tiny_call + took) / 2;
        }
        let aim = (5 * self.tiny_call).clamp(TUNABLES.pacing.call.0, TUNABLES.pacing.call.1);
        // Part of a call's cost is fixed, so one slow call halves the size and no more.
        if took > aim * 3 / 2 {
            self.pages_a_call = (self.pages_a_call / 2).max(1);
        } else if took < aim && pages >= self.pages_a_call {
            self.pages_a_call =
                (self.pages_a_call + self.pages_a_call.div_ceil(2)).min(MOST_PAGES_A_CALL);
        }
        if pages == 1 {
            self.status.longest_page_ms = longer(self.status.longest_page_ms, took);
        }
        let late = batch_so_far.saturating_sub(BATCH_CAP).min(took);
        let late_pages = (pages as f64 * late.as_secs_f64() / took.as_secs_f64().max(1e-9)).ceil();
        self.status.most_pages_past_cap = self.status.most_pages_past_cap.max(late_pages as u64);
    }

    pub fn record_batch(&mut self, took: Duration) {
        self.status.count += 1;
        self.status.longest_ms = longer(self.status.longest_ms, took);
    }

    pub fn status(&self) -> &BatchStatus {
        &self.status
    }
}

fn longer(record: Option<f64>, took: Duration) -> Option<f64> {
    Some(record.unwrap_or(0.0).max(milliseconds(took)))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Moves as fast as it is allowed to for a minute, and returns the bytes moved.
    fn run(pacing: &mut Pacing, budget: Bytes, page_size: Bytes, a_page: Duration) -> u64 {
        let (mut now, mut moved) = (Duration::ZERO, 0);
        while now < Duration::from_secs(60) {
            pacing.refill(Rate(budget), now);
            let mut batch = Duration::ZERO;
            while let pages @ 1.. = pacing.pages_allowed(page_size, batch) {
                batch += a_page * pages as u32;
                pacing.record_call(pages, 0, page_size, a_page * pages as u32, batch);
                moved += pages * page_size.0;
            }
            pacing.record_batch(batch);
            now += batch + Duration::from_millis(20);
        }
        moved
    }

    #[test]
    fn the_budget_is_used_and_kept_to_within_one_page() {
        for page_size in [4, 64, 2 << 10, 512 << 10, 1 << 20].map(Bytes::kib) {
            let budget = Bytes::mib(200);
            let moved = run(
                &mut Pacing::default(),
                budget,
                page_size,
                Duration::from_nanos(page_size.0 / 2),
            );
            assert!(
                (55 * budget.0..=60 * budget.0 + page_size.0).contains(&moved),
                "{page_size}: {moved}"
            );
        }
    }

    #[test]
    fn a_high_fixed_cost_does_not_shrink_calls_to_nothing() {
        let mut pacing = Pacing::default();
        pacing.refill(Rate(Bytes::gib(1)), Duration::from_secs(1));
        let page_size = Bytes::kib(4);
        for _ in 0..50 {
            let pages = pacing.pages_allowed(page_size, Duration::ZERO);
            let took = Duration::from_millis(45 + pages);
            pacing.record_call(pages, 0, page_size, took, took);
        }
        assert!((50..=105).contains(&pacing.pages_allowed(page_size, Duration::ZERO)));
    }

    #[test]
    fn once_pages_have_become_dear_the_next_call_ends_by_the_cap() {
        let (mut pacing, page_size) = (Pacing::default(), Bytes::kib(4));
        run(&mut pacing, Bytes::gib(1), page_size, Duration::from_micros(10));
        let a_page = Duration::from_millis(20);
        pacing.record_call(512, 0, page_size, a_page * 512, a_page * 512);
        let pages = pacing.pages_allowed(page_size, Duration::ZERO) as u32;
        assert!((BATCH_CAP / 2..=BATCH_CAP).contains(&(a_page * pages)), "{pages} pages");
    }

    #[test]
    fn the_default_budget_grows_with_the_segment() {
        assert_eq!(default_budget(Bytes::gib(64)), Rate(Bytes::mib(200)));
        assert_eq!(Bytes::gib(1024).0 / default_budget(Bytes::gib(1024)).0.0, 600);
    }

    #[test]
    fn no_batch_passes_its_cap_by_more_than_a_page() {
        for a_page in [10, 1000, 30_000, 400_000].map(Duration::from_micros) {
            let mut pacing = Pacing::default();
            run(&mut pacing, Bytes::gib(1), Bytes::kib(4), a_page);
            assert!(pacing.status().most_pages_past_cap <= 1);
            assert!(pacing.status().longest_ms.unwrap() <= milliseconds(BATCH_CAP + a_page));
        }
    }
}
