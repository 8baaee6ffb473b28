//! `bench compare`: two saved sweeps, or two policies run in turns.

use std::path::Path;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::bail;
use numasteer_linux::clock::unix_time;
use numasteer_model::analysis::comparison::{Comparison, Design};
use numasteer_model::analysis::live::{FEWEST_BLOCKS, Verdict as LiveVerdict};
use numasteer_model::analysis::ratio::Verdict;
use numasteer_model::analysis::sweep::{Environment, Route, Sweep};
use numasteer_model::policy::shipped;
use numasteer_model::protocol::Request;
use numasteer_model::trial::Side;

use super::bench_database::BenchDatabase;
use super::candidate::{self, Candidate, TrialArgs};
use super::capacity::{free_connections, too_many, usable_poolers};
use super::engine::Engine;
use super::interrupt::Interrupt;
use super::load::{self, Load, LoadArgs, RunArgs};
use super::own_daemon::{IDLE_POLICY, OwnDaemon};
use super::progress::{Progress, warn};
use super::series::{LoadPoint, Series};
use super::target::{ServerArgs, Target};
use super::trial::{Daemon, Trial, with_cleanup};
use super::{environment, live, render, results};
use crate::failure::BadInput;
use crate::live::client;
use crate::{CommonOptions, output};

const WARM_UP: Duration = Duration::from_secs(30);

#[derive(clap::Args)]
#[group(id = "compare")]
#[command(mut_arg("runs", |runs| runs.default_value_if("live", "true", "12")))]
pub struct Args {
    /// A saved sweep, a policy file or a shipped policy's name
    before: String,
    /// The same kind of thing as BEFORE
    after: String,
    /// For policies: start no load, and compare what the running server does under each
    #[arg(long, conflicts_with_all = [
        "clients", "allow_restart", "workload", "script", "init", "protocol", "scale",
    ])]
    live: bool,
    /// Changes smaller than this count as no difference
    #[arg(long, value_name = "PERCENT", default_value_t = 2, value_parser = clap::value_parser!(u8).range(..100))]
    threshold: u8,
    /// For policies: client counts [default: twice the cores]
    #[arg(long, short, value_name = "N,N,…", value_delimiter = ',', value_parser = load::client_count())]
    clients: Vec<u32>,
    /// For policies: unmeasured load after each switch, while placement settles [default: 30s; with
    /// --live, 20s after pages have stopped moving, or 2s where placement is the same]
    #[arg(long, value_name = "TIME", value_parser = load::seconds)]
    warm_up: Option<Duration>,
    #[command(flatten)]
    trial: TrialArgs,
    #[command(flatten)]
    load: LoadArgs,
    #[command(flatten)]
    runs: RunArgs,
    #[command(flatten)]
    server: ServerArgs,
}

pub fn run(args: &Args, options: &CommonOptions) -> anyhow::Result<ExitCode> {
    if args.live {
        return run_live(args, options);
    }
    let saved = |source: &str| match shipped::text(source) {
        Some(_) => Ok(None),
        None => results::load(Path::new(source)),
    };
    let ([before, after], design) = match (saved(&args.before)?, saved(&args.after)?) {
        (Some(before), Some(after)) => ([before, after], Design::Separate),
        (None, None) => (run_in_turns(args, options)?, Design::Alternating),
        _ => bail!(BadInput("give two saved sweeps or two policies, not one of each".into())),
    };
    let found = Comparison::of(&before, &after, design, f64::from(args.threshold) / 100.0)
        .map_err(|why| BadInput(why.to_string()))?;
    output::show(options, &found, render::comparison::text)?;
    Ok(ExitCode::from(match found.verdict {
        Verdict::Improvement | Verdict::NoDifference => 0,
        Verdict::Regression => 1,
        Verdict::Inconclusive => 3,
    }))
}

fn run_live(args: &Args, options: &CommonOptions) -> anyhow::Result<ExitCode> {
    let sources = [Candidate::load(&args.before)?.source, Candidate::load(&args.after)?.source];
    if (args.runs.runs as usize) < FEWEST_BLOCKS {
        bail!(BadInput(format!("a live comparison needs --runs {FEWEST_BLOCKS} or more")));
    }
    let schedule = live::Schedule {
        blocks: args.runs.runs,
        turn: args.runs.duration,
        warm_up: args.warm_up,
        threshold: f64::from(args.threshold) / 100.0,
        ends_if_idle: false,
    };
    let (target, interrupt) = (Target::to_watch(&args.server, options)?, Interrupt::watch()?);
    let daemon = live::daemon_for(&target, args.trial.no_host, options, &interrupt)?;
    let outcome = live::compare(&schedule, &daemon, &interrupt, &target, sources.clone(), &sources);
    let (outcome, undone) = with_cleanup(outcome, daemon.finish())?;
    output::show(options, &outcome, render::live::text)?;
    undone?;
    Ok(ExitCode::from(match outcome.findings.verdict {
        LiveVerdict::Better | LiveVerdict::NoDifference => 0,
        LiveVerdict::Worse => 1,
        LiveVerdict::Inconclusive => 3,
    }))
}

