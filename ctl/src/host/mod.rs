//! Commands about the host and its policies, which need no daemon.

mod apply;
mod check;
mod doctor;
mod import_tuned;
mod plan;
mod render;
mod replacing;
mod rollback;
mod session;
mod snapshot;
mod topology;
mod verify;

use std::path::PathBuf;
use std::process::ExitCode;

use session::Session;

use crate::failure::BadInput;
use crate::{CommonOptions, measure, output};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Show the nodes, their CPUs and memory, and the distances between them
    Topology,
    /// Check a policy, and that this host can satisfy it
    Check(PolicyArgument),
    /// Show what apply would change, and why; needs no root
    Plan(PolicyArgument),
    /// Tune the host as a policy says, through the daemon if one runs
    ///
    /// Each original is recorded first, and a failed write undoes the earlier ones. What an
    /// earlier policy set and this one does not mention goes back to its original.
    Apply(PolicyArgument),
    /// Compare the host with a policy, one row a key; exits 1 on a difference
    Verify(PolicyArgument),
    /// Restore what apply changed, except what somebody else has changed since
    Rollback,
    /// Review the host and the PostgreSQL servers on it; changes nothing
    Doctor {
        /// Review only the cluster in this directory
        #[arg(long, value_name = "DIR")]
        data_dir: Option<PathBuf>,
    },
    /// Save what --root reads, so that this host can be planned on another machine
    Snapshot {
        /// A new .tar.gz file, or a new directory
        #[arg(default_value = "numasteer-snapshot.tar.gz")]
        output: PathBuf,
        /// Also save the files that this policy's `sysfs` map names
        #[arg(long, value_name = "POLICY")]
        policy: Option<String>,
    },
    /// Print a TuneD profile as a policy, and list what could not be carried over
    ImportTuned {
        /// A profile's name, its directory or its tuned.conf
        profile: String,
    },
    /// List the shipped policies, or print one
    Policies {
        /// The policy to print
        name: Option<String>,
    },
    /// Print the JSON Schema of a policy file, for editors
    Schema,
}

#[derive(clap::Args)]
pub struct PolicyArgument {
    /// A policy file, or the name of a shipped policy (see `numasteerctl policies`)
    #[arg(default_value = "/etc/numasteer/policy.yaml")]
    policy: String,
}

pub fn run(command: Command, options: &CommonOptions) -> anyhow::Result<ExitCode> {
    if options.cluster.is_some() && !matches!(command, Command::Doctor { data_dir: None }) {
        anyhow::bail!(BadInput(
            "this command is not about one cluster: leave out --cluster".into()
        ));
    }
    let session = Session::open(options)?;
    let succeeded = match command {
        Command::Topology => topology::run(&session).map(|()| true),
        Command::Check(argument) => check::run(&session, &argument.policy).map(|()| true),
        Command::Plan(argument) => plan::run(&session, &argument.policy),
        Command::Apply(argument) => apply::run(&session, &argument.policy).map(|()| true),
        Command::Verify(argument) => verify::run(&session, &argument.policy),
        Command::Rollback => rollback::run(&session),
        Command::Doctor { data_dir } => {
            let data_dir =
                data_dir.map(Ok).or_else(|| measure::data_dir_of_cluster(options).transpose());
            doctor::run(&session, data_dir.transpose()?.as_deref()).map(|()| true)
        }
        Command::Snapshot { output, policy } => {
            snapshot::run(&session, &output, policy.as_deref()).map(|()| true)
        }
        Command::ImportTuned { profile } => import_tuned::run(&session, &profile).map(|()| true),
        Command::Policies { name } => check::shipped(options, name.as_deref()).map(|()| true),
        Command::Schema => {
            Ok(output::json(&numasteer_model::policy::json_schema()).map(|()| true)?)
        }
    }?;
    Ok(if succeeded { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
