//! A standby on the same host: what is decided about it, and what `status` shows.

mod status;

pub use status::StandbyStatus;
