//! Saving what the daemon observes, and deciding on it again elsewhere.

mod file;
pub(crate) mod forecast;
mod record;
mod replay;
pub(crate) mod watch;

use std::process::ExitCode;

use crate::CommonOptions;
use crate::measure::worker;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Watch for a minute, and say whether steering would help here; changes nothing
    ///
    /// It goes by what the daemon sees. Without one it watches every cluster itself, which needs root.
    Forecast(forecast::Args),
    /// Save what is observed each second to a file, without any table data; changes nothing
    ///
    /// It records what the daemon sees. Without one it watches every cluster itself, which needs root.
    Record(record::Args),
    /// Run a policy over a recording, and print what it would have done; needs no daemon or root
    Replay(replay::Args),
}

pub fn run(command: Command, options: &CommonOptions) -> anyhow::Result<ExitCode> {
    let done = |()| ExitCode::SUCCESS;
    match command {
        Command::Forecast(args) => worker::run(|| forecast::run(&args, options).map(done)),
        Command::Record(args) => worker::run(|| record::run(&args, options).map(done)),
        Command::Replay(args) => replay::run(&args, options).map(done),
    }
}
