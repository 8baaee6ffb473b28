//! What `status` says of one cluster.

use serde::{Deserialize, Serialize};

use super::engine::EngineStatus;
use super::sections::Sections;
use crate::classes::{ClassStatus, WeightsStatus};
use crate::placement::status::{
    Access, ClientStatus, NodeStatus, PlacementStatus, PoolStatus, RegionStatus, RelationStatus,
    SegmentStatus, TenantStatus,
};
use crate::policy::Rule;
use crate::poolers::{PoolSize, PoolerStatus};
use crate::standby::StandbyStatus;
use crate::{Bytes, ClusterName};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ClusterStatus {
    pub name: ClusterName,
    pub paused: bool,
    /// Rules given with `pin`; they come before the policy's own.
    pub pins: Vec<Rule>,
    pub engine: EngineStatus,
    pub placement: PlacementStatus,
    pub nodes: Vec<NodeStatus>,
    pub pools: Vec<PoolStatus>,
    pub poolers: Vec<PoolerStatus>,
    pub segment: Option<SegmentStatus>,
    /// Shared and private memory that the kernel confirmed moving since the daemon started.
    pub moved_bytes: Bytes,
    /// Of the sampled time on buffer pages, the share spent on another node's memory.
    pub remote_share: Option<f64>,
    /// The same for the whole segment, with the structures that every backend shares.
    pub remote_share_all: Option<f64>,
    /// Why `remote_share` is unavailable.
    pub remote_share_reason: Option<String>,
    /// The lowest `remote_share` that moving pages can reach with the backends where they are.
    pub remote_share_floor: Option<f64>,
    /// What holds the floor up, or why it is unavailable.
    pub remote_share_floor_reason: Option<String>,
    /// Of a sample of the backends' private pages, the share on the node that they run on.
    pub private_local_share: Option<f64>,
    pub private_local_share_reason: Option<String>,
    /// Buffer accesses from node to node. A pair that is absent had no samples.
    pub accesses: Vec<Access>,
    /// The hottest first; a bounded list.
    pub relations: Vec<RelationStatus>,
    /// Shared structures by their `pg_shmem_allocations` name, the hottest first.
    pub regions: Vec<RegionStatus>,
    /// Groups of backends that are placed together, the busiest first; a bounded list.
    pub tenants: Vec<TenantStatus>,
    /// What numasteer could not do here, and why.
    pub limitations: Vec<String>,
    /// Set under `engine.standby_of`.
    pub standby: Option<StandbyStatus>,
    /// The processes of `pools.clients` that the kernel confirms are held beside their backends.
    pub clients: Vec<ClientStatus>,
    /// The policy's, and last the clients that are in none. Empty under a policy without classes.
    pub classes: Vec<ClassStatus>,
    pub weights: WeightsStatus,
    /// Of the poolers that follow their load.
    pub pool_sizes: Vec<PoolSize>,
    #[serde(flatten)]
    pub sections: Sections,
}
