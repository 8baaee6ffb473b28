//! What one cluster did, whatever policy is tried on it.

use std::sync::Arc;

use crate::observation::Cluster;
use crate::placement::{Activity, Subject, Target, Touch};
use crate::policy::{PoolsBy, Strategy};
use crate::recording::{Crowded, Frame, Page, Survey, Topic};
use crate::tunables::TUNABLES;
use crate::{Bytes, ClusterName};

const MOST_CENSUS: usize = 1024;

#[derive(Default)]
pub(super) struct Seen {
    pub pages: Option<Arc<Vec<Vec<Page>>>>,
    /// The last time that long queries crowded out short ones.
    crowded: Option<Crowded>,
    /// How often that was looked for, and how often it was found.
    studies: (u64, u64),
    /// Observations in which it wanted enough CPUs for that.
    full: u64,
    /// The latest draws, for where its pages are not known.
    pub census: Vec<Option<Subject>>,
    activity: Activity,
    /// Observations in which it worked.
    pub busy: u64,
    /// Samples on buffers, and those of them that were remote.
    pub samples: u64,
    remote: u64,
    /// Samples on any part of the segment, and those on the WAL's.
    pub touches: u64,
    wal: u64,
    pub has_one_node: bool,
    /// Whether some node could hold a second copy of its segment.
    has_room_for_copy: bool,
    /// What a daemon was doing to it already.
    pub is_steered: bool,
    pub is_steered_by_cache: bool,
    has_standby: bool,
}

/// The accesses that the remote share is about.
pub(super) fn on_buffers(cluster: &Cluster) -> impl Iterator<Item = (&Touch, Subject)> {
    cluster.touches.iter().filter_map(|touch| match touch.target {
        Target::Data(subject @ Subject::Relation(_)) => Some((touch, subject)),
        _ => None,
    })
}

impl Seen {
    pub fn add(&mut self, name: &ClusterName, Frame { observation, policy, .. }: &Frame) {
        let Some(cluster) = observation.clusters.get(name) else { return };
        let running = cluster.backends.iter().map(|backend| backend.load.running).sum();
        self.activity.observe(running, cluster.transient_load, observation.at);
        if !self.is_busy() {
            return;
        }
        self.busy += 1;
        self.full += u64::from(Topic::Queries.matters_for(cluster));
        for (touch, _) in on_buffers(cluster) {
            self.samples += 1;
            self.remote += u64::from(touch.cpu_node != touch.memory_node);
        }
        let wal = cluster.wal_region.map(|region| Target::Shared(Some(region)));
        self.touches += cluster.touches.len() as u64;
        self.wal += cluster.touches.iter().filter(|it| Some(it.target) == wal).count() as u64;
        self.census.extend(&cluster.census);
        self.census.drain(..self.census.len().saturating_sub(MOST_CENSUS));

        let host = &observation.host;
        self.has_one_node = host.topology.nodes.len() == 1;
        let space = |(&node, &room): (_, &Bytes)| room + cluster.bytes_on(node);
        self.has_room_for_copy = host.room.iter().map(space).any(|it| it > cluster.segment_bytes);
        let steering =
            policy.clusters.get(name).filter(|it| it.placement.strategy != Strategy::Off);
        self.is_steered = steering.is_some();
        self.is_steered_by_cache = steering.is_some_and(|it| it.pools.by == PoolsBy::Cache);
        let mut standbys = policy
            .clusters
            .iter()
            .filter_map(|(standby, its)| Some([standby, its.standby_of.as_ref()?]));
        self.has_standby = standbys.any(|pair| pair.contains(&name));
    }

    pub fn learn(&mut self, survey: Survey) {
        match survey {
            Survey::Pages(runs) => self.pages = Some(runs.into()),
            Survey::Queries(found) => {
                self.studies = (self.studies.0 + 1, self.studies.1 + u64::from(found.is_some()));
                self.crowded = found.or(self.crowded.take());
            }
        }
    }

    /// Only if it is so for a good part of the time.
    pub fn crowded(&self) -> Option<&Crowded> {
        let often = self.studies.1 as f64 / self.studies.0 as f64 * self.share_full();
        self.crowded.as_ref().filter(|_| often >= TUNABLES.forecast.crowded)
    }

    pub fn may_be_crowded_unseen(&self) -> bool {
        self.studies.0 == 0 && self.share_full() >= TUNABLES.forecast.crowded
    }

    fn share_full(&self) -> f64 {
        self.full as f64 / self.busy as f64
    }

    pub fn is_busy(&self) -> bool {
        !self.activity.is_idle()
    }

    pub fn is_sampled(&self) -> bool {
        self.samples >= TUNABLES.forecast.samples
    }

    /// `remote` of its samples, as a share. With one node that needs no samples.
    pub fn share(&self, remote: f64) -> Option<f64> {
        (self.has_one_node || self.is_sampled()).then(|| remote / self.samples.max(1) as f64)
    }

    pub fn remote_share(&self) -> Option<f64> {
        self.share(self.remote as f64)
    }

    pub fn mostly_reads(&self) -> bool {
        (self.wal as f64) < TUNABLES.forecast.wal * self.touches as f64
    }

    pub fn could_use_standby(&self) -> bool {
        self.mostly_reads() && self.has_room_for_copy && !self.has_standby
    }
}
