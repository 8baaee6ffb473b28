//! Everything that numasteer changes, one controller a folder.

pub mod classes;
pub mod clusters;
pub mod host;
pub mod neighbours;
pub mod placement;
pub mod poolers;
pub mod runtime;
pub mod standby;
pub mod threads;
