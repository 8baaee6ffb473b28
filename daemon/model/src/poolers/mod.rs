//! The poolers: what is decided about them, and what `status` shows.

pub mod limits;
mod status;

pub use status::{PoolSize, PoolerStatus};
