//! Commands that talk to the running daemon.

use std::process::ExitCode;

use crate::Options;

#[derive(clap::Subcommand)]
pub enum Command {}

pub fn run(command: Command, _options: &Options) -> anyhow::Result<ExitCode> {
    match command {}
}
