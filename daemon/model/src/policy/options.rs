//! The keys of a cluster that [`Policy`](super::Policy) has no field for. Other code builds that
//! struct field by field, so it cannot grow; this one can.

use serde::{Deserialize, Serialize};

use crate::ClusterName;
use crate::classes::Class;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Options {
    /// `pools.by`
    pub pools_by: PoolsBy,
    /// `pools.clients`: the programs on this host that may be held beside their backends.
    pub clients: Vec<String>,
    /// `engine.standby_of`
    pub standby_of: Option<ClusterName>,
    /// No placement depends on them, so a recording leaves them out.
    #[serde(skip)]
    pub classes: Vec<Class>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum PoolsBy {
    #[default]
    Node,
    /// One pool for each last-level cache.
    Cache,
}
