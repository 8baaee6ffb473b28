//! Kernel settings and the huge page pool.

mod apply;
pub mod evidence;
mod files;
mod journal;
pub mod keeper;
mod latency;
pub mod needs;
mod probe;
pub mod rivals;
pub mod rollback;
pub mod snapshot;
mod survey;
pub mod tuned;
mod tuner;

pub use self::tuner::Tuner;
