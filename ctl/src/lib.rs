//! `numasteerctl`: plans, inspects and adjusts numasteer.

mod cli;
pub mod failure;
mod host;
mod live;
mod measure;
pub mod output;
mod past;
mod recording;
mod wrap;

use cli::CommonOptions;
pub use cli::{Cli, Options, main};
