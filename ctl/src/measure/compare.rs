//! `bench compare`: two saved sweeps, or two policies run in turns.

use std::path::Path;
use std::process::ExitCode;
use std::time::{Duration, UNIX_EPOCH};

use anyhow::bail;
use numasteer_model::analysis::comparison::{Comparison, Design};
use numasteer_model::analysis::ratio::Verdict;
use numasteer_model::analysis::sweep::{Environment, Route, Sweep};
use numasteer_model::policy::shipped;

use super::bench_database::BenchDatabase;
use super::capacity::{free_connections, too_many, usable_poolers};
use super::interrupt::Interrupt;
use super::load::{self, Load, LoadArgs, RunArgs};
use super::progress::Progress;
use super::series::{Series, Stop};
use super::switcher::{Candidate, SwitchArgs, Switcher};
use super::target::{ServerArgs, Target};
use super::{environment, live, render, results};
use crate::failure::BadInput;
use crate::{CommonOptions, output};

const WARM_UP: Duration = Duration::from_secs(30);

#[derive(clap::Args)]
#[group(id = "compare")]
#[command(mut_arg("runs", |runs| runs.default_value_if("live", "true", "12")))]
pub struct Args {
    /// A saved sweep, a policy file or a shipped policy's name
    pub(super) before: String,
    /// The same kind of thing as BEFORE
    pub(super) after: String,
    /// For policies: start no load, and compare what the running server does under each
    #[arg(long, conflicts_with_all = [
        "clients", "allow_restart", "workload", "script", "init", "protocol", "scale",
    ])]
    live: bool,
    /// Changes smaller than this count as no difference
    #[arg(long, value_name = "PERCENT", default_value_t = 2, value_parser = clap::value_parser!(u8).range(..100))]
    pub(super) threshold: u8,
    /// For policies: client counts [default: twice the cores]
    #[arg(long, short, value_name = "N,N,…", value_delimiter = ',', value_parser = load::client_count())]
    clients: Vec<u32>,
    /// For policies: unmeasured load after each switch, while placement settles [default: 30s; with
    /// --live, 20s after pages have stopped moving, or 2s where placement is the same]
    #[arg(long, value_name = "TIME", value_parser = load::seconds)]
    pub(super) warm_up: Option<Duration>,
    #[command(flatten)]
    pub(super) switching: SwitchArgs,
    #[command(flatten)]
    load: LoadArgs,
    #[command(flatten)]
    pub(super) runs: RunArgs,
    #[command(flatten)]
    pub(super) server: ServerArgs,
}

pub fn run(args: &Args, options: &CommonOptions) -> anyhow::Result<ExitCode> {
    if args.live {
        return live::run(args, options);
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
    let now = UNIX_EPOCH.elapsed()?.as_secs();
    let mut sweeps =
        [(); 2].map(|()| Sweep::new(now, load.workload.clone(), Environment::default()));

    let interrupt = Interrupt::watch()?;
    let mut switcher = Switcher::begin(&candidates, &args.switching, options, &interrupt)?;
    let mut progress = Progress::new((warm_up + duration * counts.len() as u32) * 2 * runs);
    let mut take_turns = || {
        for round in 1..=runs {
            // A B, then B A: a steady drift favours neither.
            for side in if round % 2 == 1 { [0, 1] } else { [1, 0] } {
                let (candidate, sweep) = (&candidates[side], &mut sweeps[side]);
                let turn = format!("round {round} of {runs}, {}", candidate.source);
                progress.step(&format!("{turn}: switching and warming up"), warm_up);
                let target = Target::beside(&args.server, Some(switcher.switch_to(candidate)?))?;
                let stops = stops(&target, &load, &counts)?;
                let bench = BenchDatabase::prepare(&target, &load, &interrupt)?;
                let mut series = Series::begin(&target, &bench, &stops, warm_up)?;
                sweep.environment = environment::record(&target)?;
                for stop in &stops {
                    progress.step(&format!("{turn}: {}", render::clients(stop.clients)), duration);
                    series.visit(stop, duration, sweep)?;
                }
            }
        }
        anyhow::Ok(())
    };
    let measured = take_turns();
    drop(progress);
    match (measured, switcher.undo()) {
        (Err(error), Err(undoing)) => bail!("{error:#}\n{undoing:#}"),
        (measured, undone) => measured.and(undone).map(|()| sweeps),
    }
}

/// A policy that has poolers is measured through them.
fn stops(target: &Target, load: &Load, counts: &[u32]) -> anyhow::Result<Vec<Stop>> {
    let (route, ports) = if target.pooler_ports().is_ok() {
        (Route::Pooled, usable_poolers(target, load).map_err(BadInput)?)
    } else {
        let room = free_connections(target)?;
        if let Some(&most) = counts.last().filter(|&&most| most > room) {
            bail!(too_many(most, room));
        }
        (Route::Direct, vec![target.endpoint.port])
    };
    Ok(counts.iter().map(|&clients| Stop { route, clients, ports: ports.clone() }).collect())
}
