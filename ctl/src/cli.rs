//! The command line, and the options that every command shares.

use std::ops::Deref;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Args, Parser, Subcommand};
use numasteer_model::ClusterName;

use crate::{failure, host, live, measure, recording, tune};

/// Plan, inspect and adjust numasteer, which tunes a Linux host for PostgreSQL.
#[derive(Parser)]
#[command(name = "numasteerctl", version)]
#[command(
    after_help = "Exit status: 0 done; 1 failed, or a difference was found; 2 bad usage or a bad policy; \
                  3 an inconclusive comparison."
)]
pub struct Cli {
    #[command(flatten)]
    options: CommonOptions,
    #[command(subcommand)]
    command: Command,
}

#[derive(Args, Clone, Debug)]
#[command(next_help_heading = "Common options")]
pub struct Options {
    /// Print JSON instead of text
    #[arg(long, global = true)]
    pub json: bool,
    /// The daemon's control socket
    #[arg(long, global = true, value_name = "PATH", default_value = "/run/numasteer/control.sock")]
    pub socket: PathBuf,
    /// Where the undo journal, the overrides and the private cluster are kept
    #[arg(long, global = true, value_name = "DIR", default_value = "/var/lib/numasteer")]
    pub state_dir: PathBuf,
    /// Take sys/ and proc/ from a captured tree instead of the live host
    #[arg(long, global = true, value_name = "DIR")]
    pub root: Option<PathBuf>,
}

#[derive(Args, Clone, Debug)]
#[command(next_help_heading = "Common options")]
pub(crate) struct CommonOptions {
    /// The cluster that the command is about, where the host has several
    #[arg(long, global = true, value_name = "NAME")]
    pub cluster: Option<ClusterName>,
    #[command(flatten)]
    rest: Options,
}

impl Deref for CommonOptions {
    type Target = Options;

    fn deref(&self) -> &Options {
        &self.rest
    }
}

#[derive(Subcommand)]
enum Command {
    /// Watch for a minute, and list what would make the server faster or safer; changes nothing
    ///
    /// With --apply it then tries each action under the server's own load, and saves those that won.
    Tune(tune::Args),
    #[command(flatten)]
    Host(host::Command),
    #[command(flatten)]
    Live(live::Command),
    #[command(flatten)]
    Measure(measure::Command),
    #[command(flatten)]
    Recording(recording::Command),
}

pub fn main() -> ExitCode {
    let Cli { options, command } = Cli::parse();
    let outcome = match command {
        Command::Tune(args) => tune::run(&args, &options),
        Command::Host(command) => host::run(command, &options),
        Command::Live(command) => live::run(command, &options),
        Command::Measure(command) => measure::run(command, &options),
        Command::Recording(command) => recording::run(command, &options),
    };
    outcome.unwrap_or_else(|error| failure::report(&error, &options))
}
