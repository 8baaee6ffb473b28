//! A copy of a cluster on another node, for reads.

pub mod guard_process;
pub mod server;
pub mod supervisor;
