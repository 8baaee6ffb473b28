//! Runs the controllers.

pub mod release;
pub mod watchdog;
