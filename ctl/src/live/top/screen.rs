//! What `top` shows, live or from the history.

use std::collections::VecDeque;
use std::time::Duration;

use numasteer_model::analysis::stale;
use numasteer_model::status::{ClusterStatus, Status};
use numasteer_model::watch::WatchStatus;

use crate::live::wording;

/// More than any terminal has columns.
const REMEMBERED: usize = 1024;

/// Everything that is drawn.
pub struct Screen {
    pub status: Status,
    /// At each refresh, the oldest first: the remote share, or on one node the busy sessions.
    pub trend: VecDeque<Option<f64>>,
    pub interval: Duration,
    /// Why `status` is out of date.
    pub lost: Option<String>,
    pub colour: bool,
    /// The time that is shown, under `--at`.
    pub at: Option<u64>,
}

impl Screen {
    pub fn new(status: Status, interval: Duration, colour: bool) -> Self {
        let mut screen = Self {
            status: Status::default(),
            trend: VecDeque::new(),
            interval,
            lost: None,
            colour,
            at: None,
        };
        screen.update(Ok(status));
        screen
    }

    /// The clusters, where they are shown side by side.
    pub fn several(&self) -> Option<&[ClusterStatus]> {
        Some(&self.status.clusters[..]).filter(|it| self.status.has_clusters && it.len() != 1)
    }

    pub fn update(&mut self, reply: anyhow::Result<Status>) {
        if self.trend.len() == REMEMBERED {
            self.trend.pop_front();
        }
        let figure = |cluster: &ClusterStatus| match wording::is_uniform(cluster) {
            true => Some(WatchStatus::of(cluster)?.now?.time.total()),
            false => cluster.remote_share,
        };
        self.trend.push_back(reply.as_ref().ok().and_then(|it| figure(it.first())));
        let show = |status| self.status = status;
        self.lost = reply.map(show).err().map(|error| format!("{error:#}"));
        if self.lost.is_some() {
            const WHY: &str = "the daemon does not answer";
            for cluster in self.status.clusters.iter_mut().chain([&mut self.status.no_cluster]) {
                stale::withdraw_cluster_figures(cluster, WHY);
            }
        }
    }
}
