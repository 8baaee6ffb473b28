//! Whether one more huge page can be made without reclaim.
//!
//! The kernel allocates and charges the new page before it frees the small ones.

use std::collections::BTreeMap;

use super::Wait;
use crate::{Bytes, NodeId};

/// Left for whatever else allocates at the same moment.
const RESERVE: Bytes = Bytes::mib(16);
/// Compaction that fails goes on to reclaim, and it fails most where little is free.
const FREE_TO_COMPACT: Bytes = Bytes::mib(256);

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Room {
    pub nodes: BTreeMap<NodeId, NodeRoom>,
    /// Under the nearest limit of the server's cgroup, if it has one.
    pub cgroup: Option<Bytes>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct NodeRoom {
    /// Free memory above the mark at which the kernel starts to reclaim.
    pub spare: Bytes,
    /// Huge pages that it has free without compacting.
    pub whole: u64,
}

impl Room {
    pub fn needs_compaction(&self, node: NodeId) -> bool {
        self.nodes.get(&node).is_none_or(|room| room.whole == 0)
    }

    /// Takes what one chunk needs, of which `missing` is not given back.
    pub fn take(&mut self, node: NodeId, missing: Bytes) -> Result<(), Wait> {
        let room = self.nodes.entry(node).or_default();
        if self.cgroup.is_some_and(|left| left < RESERVE) {
            return Err(Wait::CgroupFull);
        } else if room.spare < RESERVE {
            return Err(Wait::NodeFull(node));
        } else if room.whole == 0 && room.spare < FREE_TO_COMPACT {
            return Err(Wait::Fragmented(node));
        }
        room.spare = room.spare.saturating_sub(missing);
        room.whole = room.whole.saturating_sub(1);
        self.cgroup = self.cgroup.map(|left| left.saturating_sub(missing));
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_stops_short_of_each_limit() {
        let node = NodeId(1);
        let taken = |spare, whole, cgroup: Option<u64>| {
            let nodes = [(node, NodeRoom { spare: Bytes::mib(spare), whole })].into();
            let mut room = Room { nodes, cgroup: cgroup.map(Bytes::mib) };
            (0..100).find_map(|count| Some((count, room.take(node, Bytes::mib(1)).err()?)))
        };
        assert_eq!(taken(1000, 0, None), None);
        assert_eq!(taken(1000, 500, Some(20)), Some((5, Wait::CgroupFull)));
        assert_eq!(taken(18, 9, None), Some((3, Wait::NodeFull(node))));
        assert_eq!(taken(100, 2, None), Some((2, Wait::Fragmented(node))));
        assert_eq!(Room::default().take(node, Bytes::ZERO), Err(Wait::NodeFull(node)));
    }
}
