//! One short burst of page moves, timed for the allowance.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use numasteer_linux::Result;
use numasteer_linux::steering::Moved;
use numasteer_model::Bytes;

use crate::placement::reconcile::allowance::{Allowance, PageMove};

pub struct Batch<'a> {
    allowance: &'a mut Allowance,
    started: Instant,
    calls: u32,
    moved: Bytes,
}

impl<'a> Batch<'a> {
    pub fn begin(allowance: &'a mut Allowance) -> Self {
        Self { allowance, started: Instant::now(), calls: 0, moved: Bytes::ZERO }
    }

    /// Looking is charged to the batch's time as moving is.
    pub fn has_time(&self) -> bool {
        self.allowance.pacing.pages_allowed(Bytes(1), self.started.elapsed()) > 0
    }

    /// Works through `queue` until it is empty or the batch is spent. Returns how many pages the
    /// kernel refused or there was no room for.
    pub fn run(
        &mut self,
        queue: &mut VecDeque<PageMove>,
        page_size: Bytes,
        mut migrate: impl FnMut(&[PageMove]) -> Result<Moved>,
    ) -> Result<u64> {
        let mut left_behind = 0;
        while let Some((moves, without_room)) =
            self.allowance.next_call(queue, page_size, self.started.elapsed())
        {
            left_behind += without_room;
            if !moves.is_empty() {
                let moved = self.call(moves.len(), page_size, || migrate(&moves))?;
                self.moved += Bytes(moved.arrived * page_size.0);
                left_behind += moves.len() as u64 - moved.arrived;
            }
        }
        Ok(left_behind)
    }

    /// One timed call to the kernel about `pages` pages.
    pub fn call(
        &mut self,
        pages: usize,
        page_size: Bytes,
        call: impl FnOnce() -> Result<Moved>,
    ) -> Result<Moved> {
        let before = Instant::now();
        let moved = call()?;
        self.calls += 1;
        self.allowance.pacing.record_call(
            pages as u64,
            moved.refused,
            page_size,
            before.elapsed(),
            self.started.elapsed(),
        );
        Ok(moved)
    }

    /// Returns how long it took, and what the kernel confirmed moving.
    pub fn end(self) -> (Duration, Bytes) {
        let took = self.started.elapsed();
        if self.calls > 0 {
            self.allowance.pacing.record_batch(took);
        }
        (took, self.moved)
    }
}
