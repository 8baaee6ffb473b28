//! `forecast`

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use numasteer_linux::tuning::{Root, facts};
use numasteer_model::forecast::{Forecast, Forecaster, Verdict};
use numasteer_model::policy::{ClusterPolicy, Policy};
use numasteer_model::protocol::Request;
use numasteer_model::recording::{Frame, Surveys};
use numasteer_model::status::{EngineState, Status};
use numasteer_model::text::percent;
use numasteer_model::{Bytes, ClusterName};
use serde::Serialize;
use serde_json::{Value, json};

use super::file::{self, Recording};
use super::watch::{self, Watch};
use crate::live::client;
use crate::live::wording::labelled;
use crate::measure::progress::{self, Progress};
use crate::{CommonOptions, output, review};

const PROGRESS_EVERY: Duration = Duration::from_secs(5);
const NO_PROMISE: &str = "This forecasts where accesses go and who waits, not a gain in tps.\n\
                          `numasteerctl bench compare --live` measures that.";

#[derive(clap::Args)]
pub struct Args {
    /// A policy file, or the name of a shipped policy [default: look for the best]
    policy: Option<String>,
    /// How long to watch; Ctrl-C ends it early
    #[arg(long, value_name = "TIME", default_value = "60s", value_parser = watch::duration)]
    duration: Duration,
    /// Read a file from `numasteerctl record` instead of watching
    #[arg(long, value_name = "FILE", conflicts_with_all = ["duration", "data_dir"])]
    recording: Option<PathBuf>,
    /// Watch only the cluster in this directory
    #[arg(long, short = 'D', value_name = "DIR")]
    data_dir: Option<PathBuf>,
}

#[derive(Serialize)]
struct Forecasts<'a> {
    /// As in `status`, the top level is about the first cluster.
    #[serde(flatten)]
    first: &'a Forecast,
    observations: u64,
    clusters: &'a [Forecast],
}

pub struct Watched {
    observations: u64,
    pub forecasts: Vec<Forecast>,
    /// Of the daemon that watched.
    pub status: Status,
}

struct Gathered {
    policy: Option<Policy>,
    forecaster: Forecaster,
    observations: u64,
}

pub fn run(args: &Args, options: &CommonOptions) -> Result<()> {
    let (observations, mut clusters) = match (&args.recording, args.policy.as_deref()) {
        (Some(path), policy) => read(path, policy)?,
        (None, Some(path)) if is_recording(path.as_ref()) => read(path.as_ref(), None)?,
        (None, _) => watch_live(args, options)?,
    };
    if clusters.is_empty() {
        bail!("no cluster ran that could be observed; run as root, or as the cluster's owner");
    }
    file::keep_named(&mut clusters, options.cluster.as_ref(), |it| &it.name)?;
    let all = Forecasts { first: &clusters[0], observations, clusters: &clusters };
    Ok(output::show(options, &all, text)?)
}

/// A policy may come through a pipe, which can be read only once.
fn is_recording(path: &Path) -> bool {
    path.is_file() && Recording::open(path).is_ok()
}

fn read(path: &Path, policy: Option<&str>) -> Result<(u64, Vec<Forecast>)> {
    let mut recording = Recording::open(path)?;
    let mut gathered = Gathered::new(file::load_policy(policy, &recording.header().facts)?);
    while let Some((frame, surveys)) = recording.next_frame()? {
        gathered.add(frame, surveys)?;
    }
    let mut forecasts = gathered.forecaster.finish();
    for forecast in forecasts.iter_mut().filter(|it| it.verdict == Verdict::NothingToGain) {
        forecast.notes.push("a recording does not show what huge pages would gain".into());
    }
    Ok((gathered.observations, forecasts))
}

fn watch_live(args: &Args, options: &CommonOptions) -> Result<(u64, Vec<Forecast>)> {
    watch::require_live_host(options)?;
    let policy = file::load_policy(args.policy.as_deref(), &facts::read(&Root::live())?)?;
    let Watched { observations, mut forecasts, status } =
        watch_clusters(options, args.duration, args.data_dir.as_deref(), policy.clone())?;
    for forecast in &mut forecasts {
        let cluster = status.clusters.iter().find(|it| it.name == forecast.name);
        let Some(dir) = cluster.and_then(|it| it.engine.data_dir.as_ref()) else { continue };
        let given = policy.as_ref().map(|it| it.of(&forecast.name).unwrap_or(&it.defaults));
        match review::small_pages(options, &status, dir) {
            Ok(Some(small)) => forecast.add_huge_pages(small, given),
            Ok(None) => {}
            Err(why) => {
                forecast.notes.push(format!("what huge pages would gain is unknown: {why:#}"))
            }
        }
    }
    Ok((observations, forecasts))
}

