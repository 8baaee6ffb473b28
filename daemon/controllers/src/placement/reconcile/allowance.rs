//! What all clusters' page moves share: the budget, the room on each node, and one CPU.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use numasteer_model::placement::Pacing;
use numasteer_model::{Bytes, NodeId, NodeSet};

/// The share of one CPU that all batches together may take.
const DUTY: f64 = 0.6;

/// A page, by its number or its address, and where it is to go.
pub type PageMove = (u64, NodeId);

#[derive(Default)]
pub struct Allowance {
    pub pacing: Pacing,
    room: BTreeMap<NodeId, Bytes>,
    /// The nodes that pages have been kept from for want of room, with the size of such a page.
    full: BTreeMap<NodeId, Bytes>,
    pub rests_until: Duration,
}

impl Allowance {
    pub fn set_room(&mut self, room: BTreeMap<NodeId, Bytes>) {
        self.full.retain(|node, page_size| room.get(node).is_none_or(|room| room < page_size));
        self.room = room;
    }

    pub fn full_nodes(&self) -> NodeSet {
        self.full.keys().copied().collect()
    }

    /// Takes the pages of the next call from `queue`, and says how many others found no room.
    /// `None` ends the batch.
    pub fn next_call(
        &mut self,
        queue: &mut VecDeque<PageMove>,
        page_size: Bytes,
        batch_so_far: Duration,
    ) -> Option<(Vec<PageMove>, u64)> {
        let taken = queue.len().min(self.pacing.pages_allowed(page_size, batch_so_far) as usize);
        let moves: Vec<_> =
            queue.drain(..taken).filter(|&(_, node)| self.take_room(node, page_size)).collect();
        let without_room = (taken - moves.len()) as u64;
        (taken > 0).then_some((moves, without_room))
    }

    pub fn rest_after(&mut self, batch: Duration, now: Duration) {
        self.rests_until = now + batch.mul_f64(1.0 / DUTY - 1.0);
    }

    fn take_room(&mut self, node: NodeId, page_size: Bytes) -> bool {
        let Some(room) = self.room.get_mut(&node).filter(|room| **room >= page_size) else {
            self.full.insert(node, page_size);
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
    fn nothing_moves_to_a_full_node_until_it_has_room() {
        let (page, mut allowance) = (Bytes::kib(4), Allowance::default());
        allowance.set_room([(NodeId(0), Bytes::kib(8)), (NodeId(1), Bytes::ZERO)].into());
        allowance.pacing.refill(Rate(Bytes::gib(1)), Duration::from_secs(1));
        let mut queue: VecDeque<_> = (0..6).map(|page| (page, NodeId(page as u32 % 2))).collect();
        let calls = std::iter::from_fn(|| allowance.next_call(&mut queue, page, Duration::ZERO));
        let (moves, without_room): (Vec<_>, Vec<_>) = calls.unzip();
        assert_eq!(moves.concat(), [(0, NodeId(0)), (2, NodeId(0))]);
        assert_eq!(
            (without_room.iter().sum(), allowance.full_nodes().to_string()),
            (4u64, "0-1".into())
        );
        allowance.set_room([(NodeId(0), Bytes::ZERO), (NodeId(1), page)].into());
        assert_eq!(allowance.full_nodes().to_string(), "0");
    }
}
