//! What the daemon reports.
//!
//! A figure that is unknown is `None`, with its reason beside it; it is never zero.
//! Shares run from 0 to 1. Names come from users: escape them where they are shown.

mod cluster;
mod daemon;
mod decision;
mod engine;
mod sections;

pub use self::cluster::ClusterStatus;
pub use self::daemon::Status;
pub use self::decision::{Decision, Measures};
pub use self::engine::{EngineNeeds, EngineState, EngineStatus};
pub use self::sections::Sections;
pub use crate::host::status::{Drift, HostState, HostStatus};
pub use crate::placement::status::{
    Access, BatchStatus, ClientStatus, NodeStatus, Pace, Pinning, PlacementStatus, PoolStatus,
    RegionStatus, RelationStatus, SegmentStatus, Shape, TenantStatus,
};
