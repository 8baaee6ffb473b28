//! `numasteerd`. Each module uses only those listed after it.
//!
//! - `service`, `control`: the process, and its socket
//! - `daemon`, `metrics`: the answer to each request
//! - `config`, `history`: the running policy, and every way of changing it; the stored history
//!
//! The controllers and their runtime are in `numasteer-controllers`.

mod cli;
mod clients;
mod config;
mod control;
mod daemon;
mod history;
mod metrics;
mod service;
mod state_dir;
mod watchdog_process;

pub use cli::Cli;
pub use service::main;
