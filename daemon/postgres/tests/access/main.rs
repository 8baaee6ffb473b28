//! SQL access to real servers that somebody else set up.

mod cluster;
mod defaults;
mod names;
mod ways;
