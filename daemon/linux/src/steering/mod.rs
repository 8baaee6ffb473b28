//! Running processes: where they run, what they touch, and where their pages are.

pub mod affinity;
pub mod cgroup_masks;
pub mod collapse;
pub mod container;
pub mod cpuset;
pub mod features;
pub mod file_pages;
pub mod headroom;
pub mod home_node;
pub mod identity;
pub mod limits;
pub mod load;
pub mod maps;
mod mask;
mod mempolicy;
pub mod origin;
pub mod own_memory;
pub mod peers;
pub mod pidfd;
pub mod pressure;
pub mod priority;
pub mod private_pages;
pub mod process;
mod ring;
pub mod sampler;
pub mod shared_pages;
pub mod slice;
pub mod stalls;
pub mod transparent;
pub mod weights;
mod window;

pub use mempolicy::{Moved, nodes_of};
