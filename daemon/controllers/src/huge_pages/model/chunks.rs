//! What is known of each huge page's worth of the segment, when to look again, and which is next.

use std::collections::BTreeMap;
use std::time::Duration;

use super::Hold;
use super::order::{self, Heat};
use crate::Bytes;

/// The least rest after a pass, and that as a multiple of the CPU time which such a pass takes.
const AFTER_FILLING: (Duration, u32) = (Duration::from_secs(2), 50);
const AFTER_A_SPLIT: (Duration, u32) = (Duration::from_secs(5), 200);
const TO_TRY_AGAIN: (Duration, u32) = (Duration::from_secs(2), 200);
const WITH_NO_SIGN: (Duration, u32) = (Duration::from_secs(60), 2000);

/// A part of the segment that is, or could be, one transparent huge page.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Chunk {
    Huge,
    /// `missing` is untouched or swapped out.
    Small {
        missing: Bytes,
    },
}

/// How much of a chunk may be missing, since collapsing allocates that part. Over all chunks it
/// comes to under 2% of the segment, however often the daemon starts anew.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Margin {
    pub in_buffers: Bytes,
    /// The lock tables and the like have gaps for good, and every backend uses them.
    pub elsewhere: Bytes,
}

/// Counts that are cheap to read, and change when a pass could find something new.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Signs {
    pub allocated: Bytes,
    /// Huge pages that the kernel has split or swapped out, anywhere on the host.
    pub splits: u64,
}

#[derive(Clone, Copy)]
struct Known {
    chunk: Chunk,
    hold: Option<Hold>,
}

struct Pass {
    next: usize,
    /// Whether it looks at huge pages too.
    is_whole: bool,
    cost: Duration,
    found: Vec<(u64, Heat)>,
}

pub struct Chunks {
    size: Bytes,
    known: Vec<Known>,
    /// With the hottest last.
    queue: Vec<u64>,
    pass: Option<Pass>,
    /// When the last pass ended and what it cost; the same for the last whole one.
    last: Option<(Duration, Duration)>,
    last_whole: Option<(Duration, Duration)>,
    signs: Signs,
    has_retries: bool,
}

impl Margin {
    pub fn new(chunk: Bytes, chunks: u64, chunks_of_buffers: u64) -> Self {
        let others = chunks.saturating_sub(chunks_of_buffers).max(1);
        let each = chunk.0 * chunks * 15 / 1000 / others;
        Self { in_buffers: Bytes(chunk.0 / 256), elsewhere: Bytes(each.min(chunk.0 - 1)) }
    }
}

impl Chunks {
    pub fn new(size: Bytes, count: u64) -> Self {
        let untouched = Known { chunk: Chunk::Small { missing: size }, hold: None };
        Self {
            size,
            known: vec![untouched; count as usize],
            queue: Vec::new(),
            pass: None,
            last: None,
            last_whole: None,
            signs: Signs::default(),
            has_retries: false,
        }
    }

    pub fn begin_pass_if_due(&mut self, signs: Signs, now: Duration) {
        let has_rested = |last: Option<(Duration, Duration)>, (least, times): (Duration, u32)| {
            last.is_none_or(|(ended, cost)| now >= ended + least.max(cost * times))
        };
        let whole_rest =
            if signs.splits == self.signs.splits { WITH_NO_SIGN } else { AFTER_A_SPLIT };
        let is_whole = has_rested(self.last_whole, whole_rest);
        let has_news = signs.allocated != self.signs.allocated
            && has_rested(self.last, AFTER_FILLING)
            || self.has_retries && has_rested(self.last, TO_TRY_AGAIN);
        if self.pass.is_none() && (is_whole || has_news) {
            let splits = if is_whole { signs.splits } else { self.signs.splits };
            self.signs = Signs { splits, ..signs };
            self.has_retries = false;
            self.pass = Some(Pass { next: 0, is_whole, cost: Duration::ZERO, found: Vec::new() });
        }
    }

    pub fn is_in_pass(&self) -> bool {
        self.pass.is_some()
    }

    /// Tell [`Self::note`] what it is, and [`Self::enqueue`] it if it is to be collapsed.
    pub fn next_to_look_at(&mut self) -> Option<u64> {
        let pass = self.pass.as_mut()?;
        let is_wanted = |at: &usize| pass.is_whole || self.known[*at].chunk != Chunk::Huge;
        let found = (pass.next..self.known.len()).find(is_wanted);
        pass.next = found.map_or(self.known.len(), |at| at + 1);
        found.map(|at| at as u64)
    }

    pub fn note(&mut self, index: u64, chunk: Chunk, hold: Option<Hold>) {
        self.has_retries |= matches!(hold, Some(Hold::Busy | Hold::AwaitsPlacement));
        self.known[index as usize] = Known { chunk, hold };
    }

    pub fn enqueue(&mut self, index: u64, heat: Heat) {
        self.pass.iter_mut().for_each(|pass| pass.found.push((index, heat)));
    }

