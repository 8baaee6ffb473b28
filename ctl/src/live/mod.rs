//! Commands that talk to the running daemon, or show what it stored.

mod change;
pub(crate) mod client;
mod clusters;
#[cfg(test)]
mod example;
pub(crate) mod history;
mod poolers;
mod standby;
mod status;
mod top;
pub(crate) mod wording;

use std::process::ExitCode;

use numasteer_model::protocol::{EngineAction, Request};

use crate::CommonOptions;
use crate::history::{report, why};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Say when the server was slow, why, and what to do about it; no daemon is needed
    Why(why::Args),
    /// Show the engine, its sessions, the pools and where its pages are
    Status(status::Args),
    /// Watch transactions, waits, the busiest sessions, memory, the disk and the nodes, live
    Top(top::Args),
    /// List the daemon's decisions, with their reasons and measured effects
    History(history::Args),
    /// Write a page with the incidents, and plots of the stored past
    Report(report::Args),
    /// Override one policy key, now and across restarts
    #[command(after_help = "Examples:\n  numasteerctl set placement.strategy interleave\n  \
        numasteerctl set host.sysctl.vm.swappiness 3\n  numasteerctl set pools.nodes '[0, 2]'\n  \
        numasteerctl set classes '[{name: reports, role: analyst, weight: 1}]'\n  \
        numasteerctl set classes.reports.weight 20")]
    Set {
        /// A dotted policy key, such as placement.move_budget
        key: String,
        /// Its value, in YAML
        #[arg(allow_hyphen_values = true)]
        value: String,
    },
    /// Drop overrides, so that the policy files decide again
    Reset {
        /// A key or a section; without one, every override and pin goes
        key: Option<String>,
    },
    /// Hold matching backends on one node, ahead of the policy's own rules
    #[command(after_help = "Example:\n  numasteerctl pin --database billing --node 1")]
    Pin(change::PinArgs),
    /// Drop a pin
    Unpin(change::UnpinArgs),
    /// Stop moving pages and give every backend its CPUs and weight back; host settings stay
    Pause,
    /// Go on steering after a pause
    Resume,
    /// Read the policy files again; if they are bad, the running policy stays
    Reload,
    /// Start, stop or restart a PostgreSQL that numasteer launches
    #[command(subcommand)]
    Engine(EngineCommand),
}

#[derive(clap::Subcommand)]
pub enum EngineCommand {
    /// Start it, and wait until it is running
    Start,
    /// Shut it down cleanly; it stays down until `engine start`
    Stop,
    /// Stop it, apply the host settings again, and start it with the running policy
    Restart,
}

pub fn run(command: Command, options: &CommonOptions) -> anyhow::Result<ExitCode> {
    let change = |request| change::run(&request, options);
    match command {
        Command::Why(args) => why::run(&args, options),
        Command::Status(args) => status::run(&args, options),
        Command::Top(args) => top::run(&args, options),
        Command::History(args) => history::run(&args, options),
        Command::Report(args) => report::run(&args, options),
        Command::Set { key, value } => change(Request::Set { key, value }),
        Command::Reset { key } => change(Request::Reset { key }),
        Command::Pin(args) => change(args.into()),
        Command::Unpin(args) => change(args.into()),
        Command::Pause => change(Request::Pause),
        Command::Resume => change(Request::Resume),
        Command::Reload => change(Request::Reload),
        Command::Engine(command) => change(Request::Engine { action: command.into() }),
    }?;
    Ok(ExitCode::SUCCESS)
}

impl From<EngineCommand> for EngineAction {
    fn from(command: EngineCommand) -> Self {
        match command {
            EngineCommand::Start => Self::Start,
            EngineCommand::Stop => Self::Stop,
            EngineCommand::Restart => Self::Restart,
        }
    }
}
