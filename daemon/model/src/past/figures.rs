//! The figures that are plotted. Stretches of time can be merged without losing totals or peaks.

use std::collections::BTreeMap;
use std::ops::AddAssign;

use serde::{Deserialize, Serialize};

use crate::classes::ClassStatus;
use crate::observation::{self, Observation};
use crate::placement::Load;
use crate::protocol::ClusterStatus;
use crate::{Bytes, ClusterName};

/// A figure's mean, its highest reading, and the seconds for which it was known.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Mean(f64, f64, f64);

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Figures(pub BTreeMap<ClusterName, ClusterFigures>);

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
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
    /// One second of what an observation has and a status lacks.
    pub fn observed(Observation { clusters, .. }: &Observation) -> Self {
        Self(
            clusters
                .iter()
                .map(|(name, it)| (name.clone(), ClusterFigures::observed(it)))
                .collect(),
        )
    }
}

impl ClusterFigures {
    fn observed(seen: &observation::Cluster) -> Self {
        let Load { running, waiting } = seen.backends.iter().map(|backend| backend.load).sum();
        Self {
            running: Mean::of(running + seen.transient_load, 1.0),
            waiting: Mean::of(waiting, 1.0),
            tps: Mean::of(seen.tps, 1.0),
            ..Self::default()
        }
    }

    /// `seconds` in which the cluster was as last [observed](Figures::observed), and as `status` says.
    pub fn lasting(&self, seconds: f64, status: &ClusterStatus, moved: Bytes) -> Self {
        let of = |reading: Option<f64>| Mean::of(reading, seconds);
        let class = |it: &ClassStatus| (it.name.clone(), [it.running, it.waiting].map(of));
        let counts_waiting = status.report.pools.iter().any(|pool| pool.waiting.is_some());
        Self {
            running: of(self.running.mean()),
            waiting: of(self.waiting.mean().filter(|_| counts_waiting)),
            tps: of(self.tps.mean()),
            remote_share: of(status.report.remote_share),
            moved: of(Some(moved.0 as f64 / seconds)),
            lag_seconds: of(status.standby.as_ref().and_then(|standby| standby.lag_seconds)),
            classes: status.classes.iter().map(class).collect(),
        }
    }
}

impl AddAssign<&Self> for ClusterFigures {
    fn add_assign(&mut self, other: &Self) {
        let Self { running, waiting, tps, remote_share, moved, lag_seconds, classes } = other;
        self.running += *running;
        self.waiting += *waiting;
        self.tps += *tps;
        self.remote_share += *remote_share;
        self.moved += *moved;
        self.lag_seconds += *lag_seconds;
        for (name, [running, waiting]) in classes {
            let ours = self.classes.entry(name.clone()).or_default();
            ours[0] += *running;
            ours[1] += *waiting;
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