    /// Call it after each spell of looking, with the CPU time that it took.
    pub fn end_pass_if_done(&mut self, cost: Duration, now: Duration) {
        self.pass.iter_mut().for_each(|pass| pass.cost += cost);
        let Some(pass) = self.pass.take_if(|pass| pass.next == self.known.len()) else { return };
        self.last = Some((now, pass.cost));
        self.last_whole = if pass.is_whole { self.last } else { self.last_whole };
        self.queue = order::queue(&pass.found);
    }

    pub fn queued(&self) -> Bytes {
        Bytes(self.queue.len() as u64 * self.size.0)
    }

    pub fn hottest(&self) -> Option<u64> {
        self.queue.last().copied()
    }

    pub fn drop_hottest(&mut self) {
        self.queue.pop();
    }

    /// For one that has to wait for its node, so that it holds up none for other nodes.
    pub fn put_hottest_last(&mut self) {
        let length = self.queue.len().min(1);
        self.queue.rotate_right(length);
    }

    pub fn has_had_a_pass(&self) -> bool {
        self.last.is_some()
    }

    /// The bytes in memory, and those on huge pages. Unknown until the first pass has ended.
    pub fn used_and_huge(&self) -> Option<(Bytes, Bytes)> {
        self.last?;
        let huge = self.known.iter().filter(|it| it.chunk == Chunk::Huge).count() as u64;
        Some((self.known.iter().map(|it| self.used(it.chunk)).sum(), Bytes(huge * self.size.0)))
    }

    pub fn held(&self) -> BTreeMap<Hold, Bytes> {
        let mut held = BTreeMap::new();
        for Known { chunk, hold } in &self.known {
            if let Some(hold) = hold.filter(|_| self.used(*chunk) > Bytes::ZERO) {
                *held.entry(hold).or_default() += self.used(*chunk);
            }
        }
        held
    }

    fn used(&self, chunk: Chunk) -> Bytes {
        match chunk {
            Chunk::Huge => self.size,
            Chunk::Small { missing } => self.size.saturating_sub(missing),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SIZE: Bytes = Bytes::mib(2);

    #[test]
    fn the_margins_of_all_chunks_stay_under_two_percent_of_the_segment() {
        for chunks in [1, 9, 70, 1800, 500_000] {
            for of_buffers in [0, chunks / 2, chunks * 97 / 100, chunks] {
                let margin = Margin::new(SIZE, chunks, of_buffers);
                let most =
                    margin.in_buffers.0 * of_buffers + margin.elsewhere.0 * (chunks - of_buffers);
                assert!(most * 50 <= chunks * SIZE.0, "{of_buffers} of {chunks}");
                assert!(margin.elsewhere < SIZE, "a chunk that nobody has touched");
            }
        }
    }

    /// The chunks that a pass at that second looks at. The even ones are huge.
    fn looked_at(chunks: &mut Chunks, second: u64, allocated: u64, splits: u64) -> Vec<u64> {
        let now = Duration::from_secs(second);
        chunks.begin_pass_if_due(Signs { allocated: Bytes(allocated), splits }, now);
        let seen: Vec<u64> = std::iter::from_fn(|| chunks.next_to_look_at()).collect();
        for &index in &seen {
            if index % 2 == 0 {
                chunks.note(index, Chunk::Huge, None);
            } else {
                chunks.note(index, Chunk::Small { missing: Bytes::ZERO }, None);
                chunks.enqueue(index, Heat([0.0, 3.0, 0.0, 5.0, 0.0, 1.0][index as usize]));
            }
        }
        chunks.end_pass_if_done(Duration::from_millis(1), now);
        seen
    }

    #[test]
    fn filling_and_splits_bring_a_pass_and_the_hottest_goes_first() {
        let mut chunks = Chunks::new(SIZE, 6);
        assert_eq!(chunks.used_and_huge(), None);
        assert_eq!(looked_at(&mut chunks, 0, 0, 0).len(), 6);
        assert_eq!(chunks.used_and_huge(), Some((Bytes::mib(12), Bytes::mib(6))));
        let order = std::iter::from_fn(|| chunks.hottest().inspect(|_| chunks.drop_hottest()));
        assert_eq!(order.collect::<Vec<_>>(), [3, 1, 5]);

        assert_eq!(looked_at(&mut chunks, 1, 8, 0).len(), 0, "too soon");
        assert_eq!(
            looked_at(&mut chunks, 3, 8, 1),
            [1, 3, 5],
            "filled, and too soon for the split"
        );
        assert_eq!(looked_at(&mut chunks, 6, 8, 1).len(), 6, "the split is not forgotten");
        assert_eq!(looked_at(&mut chunks, 50, 8, 1).len(), 0, "nothing new");
        assert_eq!(looked_at(&mut chunks, 70, 8, 1).len(), 6);
    }
}
