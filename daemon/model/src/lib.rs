//! numasteer's types and decisions. Nothing here reads a file, a clock or the kernel,
//! so any machine can be a unit test.

pub mod activity;
pub mod analysis;
pub mod back_off;
pub mod bounds;
mod cluster_name;
pub mod doctor;
pub mod facts;
pub mod forecast;
pub mod history;
pub mod ids;
pub mod idset;
pub mod incident;
pub mod layout;
pub mod observation;
pub mod policy;
mod pool_id;
pub mod protocol;
pub mod recording;
pub mod series;
pub mod size;
pub mod status;
pub mod text;
pub mod topology;
pub mod trial;
mod tunables;
pub mod tune;

// The pure half of each controller lies in the controller's own folder. Compiling it here, where
// no crate that does I/O can be named, is what keeps it pure.
#[path = "../../controllers/src/classes/model/mod.rs"]
pub mod classes;
#[path = "../../controllers/src/host/model/mod.rs"]
pub mod host;
#[path = "../../controllers/src/huge_pages/model/mod.rs"]
pub mod huge_pages;
#[path = "../../controllers/src/memory_guard/model/mod.rs"]
pub mod memory_guard;
#[path = "../../controllers/src/neighbours/model/mod.rs"]
pub mod neighbours;
#[path = "../../controllers/src/packets/model/mod.rs"]
pub mod packets;
#[path = "../../controllers/src/placement/model/mod.rs"]
pub mod placement;
#[path = "../../controllers/src/poolers/model/mod.rs"]
pub mod poolers;
#[path = "../../controllers/src/standby/model/mod.rs"]
pub mod standby;
#[path = "../../controllers/src/watch/model/mod.rs"]
pub mod watch;

pub use cluster_name::ClusterName;
pub use ids::{CpuId, NodeId, Pid};
pub use idset::{CpuSet, NodeSet};
pub use pool_id::{PoolId, PoolSet};
pub use size::{Bytes, Rate};
