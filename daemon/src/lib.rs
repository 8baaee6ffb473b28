//! `numasteerd`. Each module uses only those listed after it.
//!
//! - `service`, `control`: the process, and its socket
//! - `daemon`, `metrics`: the answer to each request
//! - `config`, `past`: the running policy and the host's settings; the history
//! - `steering`: the loop of observe, decide, reconcile and execute
//! - `weights`: classes and neighbours
//! - `release`: freeing all that the daemon holds
//! - `execute`, `reconcile`, `observe`: the loop's steps; `decide` is in the model
//! - `clusters`: which servers there are, and who keeps them running

mod cli;
mod clients;
mod config;
mod control;
mod daemon;
mod metrics;
mod past;
mod service;
mod state_dir;
mod watchdog_process;

pub use cli::Cli;
pub use service::main;
