//! numasteer's types and decisions. Nothing here reads a file, a clock or the kernel,
//! so any machine can be a unit test.

pub mod analysis;
pub mod bounds;
pub mod host;
pub mod ids;
pub mod idset;
pub mod layout;
pub mod placement;
pub mod policy;
pub mod protocol;
pub mod size;
pub mod status;
pub mod text;
pub mod topology;

pub use ids::{CpuId, NodeId, Pid};
pub use idset::{CpuSet, NodeSet};
pub use size::{Bytes, Rate};
