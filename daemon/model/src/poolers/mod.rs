//! The poolers: what is decided about them, and what `status` shows.

mod status;

pub use status::{PoolSize, PoolerStatus};
