//! `bench commit`: whether `commit_delay` helps this server's group commit.
//!
//! The values are tried in the benchmark's own sessions; the server's settings never change.

use std::collections::BTreeMap;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, bail};
use numasteer_model::analysis::commit::{DelayResult, DelayRuns, delays_to_try, judge};
use serde::Serialize;

use super::bench_database::{BenchDatabase, Spec};
use super::capacity::{free_connections, too_many};
use super::flush::{self, Flush};
use super::interrupt::Interrupt;
use super::load::{self, LoadArgs, RunArgs};
use super::progress::Progress;
use super::target::{ServerArgs, Target};
use super::{environment, render};
use crate::failure::BadInput;
use crate::{CommonOptions, output};

const LONGEST_FLUSH_TEST: Duration = Duration::from_secs(3);

#[derive(clap::Args)]
#[group(id = "commit")]
pub struct Args {
    /// Clients that commit at once [default: 4 times the cores, at least 16]
    #[arg(long, short, value_parser = load::client_count())]
    clients: Option<u32>,
    #[command(flatten)]
    runs: RunArgs,
    #[command(flatten)]
    server: ServerArgs,
}

#[derive(Serialize)]
pub struct Outcome {
    pub wal_sync_method: String,
    pub flushes: Vec<Flush>,
    pub clients: u32,
    /// The server's present value first.
    pub delays: Vec<DelayResult>,
    /// For `engine.settings`; empty if nothing won.
    pub settings: BTreeMap<&'static str, u32>,
    pub notes: Vec<String>,
}

struct Present {
    method: String,
    delay_us: u32,
    siblings: u32,
    commits_wait: bool,
}

pub fn run(args: &Args, options: &CommonOptions) -> anyhow::Result<ExitCode> {
    let RunArgs { runs, duration } = args.runs;
    if runs < 2 {
        bail!(BadInput("an interval needs --runs 2 or more".into()));
    }
    let target = Target::find(&args.server, options)?;
    let present = Present::read(&target)?;
    let (cores, room) = (environment::cores()?, free_connections(&target)?);
    let clients = args.clients.unwrap_or((4 * cores).max(16).min(room.max(1)));
    if clients > room {
        bail!(too_many(clients, room));
    }

    let interrupt = Interrupt::watch()?;
    let each = duration.min(LONGEST_FLUSH_TEST);
    let flush_tests = each * flush::METHODS.len() as u32;
    let mut progress = Progress::new(flush_tests + duration * 4 * runs);
    progress.step("timing the WAL device's flush", flush_tests);
    let flushes = flush::measure(&target, each, &interrupt)?;
    let in_use = flushes.iter().find(|flush| flush.wal_sync_method == present.method);
    let flush_us = (in_use.and_then(|flush| flush.microseconds))
        .with_context(|| format!("pg_test_fsync could not time {}", present.method))?;

    let load = LoadArgs::commit_bound().resolve(cores, duration)?;
    let bench = BenchDatabase::prepare(&target, &load, &interrupt)?;
    let untried = |delay_us| DelayRuns { delay_us, tps: vec![] };
    let mut tried: Vec<_> =
        delays_to_try(present.delay_us, flush_us).into_iter().map(untried).collect();
    for round in 1..=runs {
        // Each round starts one further on, so that no value is always the first.
        for offset in 0..tried.len() {
            let index = (offset + round as usize) % tried.len();
            let delay = tried[index].delay_us;
            progress.step(&format!("run {round} of {runs}: commit_delay {delay}"), duration);
            let session_options = Some(present.options_for(delay));
            let ports = &[target.endpoint.port];
            bench.vacuum()?;
            let spec = Spec { ports, clients, duration, expected_tps: None, session_options };
            tried[index].tps.push(bench.run(&spec, || Ok(()))?.tps);
        }
    }
    drop((bench, progress));

    let delays = judge(&tried);
    let winner = delays.iter().find(|delay| delay.won);
    let outcome = Outcome {
        settings: winner.map(|won| ("commit_delay", won.commit_delay_us)).into_iter().collect(),
        notes: present.notes(clients),
        wal_sync_method: present.method,
        flushes,
        clients,
        delays,
    };
    output::show(options, &outcome, render::commit::text)?;
    Ok(ExitCode::SUCCESS)
}

impl Present {
    fn read(target: &Target) -> anyhow::Result<Self> {
        let query = "SELECT current_setting('fsync')::bool, current_setting('wal_sync_method'),
                            current_setting('commit_delay')::int, current_setting('commit_siblings')::int,
                            current_setting('synchronous_commit') <> 'off', pg_is_in_recovery()";
        let row = target.settings_session()?.query_one(query, &[])?;
        if !row.try_get::<_, bool>(0)? {
            bail!(BadInput(
                "this server has fsync off: it has no flush for commits to share".into()
            ));
        }
        if row.try_get(5)? {
            bail!(BadInput("this server is a standby, where nothing commits".into()));
        }
        Ok(Self {
            method: row.try_get(1)?,
            delay_us: row.try_get::<_, i32>(2)?.try_into()?,
            siblings: row.try_get::<_, i32>(3)?.try_into()?,
            commits_wait: row.try_get(4)?,
        })
    }

    fn options_for(&self, delay_us: u32) -> String {
        let durable = if self.commits_wait { "" } else { " -c synchronous_commit=on" };
        format!("-c commit_delay={delay_us}{durable}")
    }

    fn notes(&self, clients: u32) -> Vec<String> {
        let too_few = (clients <= self.siblings).then(|| {
            format!(
                "No delay applies with {clients} clients: commit_siblings is {}.",
                self.siblings
            )
        });
        let asynchronous = (!self.commits_wait).then(|| {
            "The server has synchronous_commit off; this holds for sessions that turn it on.".into()
        });
        too_few.into_iter().chain(asynchronous).collect()
    }
}
