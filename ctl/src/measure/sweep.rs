//! `bench sweep`: throughput, latency and waits over client counts.

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::{Duration, SystemTime};

use anyhow::bail;
use numasteer_linux::clock::unix_time;
use numasteer_model::analysis::sweep::{Route, Sweep};

use super::bench_database::BenchDatabase;
use super::capacity::{free_connections, too_many, usable_poolers};
use super::interrupt::Interrupt;
use super::load::{self, Load, LoadArgs, RunArgs};
use super::progress::{Progress, warn};
use super::results::{self, Destination};
use super::series::{LoadPoint, Series};
use super::target::{ServerArgs, Target};
use super::{environment, render};
use crate::CommonOptions;
use crate::failure::BadInput;

#[derive(clap::Args)]
#[group(id = "sweep")]
pub struct Args {
    /// Client counts [default: 1, 2, 4 and so on, to 16 times the cores and at least 384]
    #[arg(long, short, value_name = "N,N,…", value_delimiter = ',', value_parser = load::client_count())]
    clients: Vec<u32>,
    /// How clients connect [default: both where the daemon runs poolers]
    #[arg(long, value_enum)]
    route: Option<Routes>,
    /// The result; the page goes beside it as .html [default: numasteer-sweep-TIME.json]
    #[arg(long, short, value_name = "FILE")]
    output: Option<PathBuf>,
    #[command(flatten)]
    load: LoadArgs,
    #[command(flatten)]
    runs: RunArgs,
    #[command(flatten)]
    server: ServerArgs,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Routes {
    Direct,
    Pooled,
    Both,
}

pub fn run(args: &Args, options: &CommonOptions) -> anyhow::Result<ExitCode> {
    let cores = environment::cores()?;
    let load = args.load.resolve(cores, args.runs.duration)?;
    let destination = Destination::check(args.output.clone().unwrap_or_else(default_name))?;
    let target = Target::find(&args.server, options)?;
    let now = unix_time();
    let mut sweep = Sweep::new(now, load.workload.clone(), environment::record(&target)?);
    let points = plan(args, &target, &load, cores, &mut sweep.notes)?;

    let measured = measure(&target, &load, &points, args.runs.runs, &mut sweep);
    if let Err(error) = &measured {
        sweep.points.retain(|point| !point.runs.is_empty());
        sweep.notes.push(format!("The sweep was cut short: {error:#}"));
    }
    if !sweep.points.is_empty() {
        let saved = destination.save(&sweep);
        if measured.is_ok() {
            results::show(&sweep, options)?;
        }
        saved?;
        warn(&format!("saved {} and {}", destination.json.display(), destination.page.display()));
    }
    measured.map(|()| ExitCode::SUCCESS)
}

fn default_name() -> PathBuf {
    let now = humantime::format_rfc3339_seconds(SystemTime::now()).to_string();
    format!("numasteer-sweep-{}.json", now.replace([':', '-'], "")).into()
}

fn plan(
    args: &Args,
    target: &Target,
    load: &Load,
    cores: u32,
    notes: &mut Vec<String>,
) -> anyhow::Result<Vec<LoadPoint>> {
    let has_poolers = target.daemon.as_ref().is_some_and(|it| !it.first().poolers.is_empty());
    let pooled = match (args.route, usable_poolers(target, load)) {
        (Some(Routes::Direct), _) => None,
        (_, Ok(ports)) => Some(ports),
        (Some(_), Err(why)) => bail!(BadInput(why)),
        (None, Err(why)) => {
            notes.extend(has_poolers.then(|| format!("No pooled runs: {why}.")));
            None
        }
    };
    let mut counts = match args.clients.is_empty() {
        true => default_counts(cores),
        false => load::in_order(&args.clients),
    };
    let room = free_connections(target)?;
    let most = counts.last().copied().unwrap_or(0);
    let direct = args.route != Some(Routes::Pooled);
    if direct && most > room {
        if room == 0 || (pooled.is_none() && !args.clients.is_empty()) {
            bail!(too_many(most, room));
        }
        notes.push(format!("No direct runs above {room} clients: max_connections allows no more."));
        if args.clients.is_empty() {
            counts = load::in_order(&[&counts[..], &[room]].concat());
        }
    }
    let stops_at = |&clients: &u32| {
        let ports = vec![target.endpoint.port];
        let direct = (direct && clients <= room).then_some(LoadPoint {
            route: Route::Direct,
            clients,
            ports,
        });
        direct.into_iter().chain(pooled.clone().map(|ports| LoadPoint {
            route: Route::Pooled,
            clients,
            ports,
        }))
    };
    Ok(counts.iter().flat_map(stops_at).collect())
}

fn default_counts(cores: u32) -> Vec<u32> {
    let most = (16 * cores).max(384);
    let doubling = (0..).map(|power| 1 << power).take_while(|&count| count < most);
    load::in_order(&doubling.chain([2 * cores, most]).collect::<Vec<_>>())
}

/// Goes round all the points again and again, so that a slow minute does not hit just one.
fn measure(
    target: &Target,
    load: &Load,
    points: &[LoadPoint],
    runs: u32,
    sweep: &mut Sweep,
) -> anyhow::Result<()> {
    let interrupt = Interrupt::watch()?;
    let duration = load.duration();
    let mut progress = Progress::new(duration * (1 + runs * points.len() as u32));
    progress.step("filling the scratch database", Duration::ZERO);
    let bench = BenchDatabase::prepare(target, load, &interrupt)?;
    progress.step("warming up", duration);
    let mut series = Series::begin(target, &bench, points, duration)?;
    for round in 1..=runs {
        for point in points {
            let (clients, route) = (render::clients(point.clients), point.route);
            progress.step(&format!("run {round} of {runs}: {clients}, {route}"), duration);
            series.measure(point, duration, sweep)?;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    #[test]
    fn default_counts_include_twice_the_cores_and_go_far_past_them() {
        assert_eq!(super::default_counts(2), [1, 2, 4, 8, 16, 32, 64, 128, 256, 384]);
        assert_eq!(super::default_counts(60)[6..], [64, 120, 128, 256, 512, 960]);
    }
}
