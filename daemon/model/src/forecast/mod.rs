//! Whether steering would help: observations are decided on as a daemon would, and each sampled
//! access is then scored as if backends and pages were where that decision wants them.

mod landing;
mod play;
mod report;
mod seen;
mod verdict;

use std::collections::BTreeMap;
use std::time::Duration;

use self::play::{Play, Remedy};
pub use self::report::{Forecast, PlacementGain, Verdict};
use self::seen::Seen;
use crate::ClusterName;
use crate::policy::Policy;
use crate::recording::{Frame, Surveys};
use crate::tunables::{TUNABLES, seconds};

/// Takes frames in order, and keeps no more than the first minute of them.
pub struct Forecaster {
    given: Option<Policy>,
    /// Played over before any is scored, since a new daemon takes a while to decide.
    opening: Option<Vec<Frame>>,
    /// What that has added to the clock.
    rehearsed: Duration,
    plays: Vec<Play>,
    seen: BTreeMap<ClusterName, Seen>,
}

impl Forecaster {
    /// Without a policy it looks for the one that gains most.
    pub fn new(given: Option<Policy>) -> Self {
        Self {
            given,
            opening: Some(Vec::new()),
            rehearsed: Duration::ZERO,
            plays: Vec::new(),
            seen: BTreeMap::new(),
        }
    }

    pub fn add(&mut self, mut frame: Frame, surveys: Surveys) {
        for (name, cluster) in &mut frame.observation.clusters {
            // These answer to what was in force. The guard would judge a trial by them.
            (cluster.is_paused, cluster.is_settled, cluster.tps) = (false, true, None);
            self.seen.entry(name.clone()).or_default();
        }
        for (name, survey) in surveys {
            self.seen.entry(name).and_modify(|seen| seen.learn(survey));
        }
        match &mut self.opening {
            None => self.score(frame),
            Some(opening) => {
                opening.push(frame);
                if opening.len() >= TUNABLES.forecast.opening {
                    self.rehearse();
                }
            }
        }
    }

    /// One for each cluster that ran, by name.
    pub fn finish(mut self) -> Vec<Forecast> {
        self.rehearse();
        let judge = |(name, seen): (&ClusterName, &Seen)| {
            let outlooks: Vec<_> = self.plays.iter().filter_map(|it| it.outlook(name)).collect();
            Forecast { name: name.clone(), ..verdict::judge(name, seen, &outlooks) }
        };
        let mut forecasts: Vec<Forecast> = self.seen.iter().map(judge).collect();
        let together: f64 = forecasts.iter().filter_map(|it| it.move_seconds).sum();
        for time in forecasts.iter_mut().filter_map(|it| it.move_seconds.as_mut()) {
            *time = if *time > 0.0 { together } else { 0.0 };
        }
        forecasts
    }

    fn rehearse(&mut self) {
        let opening = self.opening.take().unwrap_or_default();
        let Some((first, last)) = opening.first().zip(opening.last()) else { return };
        let host = &first.observation.host;
        let with_cpus = host.topology.nodes.iter().filter(|node| !node.cpus.is_empty());
        let remedies = match self.given.take() {
            Some(given) => vec![Remedy::Given(given.into())],
            None if host.caches.len() > with_cpus.count() => vec![Remedy::Nodes, Remedy::Caches],
            None => vec![Remedy::Nodes],
        };
        self.plays = remedies.into_iter().map(Play::new).collect();
        let span = last.observation.at.saturating_sub(first.observation.at) + seconds(1);
        while self.rehearsed < TUNABLES.forecast.rehearsal {
            for mut frame in opening.iter().cloned() {
                frame.observation.at += self.rehearsed;
                self.plays.iter_mut().for_each(|play| drop(play.decide(&frame)));
            }
            self.rehearsed += span;
        }
        opening.into_iter().for_each(|frame| self.score(frame));
    }

    fn score(&mut self, mut frame: Frame) {
        frame.observation.at += self.rehearsed;
        for (name, seen) in &mut self.seen {
            seen.add(name, &frame);
        }
        self.plays.iter_mut().for_each(|play| play.score(&frame, &self.seen));
    }
}
