//! Following what a daemon observes: the one that runs, or one of our own that only looks.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use numasteer_model::ClusterName;
use numasteer_model::protocol::{Envelope, Frames, Request};
use numasteer_model::recording::{Frame, Survey, Surveys, Topic};
use serde::de::DeserializeOwned;
use tempfile::TempDir;

use crate::failure::BadInput;
use crate::live::client;
use crate::measure::interrupt::Interrupt;
use crate::measure::own_daemon::OwnDaemon;
use crate::{CommonOptions, review};

pub const EVERY_CLUSTER: &str =
    "version: 1\nclusters: all\nplacement: {strategy: off}\nmemory: {huge_pages: off}\n";
const ASK_EVERY: Duration = Duration::from_millis(500);
const SURVEYS: [(Topic, Duration); 2] =
    [(Topic::Pages, Duration::from_secs(600)), (Topic::Queries, Duration::from_secs(15))];

pub struct Watch {
    socket: PathBuf,
    interrupt: Interrupt,
    /// The daemon ends before its directory goes.
    _own: Option<(OwnDaemon, TempDir)>,
    from: u64,
    /// Of the operator's policy, which a daemon of our own does not know.
    has_classes: bool,
    surveyed: BTreeMap<(ClusterName, Topic), Instant>,
    /// Observations that the daemon had dropped by the time they were asked for.
    pub missed: u64,
}

pub fn duration(text: &str) -> Result<Duration, String> {
    let text = if text.parse::<u32>().is_ok() { format!("{text}s") } else { text.into() };
    let duration = humantime::parse_duration(&text).map_err(|error| error.to_string())?;
    let sensible = Duration::from_secs(1)..=Duration::from_secs(86_400);
    sensible.contains(&duration).then_some(duration).ok_or_else(|| "give 1s to 24h".into())
}

pub fn require_live_host(options: &CommonOptions) -> Result<()> {
    if options.root.is_some() {
        bail!(BadInput("only the live host can be watched: leave out --root".into()));
    }
    Ok(())
}

impl Watch {
    /// With `own_policy` it starts a daemon for the purpose.
    pub fn begin(options: &CommonOptions, own_policy: Option<&str>) -> Result<Self> {
        let interrupt = Interrupt::watch()?;
        let start = |policy| {
            let scratch = tempfile::tempdir()?;
            let daemon = OwnDaemon::start(scratch.path().join("state"), policy, true, &interrupt)?;
            anyhow::Ok((daemon, scratch))
        };
        let own = own_policy.map(start).transpose()?;
        let socket = own.as_ref().map_or(options.socket.clone(), |(daemon, _)| daemon.socket());
        let mut watch = Self {
            socket,
            interrupt,
            _own: own,
            from: 0,
            has_classes: review::has_classes(review::daemon_status(options).as_ref()),
            surveyed: BTreeMap::new(),
            missed: 0,
        };
        watch.from = watch.ask::<Frames>(&Request::Observations { from: None }.into())?.next;
        Ok(watch)
    }

    pub fn ask<T: DeserializeOwned>(&self, call: &Envelope) -> Result<T> {
        client::send(&self.socket, call)?.ok_or_else(|| client::not_running(&self.socket))
    }

    /// An error says why it ended early.
    pub fn follow(
        &mut self,
        duration: Duration,
        mut take: impl FnMut(Frame, Surveys) -> Result<()>,
    ) -> Result<()> {
        let (end, mut last_at) = (Instant::now() + duration, Duration::ZERO);
        while Instant::now() < end {
            self.interrupt.wait_for(ASK_EVERY, || Ok(None::<()>))?;
            let Frames { frames, next } =
                self.ask(&Request::Observations { from: Some(self.from) }.into())?;
            let in_order = frames.iter().all(|it| it.observation.at >= last_at);
            let new = next.checked_sub(self.from).filter(|_| in_order);
            self.missed +=
                new.context("the daemon was restarted")?.saturating_sub(frames.len() as u64);
            self.from = next;
            let count = frames.len();
            for (at, frame) in frames.into_iter().enumerate() {
                last_at = frame.observation.at;
                // A survey takes up to a second, so one for each frame could fall behind for good.
                let survey = (at + 1 == count).then(|| self.survey_one(&frame)).flatten();
                take(frame, Surveys::from_iter(survey))?;
            }
        }
        Ok(())
    }

    /// The one that has waited longest. A daemon that cannot give it costs a forecast only some
    /// precision, and the forecast says so.
    fn survey_one(&mut self, frame: &Frame) -> Option<(ClusterName, Survey)> {
        let wanted = frame.observation.clusters.iter().flat_map(|(name, cluster)| {
            let topics = SURVEYS.into_iter().filter(|(topic, _)| topic.matters_for(cluster));
            topics.map(|(topic, every)| ((name.clone(), topic), every))
        });
        let due = wanted
            .filter(|(it, every)| self.surveyed.get(it).is_none_or(|at| at.elapsed() > *every));
        let ((cluster, topic), _) = due.min_by_key(|(it, _)| self.surveyed.get(it))?;
        self.surveyed.insert((cluster.clone(), topic), Instant::now());
        let request = Request::Survey { topic };
        let mut survey = self.ask(&Envelope { cluster: Some(cluster.clone()), request }).ok()?;
        if let Survey::Queries(Some(crowded)) = &mut survey {
            crowded.has_classes = self.has_classes;
        }
        Some((cluster, survey))
    }
}
