//! `waits`: what the server's busy sessions are waiting for now.

use std::process::ExitCode;
use std::time::{Duration, Instant};

use numasteer_model::analysis::waits::{RankedWait, WaitProfile};
use numasteer_model::protocol::Request;
use numasteer_model::status::{RegionStatus, Status};
use serde::Serialize;

use super::interrupt::Interrupt;
use super::sampler::WaitSampler;
use super::target::{ServerArgs, Target};
use super::{load, render};
use crate::live::client;
use crate::{CommonOptions, output};

const SAMPLE_EVERY: Duration = Duration::from_millis(50);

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
    /// The daemon's hottest shared structures.
    pub regions: Option<Vec<RegionStatus>>,
    pub regions_reason: Option<String>,
}

pub fn run(args: &Args, options: &CommonOptions) -> anyhow::Result<ExitCode> {
    let target = Target::to_watch(&args.server, options)?;
    let mut sampler = WaitSampler::open(&target, args.database.as_deref(), SAMPLE_EVERY)?;
    let (interrupt, began) = (Interrupt::watch()?, Instant::now());
    let mut profile = WaitProfile::default();
    while began.elapsed() < args.duration && interrupt.check().is_ok() {
        sampler.sample_if_due(&mut profile)?;
        std::thread::sleep(SAMPLE_EVERY);
    }
    let seconds = began.elapsed().as_secs_f64();
    let (regions, regions_reason) = match regions(&target, options) {
        Ok(regions) => (Some(regions), None),
        Err(why) => (None, Some(why)),
    };
    let (samples, waits) = (profile.samples, profile.ranked());
    let outcome = Outcome { samples, seconds, waits, regions, regions_reason };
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