fn run_in_turns(args: &Args, options: &CommonOptions) -> anyhow::Result<[Sweep; 2]> {
    let candidates = [Candidate::load(&args.before)?, Candidate::load(&args.after)?];
    let (RunArgs { runs, duration }, warm_up) = (args.runs, args.warm_up.unwrap_or(WARM_UP));
    if runs < 2 {
        bail!(BadInput("an interval needs --runs 2 or more".into()));
    }
    let cores = environment::cores()?;
    let load = args.load.resolve(cores, duration)?;
    let counts =
        if args.clients.is_empty() { vec![2 * cores] } else { load::in_order(&args.clients) };
    let now = unix_time();
    let mut sweeps =
        [(); 2].map(|()| Sweep::new(now, load.workload.clone(), Environment::default()));

    let interrupt = Interrupt::watch()?;
    let daemon = match client::call_if_running(&options.socket, &Request::Status)? {
        Some(overview) => {
            candidate::check_running_daemon(&candidates, &args.trial, &overview)?;
            Daemon::Running(options.socket.clone())
        }
        None => {
            let dir = Daemon::own_dir(options)?;
            candidate::check_without_daemon(&candidates, &dir)?;
            Daemon::Own(OwnDaemon::start(dir, IDLE_POLICY, args.trial.no_host, &interrupt)?)
        }
    };
    let begin = || Trial::begin(&daemon, candidates.each_ref().map(|it| it.source.clone()), true);
    let trial = match begin() {
        Ok(trial) => trial,
        Err(error) => return with_cleanup(Err(error), daemon.finish()).map(|(sweeps, _)| sweeps),
    };
    trial.lease.notes.iter().for_each(|note| warn(note));
    let mut engine = Engine::new(&daemon, &interrupt, args.trial.allow_restart);
    let mut progress = Progress::new((warm_up + duration * counts.len() as u32) * 2 * runs);
    let mut take_turns = || {
        for round in 1..=runs {
            // A B, then B A: a steady drift favours neither.
            for side in if round % 2 == 1 { [Side::A, Side::B] } else { [Side::B, Side::A] } {
                let (candidate, sweep) = (&candidates[side as usize], &mut sweeps[side as usize]);
                let turn = format!("round {round} of {runs}, {}", candidate.source);
                progress.step(&format!("{turn}: switching and warming up"), warm_up);
                trial.switch_to(side)?;
                let target = Target::beside(&args.server, Some(engine.prepare_for(candidate)?))?;
                let points = points(&target, &load, &counts)?;
                let bench = BenchDatabase::prepare(&target, &load, &interrupt)?;
                let mut series = Series::begin(&target, &bench, &points, warm_up)?;
                sweep.environment = environment::record(&target)?;
                for point in &points {
                    progress.step(&format!("{turn}: {}", render::clients(point.clients)), duration);
                    series.measure(point, duration, sweep)?;
                    trial.check()?;
                }
            }
        }
        anyhow::Ok(())
    };
    let measured = take_turns();
    drop(progress);
    let cleanup = if let Daemon::Running(_) = daemon {
        drop(trial);
        engine.restore()
    } else {
        // Our daemon can point a server that it launched only while a policy has that server, so a
        // lease that has lapsed is taken again.
        let again = trial.check().err().and_then(|_| begin().ok());
        let _ = again.as_ref().map(|trial| trial.switch_to(Side::A));
        daemon.finish()
    };
    with_cleanup(measured, cleanup)?.1.map(|()| sweeps)
}

/// A policy that has poolers is measured through them.
fn points(target: &Target, load: &Load, counts: &[u32]) -> anyhow::Result<Vec<LoadPoint>> {
    let (route, ports) = if target.pooler_ports().is_ok() {
        (Route::Pooled, usable_poolers(target, load).map_err(BadInput)?)
    } else {
        let room = free_connections(target)?;
        if let Some(&most) = counts.last().filter(|&&most| most > room) {
            bail!(too_many(most, room));
        }
        (Route::Direct, vec![target.endpoint.port])
    };
    Ok(counts.iter().map(|&clients| LoadPoint { route, clients, ports: ports.clone() }).collect())
}
