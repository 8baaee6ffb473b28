//! `numasteerd`: tunes the host, and runs the steward behind a control socket.

mod bounds;
mod cli;
mod control;
mod daemon;
mod lifecycle;
mod logging;
mod manager;
mod metrics;
mod saved;
mod state_dir;
mod steward;
mod systemd;
mod watch;

pub use cli::Cli;
pub use lifecycle::main;
