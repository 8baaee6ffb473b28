//! What benchmark runs and wait samples mean.

pub mod commit;
pub mod comparison;
pub mod curve;
pub mod ratio;
pub mod runs;
pub mod sweep;
pub mod wait_class;
pub mod waits;
