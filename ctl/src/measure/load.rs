//! What pgbench is asked to do.

use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use clap::ValueEnum;
use numasteer_model::analysis::sweep::Workload;

use crate::failure::BadInput;

/// One small insert a transaction, so that nothing but the commit limits it.
const COMMIT_BOUND: &str =
    "INSERT INTO pgbench_history (tid, bid, aid, delta) VALUES (1, 1, :client_id, 0);\n";

#[derive(clap::Args)]
#[command(next_help_heading = "Load")]
pub struct LoadArgs {
    /// A built-in workload
    #[arg(long, value_enum, default_value_t = Builtin::ReadWrite)]
    workload: Builtin,
    /// A pgbench script of your own
    #[arg(long, value_name = "FILE", conflicts_with = "workload")]
    script: Option<PathBuf>,
    /// SQL that sets the scratch database up for --script, after pgbench's tables are made
    #[arg(long, value_name = "FILE", requires = "script")]
    init: Option<PathBuf>,
    /// How statements are sent
    #[arg(long, value_enum, default_value_t = Protocol::Simple)]
    protocol: Protocol,
    /// pgbench's scale, about 15 MB each [default: twice the cores, at least 10]
    #[arg(long, value_parser = clap::value_parser!(u32).range(1..))]
    scale: Option<u32>,
}

#[derive(clap::Args, Clone, Copy)]
#[command(next_help_heading = "Runs")]
pub struct RunArgs {
    /// Runs of each measurement; telling a fast mode from a slow one takes 4
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u32).range(1..=1000))]
    pub runs: u32,
    /// The length of one run
    #[arg(long, value_name = "TIME", default_value = "10s", value_parser = seconds)]
    pub duration: Duration,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Builtin {
    /// pgbench's select-only
    ReadOnly,
    /// pgbench's tpcb-like
    ReadWrite,
    /// One small insert in each transaction
    Commit,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Protocol {
    Simple,
    Prepared,
}

pub enum Script {
    Builtin(&'static str),
    Text(String),
}

pub struct Load {
    pub workload: Workload,
    pub script: Script,
    pub init: Option<String>,
}

impl LoadArgs {
    pub fn commit_bound() -> Self {
        let (workload, protocol) = (Builtin::Commit, Protocol::Prepared);
        Self { workload, script: None, init: None, protocol, scale: Some(1) }
    }

    pub fn resolve(&self, cores: u32, duration: Duration) -> anyhow::Result<Load> {
        let read = |path: &PathBuf| {
            fs::read_to_string(path).map_err(|why| BadInput(format!("{}: {why}", path.display())))
        };
        let own = self.script.as_ref().map(read).transpose()?;
        let script = match (&own, self.workload) {
            (Some(text), _) => Script::Text(text.clone()),
            (None, Builtin::ReadOnly) => Script::Builtin("select-only"),
            (None, Builtin::ReadWrite) => Script::Builtin("tpcb-like"),
            (None, Builtin::Commit) => Script::Text(COMMIT_BOUND.into()),
        };
        let workload = Workload {
            name: if own.is_some() { "script".into() } else { name_of(self.workload) },
            script: own,
            protocol: name_of(self.protocol),
            scale: self.scale.unwrap_or((2 * cores).max(10)),
            run_seconds: duration.as_secs(),
        };
        Ok(Load { workload, script, init: self.init.as_ref().map(read).transpose()? })
    }
}

impl Load {
    pub fn is_prepared(&self) -> bool {
        self.workload.protocol == name_of(Protocol::Prepared)
    }

    pub fn duration(&self) -> Duration {
        Duration::from_secs(self.workload.run_seconds)
    }
}

fn name_of(choice: impl ValueEnum) -> String {
    choice.to_possible_value().map(|value| value.get_name().into()).unwrap_or_default()
}

/// `30`, `30s` or `2min`. pgbench counts in whole seconds.
pub fn seconds(text: &str) -> Result<Duration, String> {
    let time = text.parse().map(Duration::from_secs).or_else(|_| humantime::parse_duration(text));
    time.ok()
        .filter(|time| time.subsec_nanos() == 0 && (1..=86_400).contains(&time.as_secs()))
        .ok_or_else(|| "give whole seconds, from 1s to 24h".into())
}

/// A parser for `--clients`.
pub fn client_count() -> clap::builder::RangedI64ValueParser<u32> {
    clap::value_parser!(u32).range(1..=100_000)
}

/// Rising, with none twice.
pub fn in_order(counts: &[u32]) -> Vec<u32> {
    counts.iter().copied().collect::<std::collections::BTreeSet<_>>().into_iter().collect()
}
