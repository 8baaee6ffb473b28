//! Commands that talk to the running daemon.

#[allow(dead_code)]
pub(crate) mod client;

use std::process::ExitCode;

use crate::Options;

#[derive(clap::Subcommand)]
pub enum Command {}

pub fn run(command: Command, _options: &Options) -> anyhow::Result<ExitCode> {
    match command {}
}
