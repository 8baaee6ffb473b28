//! Commands that measure PostgreSQL: benchmarks and waits.

mod bench_database;
pub(crate) mod candidate;
mod capacity;
mod commit;
mod compare;
mod counter;
mod engine;
mod environment;
mod flush;
pub(crate) mod interrupt;
pub(crate) mod live;
pub(crate) mod load;
pub(crate) mod own_daemon;
mod pgbench;
pub(crate) mod progress;
pub(crate) mod render;
mod results;
mod sampler;
mod scratch;
mod series;
mod sweep;
pub(crate) mod target;
pub(crate) mod trial;
mod waits;
pub(crate) mod worker;

use std::process::ExitCode;

use anyhow::bail;

pub(crate) use self::target::data_dir_of_cluster;
use crate::CommonOptions;
use crate::failure::BadInput;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Benchmark PostgreSQL with pgbench, in a scratch database that is removed afterwards
    #[command(subcommand)]
    Bench(Bench),
    /// Sample what busy sessions wait for, by lock and by node, with the usual remedies
    Waits(waits::Args),
}

#[derive(clap::Subcommand)]
pub enum Bench {
    /// Find where throughput peaks and collapses as clients are added, and what they wait for
    Sweep(sweep::Args),
    /// Compare two saved sweeps, or two policies in turns, with --live under the server's own load; exits 1 on a regression, 3 if inconclusive
    Compare(compare::Args),
    /// Time the WAL device's flush, and try values of commit_delay around half of it
    Commit(commit::Args),
    /// Show a saved sweep again
    Report(results::Args),
}

pub fn run(command: Command, options: &CommonOptions) -> anyhow::Result<ExitCode> {
    if options.root.is_some() {
        bail!(BadInput("only the live host can be measured: leave out --root".into()));
    }
    match command {
        Command::Bench(Bench::Sweep(args)) => worker::run(|| sweep::run(&args, options)),
        Command::Bench(Bench::Compare(args)) => worker::run(|| compare::run(&args, options)),
        Command::Bench(Bench::Commit(args)) => worker::run(|| commit::run(&args, options)),
        Command::Bench(Bench::Report(args)) => results::run(&args, options),
        Command::Waits(args) => waits::run(&args, options),
    }
}
