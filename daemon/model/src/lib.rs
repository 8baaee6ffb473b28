//! numasteer's types and decisions. Nothing here reads a file, a clock or the kernel,
//! so any machine can be a unit test.

pub mod analysis;
pub mod back_off;
pub mod bounds;
pub mod classes;
mod cluster_name;
pub mod decide;
pub mod forecast;
pub mod host;
pub mod ids;
pub mod idset;
pub mod knee;
pub mod layout;
pub mod observation;
pub mod past;
pub mod placement;
pub mod policy;
mod pool_id;
pub mod poolers;
pub mod protocol;
pub mod recording;
pub mod size;
pub mod standby;
pub mod status;
pub mod text;
pub mod topology;
pub mod trial;
mod tunables;

pub use cluster_name::ClusterName;
pub use ids::{CpuId, NodeId, Pid};
pub use idset::{CpuSet, NodeSet};
pub use pool_id::{PoolId, PoolSet};
pub use size::{Bytes, Rate};
