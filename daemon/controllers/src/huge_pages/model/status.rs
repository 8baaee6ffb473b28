//! What `status` says of one server's huge pages.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};

use super::Usage;
use crate::{Bytes, NodeId};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct HugePagesStatus {
    pub state: State,
    /// Why it is in that state, or what holds the rest back.
    pub reason: Option<String>,
    /// Of the part of the segment that is in memory.
    pub share: Option<f64>,
    #[serde(flatten)]
    pub usage: Usage,
    /// The memory that stays on small pages, by cause.
    pub held_bytes: BTreeMap<Hold, Bytes>,
    /// These two count from the daemon's start.
    pub collapsed_bytes: Bytes,
    pub back_offs: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    Off,
    Reserved,
    NeedsRestart,
    Collapsing,
    /// There is more to do, but not now.
    Held,
    /// All that may be on huge pages is.
    Done,
    #[default]
    #[serde(other)]
    Unavailable,
}

/// Why one chunk stays on small pages.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Hold {
    PartlyUsed,
    Busy,
    AwaitsPlacement,
    SharedByTenants,
    ChangesHands,
    SpreadOverNodes,
}

/// Why no chunk is collapsed for now.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wait {
    Baseline,
    Harm,
    Stalls,
    CgroupFull,
    NodeFull(NodeId),
    Fragmented(NodeId),
}

impl State {
    pub const ALL: [Self; 7] = [
        Self::Off,
        Self::Reserved,
        Self::NeedsRestart,
        Self::Collapsing,
        Self::Held,
        Self::Done,
        Self::Unavailable,
    ];
}

impl fmt::Display for Hold {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::PartlyUsed => "lies between memory that is untouched or swapped out",
            Self::Busy => "was in use by the kernel, and will be tried again",
            Self::AwaitsPlacement => "waits until placement has found its node",
            Self::SharedByTenants => "is shared by tenants, and small pages keep each one local",
            Self::ChangesHands => "passes between tenants, since the data exceeds shared_buffers",
            Self::SpreadOverNodes => "is spread over nodes, and placement moves no page",
        })
    }
}

impl fmt::Display for Wait {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Baseline => f.write_str("measuring throughput first, for the guard"),
            Self::Harm => f.write_str("the guard saw throughput fall while pages were copied"),
            Self::Stalls => {
                f.write_str("backing off: the kernel stalled while it made a huge page")
            }
            Self::CgroupFull => f.write_str(
                "the server's cgroup is at its memory limit, so a new page would cause reclaim",
            ),
            Self::NodeFull(node) => {
                write!(f, "node {node} has no memory free, so a new page would cause reclaim")
            }
            Self::Fragmented(node) => {
                write!(f, "node {node}'s memory is fragmented, with too little free to compact it")
            }
        }
    }
}
