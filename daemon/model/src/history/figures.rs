//! The figures that are plotted. Stretches of time can be merged without losing totals or peaks.

use std::collections::BTreeMap;
use std::ops::AddAssign;

use serde::{Deserialize, Serialize};

use super::{Span, compact_json};
use crate::classes::ClassStatus;
use crate::placement::Load;
use crate::series::{Sample, Series};
use crate::status::ClusterStatus;
use crate::watch::{Totals, WatchStatus};
use crate::{Bytes, ClusterName, observation};

const MOST_STORED: usize = 8;

/// A figure's mean, its highest reading, and the seconds for which it was known.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Mean(f64, f64, f64);

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Figures(pub BTreeMap<ClusterName, ClusterFigures>);

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ClusterFigures {
    /// CPUs' worth of time that backends ran, and waited to run.
    pub running: Mean,
    pub waiting: Mean,
    pub tps: Mean,
    pub remote_share: Mean,
    /// Bytes a second.
    pub moved: Mean,
    pub lag_seconds: Mean,
    /// Each class's `running` and `waiting`.
    pub classes: BTreeMap<String, [Mean; 2]>,
    /// The controllers' series that have a plot, by name and then by their labels' values.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub series: BTreeMap<String, BTreeMap<String, Mean>>,
    /// Whose time it was.
    #[serde(skip_serializing_if = "Totals::is_empty")]
    pub totals: Totals,
}

/// Figures that were measured over a stretch of time, and are known only at its end.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Reading {
    /// Unix seconds.
    pub since: f64,
    pub until: f64,
    pub figures: ClusterFigures,
}

impl Reading {
    /// The part of it that lies between two times.
    pub fn between(&self, since: f64, until: f64) -> Option<Self> {
        let (since, until) = (since.max(self.since), until.min(self.until));
        let share = (until - since) / (self.until - self.since);
        (until > since).then(|| Self { since, until, figures: self.figures.scaled(share) })
    }

    pub fn within(&self, span: Span) -> Option<ClusterFigures> {
        Some(self.between(span.since as f64, span.until as f64)?.figures)
    }
}

impl Mean {
    pub fn of(reading: impl Into<Option<f64>>, seconds: f64) -> Self {
        let reading = reading.into().filter(|it| it.is_finite());
        reading.map_or_else(Self::default, |it| Self(it, it, seconds))
    }

    pub fn mean(self) -> Option<f64> {
        (self.2 > 0.0).then_some(self.0)
    }

    pub fn peak(self) -> Option<f64> {
        (self.2 > 0.0).then_some(self.1)
    }

    /// What a rate adds up to.
    pub fn total(self) -> Option<f64> {
        self.mean().map(|mean| mean * self.2)
    }
}

impl AddAssign for Mean {
    fn add_assign(&mut self, Self(mean, peak, seconds): Self) {
        if seconds > 0.0 {
            let all = self.2 + seconds;
            *self = Self((self.0 * self.2 + mean * seconds) / all, self.1.max(peak), all);
        }
    }
}

impl Figures {
    /// Where the series of the whole host are kept.
    pub fn host() -> ClusterName {
        "(host)".parse().unwrap_or_default()
    }

    /// The stored form, in which only the busiest sessions have entries of their own.
    pub fn json(mut self) -> serde_json::Result<String> {
        self.0.values_mut().for_each(|figures| figures.totals.cut(MOST_STORED));
        compact_json(&self)
    }

    /// Adds `seconds` of each series that has a plot.
    pub fn add_series(&mut self, all: Vec<Series>, seconds: f64) {
        for series in all.into_iter().filter(|series| series.plot.is_some()) {
            for Sample { cluster, labels, value } in series.samples {
                let figures = self.0.entry(cluster.unwrap_or_else(Self::host)).or_default();
                let line = Vec::from_iter(labels.into_iter().map(|(_, value)| value)).join(" ");
                let lines = figures.series.entry(series.name.into()).or_default();
                *lines.entry(line).or_default() += Mean::of(value, seconds);
            }
        }
    }

