//! `numasteerctl`: plans, inspects and adjusts numasteer.

mod cli;
pub mod failure;
mod history;
mod host;
mod live;
mod measure;
pub mod output;
mod page;
mod recording;
mod review;
mod save;
mod tune;
mod wrap;

use cli::CommonOptions;
pub use cli::{Cli, Options, main};
