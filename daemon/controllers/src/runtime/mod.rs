//! Runs the registry's controllers: their threads, pause, back-off and the watchdog.

pub mod context;
pub mod release;
mod running;
mod thread;
pub mod watchdog;

pub use self::running::Runtime;
