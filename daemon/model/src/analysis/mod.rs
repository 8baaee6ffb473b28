//! What benchmark runs, wait samples and the readings around a decision mean.

pub mod commit;
pub mod comparison;
pub mod counts;
pub mod criterion;
pub mod curve;
pub mod effect;
pub mod live;
pub mod ratio;
pub mod runs;
pub mod stale;
pub mod sweep;
pub mod throughput;
pub mod wait_class;
pub mod waits;