/// What placement and classes would do. Without `data_dir` it goes by a running daemon, if any.
pub fn watch_clusters(
    options: &CommonOptions,
    duration: Duration,
    data_dir: Option<&Path>,
    policy: Option<Policy>,
) -> Result<Watched> {
    let own_policy = match data_dir {
        None if a_daemon_watches(options)? => None,
        dir => {
            let dir = dir.map(std::path::absolute).transpose()?;
            Some(only_watching(policy.as_ref(), dir).to_string())
        }
    };
    let mut watch = Watch::begin(options, own_policy.as_deref())?;
    let mut gathered = Gathered::new(policy);
    let (mut progress, mut due) = (Progress::new(duration), Instant::now());
    let followed = watch.follow(duration, |frame, surveys| {
        let clusters = frame.observation.clusters.len();
        if Instant::now() >= due {
            due += PROGRESS_EVERY;
            let plural = if clusters == 1 { "" } else { "s" };
            progress.step(&format!("watching {clusters} cluster{plural}"), PROGRESS_EVERY);
        }
        gathered.add(frame, surveys)
    });
    drop(progress);
    match followed {
        Err(why) if gathered.observations == 0 => return Err(why),
        Err(why) => progress::warn(&format!("it ended early: {why:#}")),
        Ok(()) => {}
    }
    let mut forecasts = gathered.forecaster.finish();
    // The daemon knows why it could not sample, or had no SQL access.
    let status: Status = watch.ask(&Request::Status.into()).unwrap_or_default();
    for forecast in forecasts.iter_mut().filter(|it| it.verdict == Verdict::Unknown) {
        let its = status.clusters.iter().filter(|it| it.name == forecast.name);
        forecast.notes.extend(its.flat_map(|it| it.limitations.clone()));
    }
    Ok(Watched { observations: gathered.observations, forecasts, status })
}

fn a_daemon_watches(options: &CommonOptions) -> Result<bool> {
    let status = client::ask_if_running::<Status>(options, Request::Status)?;
    Ok(status.is_some_and(|status| {
        status.clusters.iter().any(|it| it.engine.state == EngineState::Running)
    }))
}

/// A policy that attaches to the clusters of `given`, under its names, and changes nothing.
fn only_watching(given: Option<&Policy>, data_dir: Option<PathBuf>) -> Value {
    let none = Policy::default();
    let given = given.unwrap_or(&none);
    let attach = |policy: &ClusterPolicy, dir: Option<&PathBuf>| {
        let dir = dir.map(|dir| dir.to_string_lossy());
        json!({"mode": "attach", "data_dir": dir, "sql_user": policy.engine.sql_user})
    };
    let data_dir = data_dir.as_ref().or(given.defaults.engine.data_dir.as_ref());
    let mut policy = json!({
        "version": 1, "placement": {"strategy": "off"}, "memory": {"huge_pages": "off"},
        "engine": attach(&given.defaults, data_dir),
    });
    if given.has_clusters && given.others.is_none() {
        let is_wanted = |name: &ClusterName, its: &ClusterPolicy| {
            given.of(name).is_none_or(|it| it.engine.standby_of.is_none())
                && data_dir.is_none_or(|dir| its.engine.data_dir.as_ref() == Some(dir))
        };
        for (name, its) in given.named.iter().filter(|(name, its)| is_wanted(name, its)) {
            let engine = &mut policy["clusters"][name.as_str()]["engine"];
            *engine = attach(its, its.engine.data_dir.as_ref());
            engine["port"] = its.engine.port.into();
        }
    } else if data_dir.is_none() {
        policy["clusters"] = "all".into();
    }
    policy
}

impl Gathered {
    fn new(policy: Option<Policy>) -> Self {
        Self { forecaster: Forecaster::new(policy.clone()), policy, observations: 0 }
    }

    fn add(&mut self, frame: Frame, surveys: Surveys) -> Result<()> {
        file::check_fit(self.policy.take().as_ref(), &frame.observation)?;
        self.forecaster.add(frame, surveys);
        self.observations += 1;
        Ok(())
    }
}

fn text(Forecasts { clusters, .. }: &Forecasts) -> String {
    let described: Vec<String> = clusters.iter().map(describe).collect();
    format!("{}\n{NO_PROMISE}", described.join("\n"))
}

fn describe(forecast: &Forecast) -> String {
    let verdict = match forecast.verdict {
        Verdict::WouldHelp => "would help",
        Verdict::NothingToGain => "nothing to gain",
        _ => "unknown",
    };
    let remote = match (forecast.remote_share, forecast.expected_remote_share) {
        (Some(now), Some(then)) => {
            format!("{} of buffer accesses now, {} afterwards", percent(now), percent(then))
        }
        (Some(now), None) => format!("{} of buffer accesses now", percent(now)),
        (None, _) => "unavailable".into(),
    };
    let moves = match forecast.move_bytes.zip(forecast.move_seconds) {
        Some((Bytes::ZERO, _)) => "nothing".into(),
        Some((bytes, seconds)) => {
            let time = humantime::format_duration(Duration::from_secs(seconds.ceil() as u64));
            format!("{} of shared memory, in {time} at the move budget", bytes.human())
        }
        None => "unavailable".into(),
    };
    let mut text = labelled("Cluster", forecast.name.as_str())
        + &labelled("Verdict", &format!("{verdict}: {}", forecast.reason))
        + &labelled("Remote", &remote)
        + &labelled("Moves", &moves);
    let away = forecast.away_from_packets_share.zip(forecast.expected_away_from_packets_share);
    if let Some([now, then]) = away.map(|shares| <[f64; 2]>::from(shares).map(percent)) {
        let away = format!("{now} of busy backends are away from theirs now, {then} afterwards");
        text += &labelled("Packets", &away);
    }
    if let Some(small) = &forecast.huge_pages {
        let expected = format!("{}. Expected of huge pages: {}", small.evidence, small.expected);
        text += &labelled("Pages", &expected);
    }
    // Not wrapped, so that it can be pasted.
    for (at, line) in forecast.policy.iter().flat_map(|policy| policy.lines()).enumerate() {
        let label = if at == 0 { "Policy" } else { "" };
        text += &format!("{label:11}{}\n", numasteer_model::text::printable(line));
    }
    text + &forecast.notes.iter().map(|note| labelled("Note", note)).collect::<String>()
}
