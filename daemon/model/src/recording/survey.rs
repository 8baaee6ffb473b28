//! What a sample of a segment's pages holds. Samples of accesses cannot tell which relations share
//! a page, and a page moves whole.

use serde::{Deserialize, Serialize};

use crate::NodeId;
use crate::placement::Relation;

/// Runs of neighbouring pages, evenly spread over the segment, in the size in which pages move.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Survey {
    pub runs: Vec<Vec<Page>>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Page {
    /// `None` for one that nobody has touched.
    pub node: Option<NodeId>,
    pub holds: Vec<Holding>,
}

/// One relation's buffers in a page.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Holding {
    pub relation: Relation,
    /// False for those that are next to be evicted.
    pub in_use: bool,
    /// The sum of their [claims](crate::placement::claim) on it.
    pub claim: u32,
}