    /// Adds the part of each reading that lies in `span`. Returns true if there was any.
    pub fn add_readings(&mut self, readings: &[(ClusterName, Reading)], span: Span) -> bool {
        let mut has_added = false;
        for (name, reading) in readings {
            if let Some(part) = reading.within(span) {
                *self.0.entry(name.clone()).or_default() += &part;
                has_added = true;
            }
        }
        has_added
    }
}

impl ClusterFigures {
    /// The backends' load in the `seconds` before they were `seen`.
    pub fn load(seen: &observation::Cluster, seconds: f64) -> Self {
        let Load { running, waiting } = seen.backends.iter().map(|backend| backend.load).sum();
        Self {
            running: Mean::of(running + seen.transient_load, seconds),
            waiting: Mean::of(waiting, seconds),
            ..Self::default()
        }
    }

    /// `seconds` in which the cluster was as `status` says, and `moved` this much.
    pub fn of_status(status: &ClusterStatus, moved: Bytes, seconds: f64) -> Self {
        let of = |reading: Option<f64>| Mean::of(reading, seconds);
        let now = WatchStatus::of(status).and_then(|watch| watch.now);
        let class = |it: &ClassStatus| (it.name.clone(), [it.running, it.waiting].map(of));
        Self {
            remote_share: of(status.remote_share),
            moved: of(Some(moved.0 as f64 / seconds)),
            lag_seconds: of(status.standby.as_ref().and_then(|standby| standby.lag_seconds)),
            classes: status.classes.iter().map(class).collect(),
            totals: now.map(|now| now.totals(seconds)).unwrap_or_default(),
            ..Self::default()
        }
    }

    /// The same means and peaks, for a `share` of the time.
    pub fn scaled(&self, share: f64) -> Self {
        let scale = |Mean(mean, peak, seconds)| Mean(mean, peak, seconds * share);
        Self {
            running: scale(self.running),
            waiting: scale(self.waiting),
            tps: scale(self.tps),
            remote_share: scale(self.remote_share),
            moved: scale(self.moved),
            lag_seconds: scale(self.lag_seconds),
            classes: self.classes.iter().map(|(name, it)| (name.clone(), it.map(scale))).collect(),
            series: (self.series.iter())
                .map(|(name, lines)| {
                    let lines = lines.iter().map(|(line, mean)| (line.clone(), scale(*mean)));
                    (name.clone(), lines.collect())
                })
                .collect(),
            totals: self.totals.scaled(share),
        }
    }
}

impl AddAssign<&Self> for ClusterFigures {
    fn add_assign(&mut self, other: &Self) {
        let Self {
            running,
            waiting,
            tps,
            remote_share,
            moved,
            lag_seconds,
            classes,
            series,
            totals,
        } = other;
        self.running += *running;
        self.waiting += *waiting;
        self.tps += *tps;
        self.remote_share += *remote_share;
        self.moved += *moved;
        self.lag_seconds += *lag_seconds;
        self.totals += totals;
        for (name, [running, waiting]) in classes {
            let ours = self.classes.entry(name.clone()).or_default();
            ours[0] += *running;
            ours[1] += *waiting;
        }
        for (name, lines) in series {
            let ours = self.series.entry(name.clone()).or_default();
            lines.iter().for_each(|(line, mean)| *ours.entry(line.clone()).or_default() += *mean);
        }
    }
}

impl AddAssign<&Self> for Figures {
    fn add_assign(&mut self, other: &Self) {
        for (name, figures) in &other.0 {
            *self.0.entry(name.clone()).or_default() += figures;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn merging_weighs_by_time_keeps_the_peak_and_leaves_the_unknown_out() {
        let mut mean = Mean::of(None, 50.0);
        assert_eq!([mean.mean(), mean.peak(), mean.total()], [None; 3]);
        for (reading, seconds) in [(Some(8.0), 1.0), (None, 9.0), (Some(0.0), 3.0)] {
            mean += Mean::of(reading, seconds);
        }
        assert_eq!([mean.mean(), mean.peak(), mean.total()], [2.0, 8.0, 8.0].map(Some));
    }
}
