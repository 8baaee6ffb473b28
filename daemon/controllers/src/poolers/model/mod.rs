//! The poolers: what is decided about them, and what `status` shows.

pub(crate) mod keys;
pub mod knee;
pub mod limits;
mod status;

pub use status::{PoolSize, PoolerStatus};
