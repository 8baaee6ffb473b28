//! `waits`: what the server's busy sessions are waiting for now.

use std::process::ExitCode;
use std::time::{Duration, Instant};

use numasteer_controllers::watch::others::Others;
use numasteer_linux::steering::{affinity, load::host_ticks};
use numasteer_model::analysis::wait_class::WaitClass;
use numasteer_model::analysis::waits::{RankedWait, WaitProfile};
use numasteer_model::protocol::Request;
use numasteer_model::status::{RegionStatus, Status};
use numasteer_model::watch::{Host, OtherProcess};
use serde::Serialize;

use super::interrupt::Interrupt;
use super::sampler::WaitSampler;
use super::target::{ServerArgs, Target};
use super::{load, render};
use crate::live::client;
use crate::{CommonOptions, output};

const SAMPLE_EVERY: Duration = Duration::from_millis(50);
const SCAN_EVERY: Duration = Duration::from_secs(10);
/// A client or a backend that is queued for a CPU looks like a slow client.
const CROWDED: &str = "Other processes fill the CPUs, and sessions queue behind them. List their units under neighbours, or run them elsewhere.";

#[derive(clap::Args)]
#[group(id = "waits")]
pub struct Args {
    /// How long to sample; Ctrl-C ends it early
    #[arg(long, value_name = "TIME", default_value = "5s", value_parser = load::seconds)]
    duration: Duration,
    /// Only this database's sessions
    #[arg(long, short, value_name = "NAME")]
    database: Option<String>,
    #[command(flatten)]
    server: ServerArgs,
}

#[derive(Serialize)]
pub struct Outcome {
    pub samples: u64,
    pub seconds: f64,
    pub waits: Vec<RankedWait>,
    /// Those that crowd the server's CPUs, if any do.
    pub other_processes: Vec<OtherProcess>,
    /// The daemon's hottest shared structures.
    pub regions: Option<Vec<RegionStatus>>,
    pub regions_reason: Option<String>,
}

pub fn run(args: &Args, options: &CommonOptions) -> anyhow::Result<ExitCode> {
    let target = Target::to_watch(&args.server, options)?;
    let mut sampler = WaitSampler::open(&target, args.database.as_deref(), SAMPLE_EVERY)?;
    let (interrupt, began) = (Interrupt::watch()?, Instant::now());
    let mut profile = WaitProfile::default();
    let (ticks, mut others, mut scans) = (host_ticks()?, Others::default(), 0);
    let is_servers = |pid| pid == target.server.pid;
    while began.elapsed() < args.duration && interrupt.check().is_ok() {
        if began.elapsed() >= scans * SCAN_EVERY {
            others.scan(&is_servers, false);
            scans += 1;
        }
        sampler.sample_if_due(&mut profile)?;
        std::thread::sleep(SAMPLE_EVERY);
    }
    let seconds = began.elapsed().as_secs_f64();
    others.scan(&is_servers, false);
    let cpus = affinity::get(target.server.pid)?;
    let (busy, _) = host_ticks()?.cpus_since(&ticks, |cpu| cpus.contains(cpu));
    let host =
        Host { cpus: cpus.len() as f64, busy, others: others.commands(&cpus), ..Host::default() };
    let other_processes = host.crowd();
    let (regions, regions_reason) = match regions(&target, options) {
        Ok(regions) => (Some(regions), None),
        Err(why) => (None, Some(why)),
    };
    let (samples, mut waits) = (profile.samples, profile.ranked());
    for wait in waits.iter_mut().filter(|_| !other_processes.is_empty()) {
        if matches!(wait.class, WaitClass::Cpu | WaitClass::Client) {
            wait.remedy = CROWDED;
        }
    }
    let outcome = Outcome { samples, seconds, waits, other_processes, regions, regions_reason };
    output::show(options, &outcome, render::waits::text)?;
    Ok(ExitCode::SUCCESS)
}

/// Asked for after the sampling, so that both cover the same seconds.
fn regions(target: &Target, options: &CommonOptions) -> Result<Vec<RegionStatus>, String> {
    if target.daemon.as_ref().is_none_or(|status| status.first().engine.pid.is_none()) {
        return Err("no daemon samples this server's memory accesses".into());
    }
    let status: Status =
        client::call(&options.socket, &Request::Status).map_err(|error| format!("{error:#}"))?;
    match status.first().regions.clone() {
        regions if !regions.is_empty() => Ok(regions),
        _ => Err(status
            .first()
            .remote_share_reason
            .clone()
            .unwrap_or("there are no samples yet".into())),
    }
}
