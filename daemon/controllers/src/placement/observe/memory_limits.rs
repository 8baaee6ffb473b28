//! The nodes on which the operator lets a server keep its memory.

use numasteer_linux::Result;
use numasteer_linux::steering::limits;
use numasteer_linux::steering::maps::Segment;
use numasteer_model::{NodeSet, Pid};

/// Lives as long as one segment does, and is made before we give that a policy.
pub struct MemoryLimits {
    postmaster: Pid,
    /// The nodes of a memory policy on the segment or on the whole server.
    policy: Result<Option<NodeSet>>,
}

impl MemoryLimits {
    pub fn of(segment: &Segment) -> Self {
        let postmaster = segment.postmaster;
        // Whoever cannot open the segment cannot move its pages either, which `status` says.
        let own = segment.policy_nodes().ok().flatten();
        let policy = own.map_or_else(|| limits::policy_nodes(postmaster), |own| Ok(Some(own)));
        Self { postmaster, policy }
    }

    /// Whether the operator says where new pages go, shared and private ones alike.
    pub fn has_policy(&self) -> bool {
        !matches!(self.policy, Ok(None))
    }

    /// The cpuset is read afresh.
    pub fn nodes(&self) -> Result<Option<NodeSet>> {
        let policy = self.policy.as_ref().ok().and_then(Option::as_ref);
        Ok(limits::within_cpuset(limits::memory_nodes(self.postmaster)?, policy))
    }

    /// Why no page may move, if what the operator allows is not known.
    pub fn obstacle(&self) -> Option<String> {
        self.policy
            .as_ref()
            .err()
            .map(|why| format!("the server's memory policy cannot be read: {why}"))
    }
}
