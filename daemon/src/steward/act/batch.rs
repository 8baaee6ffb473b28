//! One short burst of page moves, within the budget, the time cap and the room on each node.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use numasteer_linux::Result;
use numasteer_linux::steering::Moved;
use numasteer_model::placement::Pacing;
use numasteer_model::{Bytes, NodeId, NodeSet};

/// What all batches share.
#[derive(Default)]
pub struct Allowance {
    pub pacing: Pacing,
    room: BTreeMap<NodeId, Bytes>,
    /// The nodes that pages have been kept from for want of room.
    pub full: NodeSet,
    pub moved: Bytes,
}

pub struct Batch<'a> {
    allowance: &'a mut Allowance,
    started: Instant,
    calls: u32,
}

impl<'a> Batch<'a> {
    pub fn begin(allowance: &'a mut Allowance) -> Self {
        Self { allowance, started: Instant::now(), calls: 0 }
    }

    /// Looking is charged to the batch's time as moving is.
    pub fn has_time(&self) -> bool {
        self.allowance.pacing.pages_allowed(Bytes(1), self.started.elapsed()) > 0
    }

    /// Works through `queue` until it is empty or the batch is spent. Returns how many pages the
    /// kernel refused or there was no room for.
    pub fn run(
        &mut self,
        queue: &mut VecDeque<(u64, NodeId)>,
        page_size: Bytes,
        mut migrate: impl FnMut(&[(u64, NodeId)]) -> Result<Moved>,
    ) -> Result<u64> {
        let mut left_behind = 0;
        while !queue.is_empty() {
            let allowed =
                self.allowance.pacing.pages_allowed(page_size, self.started.elapsed()) as usize;
            if allowed == 0 {
                break;
            }
            let mut moves: Vec<(u64, NodeId)> = queue.drain(..allowed.min(queue.len())).collect();
            left_behind += moves.len() as u64;
            moves.retain(|&(_, node)| self.allowance.take_room(node, page_size));
            if !moves.is_empty() {
                let moved = self.call(moves.len(), page_size, || migrate(&moves))?;
                self.allowance.moved += Bytes(moved.arrived * page_size.0);
                left_behind -= moved.arrived;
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

    /// Returns how long it took.
    pub fn end(self) -> Duration {
        let took = self.started.elapsed();
        if self.calls > 0 {
            self.allowance.pacing.record_batch(took);
        }
        took
    }
}

impl Allowance {
    pub fn set_room(&mut self, room: BTreeMap<NodeId, Bytes>, page_size: Bytes) {
        let still_full = |node: &NodeId| room.get(node).is_none_or(|room| *room < page_size);
        self.full = self.full.iter().filter(still_full).collect();
        self.room = room;
    }

    fn take_room(&mut self, node: NodeId, page_size: Bytes) -> bool {
        let Some(room) = self.room.get_mut(&node).filter(|room| **room >= page_size) else {
            self.full.insert(node);
            return false;
        };
        *room = room.saturating_sub(page_size);
        true
    }
}

#[cfg(test)]
mod tests {
    use numasteer_model::Rate;

    use super::*;

    #[test]
    fn nothing_moves_to_a_full_node() {
        let page = Bytes::kib(4);
        let room = BTreeMap::from([(NodeId(0), Bytes::kib(8)), (NodeId(1), Bytes::ZERO)]);
        let mut allowance = Allowance { room, ..Allowance::default() };
        allowance.pacing.refill(Rate(Bytes::gib(1)), Duration::from_secs(1));
        let mut queue: VecDeque<_> = (0..6).map(|page| (page, NodeId(page as u32 % 2))).collect();
        let (mut asked, mut left_behind) = (Vec::new(), 0);
        while !queue.is_empty() {
            let migrate = |moves: &[_]| {
                asked.extend_from_slice(moves);
                Ok(Moved { arrived: moves.len() as u64, refused: 0 })
            };
            left_behind += Batch::begin(&mut allowance).run(&mut queue, page, migrate).unwrap();
        }
        assert_eq!((asked, left_behind), (vec![(0, NodeId(0)), (2, NodeId(0))], 4));
        assert_eq!((allowance.moved, allowance.full.to_string()), (Bytes::kib(8), "0-1".into()));
    }
}
