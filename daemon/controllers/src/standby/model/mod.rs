//! A standby on the same host: what is decided about it, and what `status` shows.

pub mod files;
pub(crate) mod keys;
pub mod lineage;
pub mod room;
mod status;

pub use lineage::Lsn;
pub use status::StandbyStatus;
