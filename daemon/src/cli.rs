//! The command line.

use std::ffi::OsString;
use std::path::PathBuf;

use clap::Parser;
use log::LevelFilter;

/// Tune this host for PostgreSQL, and keep the server's workers near their memory.
///
/// Runs in the foreground. SIGHUP reloads the policy. SIGTERM and SIGINT free the backends' CPUs
/// and stop the daemon; PostgreSQL keeps running, and host settings stay.
#[derive(Parser, Clone, Debug)]
#[command(name = "numasteerd", version)]
#[command(after_help = "Exit status: 0 stopped; 1 failed; 2 bad usage or a bad policy.")]
pub struct Cli {
    /// A policy file, or the name of a shipped policy
    #[arg(long, value_name = "FILE|NAME", default_value = "/etc/numasteer/policy.yaml")]
    pub(crate) policy: String,
    /// Where the undo journal, the overrides and the private cluster are kept
    #[arg(long, value_name = "DIR", default_value = "/var/lib/numasteer")]
    pub(crate) state_dir: PathBuf,
    /// The control socket
    #[arg(long, value_name = "PATH", default_value = "/run/numasteer/control.sock")]
    pub(crate) socket: PathBuf,
    /// Skip the policy's host section: change no kernel setting
    #[arg(long)]
    pub(crate) no_host: bool,
    /// error, warn, info or debug
    #[arg(long, value_name = "LEVEL", default_value = "info", env = "NUMASTEER_LOG")]
    pub(crate) log_level: LevelFilter,
    /// Take back the pins and the memory policy that an earlier daemon left, and exit
    #[arg(long)]
    pub(crate) release: bool,
    /// With --release: no daemon will follow, so end the poolers and standbys too
    #[arg(long, requires = "release")]
    pub(crate) reset_segment: bool,
    /// Be the process that frees the backends if the daemon which started it dies or freezes
    #[arg(long, hide = true)]
    pub(crate) watchdog: bool,
    /// Be the process that adds what is on its standard input to the history
    #[arg(long, hide = true)]
    pub(crate) store: bool,
    /// Be the process that guards a standby
    #[arg(long, hide = true, num_args = 0.., allow_hyphen_values = true)]
    pub(crate) guard_standby: Option<Vec<OsString>>,
    /// Be the process that keeps the poolers' rules
    #[arg(long, hide = true, num_args = 0.., allow_hyphen_values = true)]
    pub(crate) keep_poolers: Option<Vec<OsString>>,
}
