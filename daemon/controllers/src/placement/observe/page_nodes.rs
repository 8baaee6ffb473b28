//! Where the segment lives, from a short run of pages in each of a fixed number of equal parts.
//! The cost is the same for a terabyte as for a gigabyte, and a small segment is counted whole.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use numasteer_linux::steering::maps::Segment;
use numasteer_model::{Bytes, NodeId};

use super::Draws;
use super::touches::SegmentMap;

const MOST_PARTS: u64 = 256;
const RUN: u64 = 16;
const PARTS_A_TICK: usize = 32;
/// Where ticks are rare, a round that has lasted this long is finished at once.
const LONGEST_ROUND: Duration = Duration::from_secs(100);
pub const TICKS_A_ROUND: u64 = MOST_PARTS / PARTS_A_TICK as u64;

#[derive(Default)]
pub struct PageNodes {
    parts: Vec<BTreeMap<NodeId, Bytes>>,
    next: usize,
    round_began: Option<Instant>,
    draws: Draws,
}

impl PageNodes {
    pub fn advance(&mut self, segment: &Segment, map: &SegmentMap) -> anyhow::Result<()> {
        let part_length = segment.pages().div_ceil(MOST_PARTS).next_multiple_of(RUN);
        let parts = segment.pages().div_ceil(part_length) as usize;
        let mut look_at = |part: usize| {
            let start = part as u64 * part_length;
            let end = (start + part_length).min(segment.pages());
            let first = start + RUN * self.draws.below((end - start).div_ceil(RUN));
            let nodes = map.nodes_of(segment, first..end.min(first + RUN))?;
            let each = Bytes((end - start) * segment.page_size.0 / nodes.len() as u64);
            let mut found: BTreeMap<NodeId, Bytes> = BTreeMap::new();
            nodes.into_iter().flatten().for_each(|node| *found.entry(node).or_default() += each);
            Ok(found)
        };
        let is_overdue =
            self.round_began.get_or_insert_with(Instant::now).elapsed() > LONGEST_ROUND;
        if self.parts.is_empty() {
            self.parts = (0..parts).map(&mut look_at).collect::<anyhow::Result<_>>()?;
            return Ok(());
        }
        for _ in 0..if is_overdue { parts - self.next } else { PARTS_A_TICK.min(parts) } {
            self.parts[self.next] = look_at(self.next)?;
            self.next = (self.next + 1) % parts;
            if self.next == 0 {
                self.round_began = Some(Instant::now());
            }
        }
        Ok(())
    }

    pub fn is_empty(&self) -> bool {
        self.parts.is_empty()
    }

    pub fn bytes_on(&self, node: NodeId) -> Option<Bytes> {
        (!self.is_empty())
            .then(|| self.parts.iter().filter_map(|part| part.get(&node)).copied().sum())
    }
}
