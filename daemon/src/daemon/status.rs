//! The answers that change nothing, and which cluster a request is about.

use std::time::Duration;

use numasteer_model::analysis::stale::withdraw_figures;
use numasteer_controllers::clusters::engine::Engine;
use numasteer_model::policy::{EngineMode, nearest};
use numasteer_model::poolers::PoolSize;
use numasteer_model::protocol::{ClusterStatus, JudgedHistory, Overview, Refusal, RefusalKind};
use numasteer_model::{ClusterName, Pid};

use super::Daemon;

pub(super) const WORRYING_SILENCE: Duration = Duration::from_secs(15);

impl Daemon {
    pub fn overview(&self, only: Option<&ClusterName>) -> Overview {
        let (mut status, adjustments) = self.published.get();
        let (mut ours, silence) = (std::mem::take(&mut status.report.limitations), self.silence());
        ours.extend(self.outbox.trouble());
        let stuck = (silence > WORRYING_SILENCE)
            .then(|| format!("steering is stuck; this is {} s old", silence.as_secs()));
        ours.extend(stuck.clone());
        let (pause, policies) =
            (self.steering.clusters.pause.get(), self.steering.clusters.policies());
        let describe = |Engine { cluster, .. }: Engine| {
            let (name, mut report) = (cluster.name.clone(), cluster.report());
            stuck.iter().for_each(|why| withdraw_figures(&mut report, why));
            report.limitations.extend_from_slice(&ours);
            let pins = adjustments.pins_of(&name).cloned().collect();
            let (standby, clients) = (cluster.standby.get(), cluster.clients.get());
            let (paused, (classes, weights)) = (pause.holds_for(&name), cluster.classes.get());
            let pool_sizes = cluster
                .pool_sizes
                .get()
                .into_iter()
                .map(|(node, backends)| PoolSize { node, backends })
                .collect();
            ClusterStatus {
                paused,
                name,
                pins,
                standby,
                clients,
                classes,
                weights,
                pool_sizes,
                report,
            }
        };
        let mut clusters: Vec<_> = self.clusters(only).into_iter().map(describe).collect();
        match clusters.first().cloned() {
            Some(first) => {
                (status.paused, status.pins, status.report) =
                    (first.paused, first.pins, first.report)
            }
            None => {
                (status.paused, status.report) = (pause.paused, self.steering.host_report());
                stuck.iter().for_each(|why| withdraw_figures(&mut status.report, why));
                status.report.limitations.extend(ours);
            }
        }
        clusters.retain(|it| policies.has_clusters || it.report.engine.mode != EngineMode::None);
        status.version = env!("CARGO_PKG_VERSION").into();
        status.daemon_pid = Some(Pid(std::process::id()));
        let neighbours = self.steering.clusters.neighbours.get();
        Overview { status, has_clusters: policies.has_clusters, clusters, neighbours }
    }

    pub(super) fn history(&self, only: Option<&ClusterName>) -> JudgedHistory {
        let mut decisions = Vec::new();
        for Engine { cluster, .. } in self.clusters(only) {
            let mut its = cluster.history.with(|history| history.decisions());
            its.iter_mut().for_each(|decision| decision.cluster = cluster.label.get());
            decisions.extend(its);
        }
        decisions.sort_by_key(|judged| judged.decision.unix_time);
        JudgedHistory { decisions }
    }

    pub(super) fn clusters(&self, only: Option<&ClusterName>) -> Vec<Engine> {
        let mut engines = self.steering.clusters.all();
        engines.retain(|engine| only.is_none_or(|name| *name == engine.cluster.name));
        engines
    }

    /// The cluster of this name, or without one the only cluster.
    pub(super) fn one_cluster(&self, name: Option<&ClusterName>) -> Result<Engine, Refusal> {
        if let [only] = &self.clusters(name)[..] {
            return Ok(only.clone());
        }
        let all = self.clusters(None);
        let names: Vec<&str> = all.iter().map(|engine| engine.cluster.name.as_str()).collect();
        let listed = names.join(", ");
        Err(RefusalKind::BadInput.because(match name {
            _ if names.is_empty() => "no cluster is running".into(),
            None => format!("there are several clusters; name one with --cluster: {listed}"),
            Some(name) => match nearest(name.as_str(), &names) {
                Some(near) => format!("no cluster is called `{name}`; did you mean `{near}`? The clusters are {listed}"),
                None => format!("no cluster is called `{name}`; the clusters are {listed}"),
            },
        }))
    }
}
