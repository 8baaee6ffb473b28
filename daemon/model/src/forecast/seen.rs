//! What one cluster did, whatever policy is tried on it.

use std::sync::Arc;

use crate::observation::Cluster;
use crate::placement::{Activity, Subject, Target, Touch};
use crate::policy::{PoolsBy, Strategy};
use crate::recording::{Frame, Survey};
use crate::tunables::TUNABLES;
use crate::{Bytes, ClusterName};

const MOST_CENSUS: usize = 1024;

#[derive(Default)]
pub(super) struct Seen {
    pub survey: Option<Arc<Survey>>,
    /// The latest draws, for where there is no survey.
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
        self.is_steered_by_cache = steering.is_some_and(|it| it.options.pools_by == PoolsBy::Cache);
        let mut standbys = policy
            .clusters
            .iter()
            .filter_map(|(standby, its)| Some([standby, its.options.standby_of.as_ref()?]));
        self.has_standby = standbys.any(|pair| pair.contains(&name));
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
