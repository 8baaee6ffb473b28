//! The answers that change nothing, and which cluster a request is about.

use std::time::Duration;

use numasteer_controllers::clusters::engine::Engine;
use numasteer_model::analysis::stale::withdraw_figures;
use numasteer_model::policy::{EngineMode, nearest};
use numasteer_model::protocol::{History, Refusal, RefusalKind};
use numasteer_model::status::{ClusterStatus, Status};
use numasteer_model::{ClusterName, Pid};

use super::Daemon;

pub(super) const WORRYING_SILENCE: Duration = Duration::from_secs(15);

impl Daemon {
    pub fn status(&self, only: Option<&ClusterName>) -> Status {
        let (mut status, adjustments) = self.published.get();
        let (clusters, silence) = (&self.runtime.clusters, self.silence());
        let stuck = (silence > WORRYING_SILENCE)
            .then(|| format!("steering is stuck; this is {} s old", silence.as_secs()));
        let mut ours = std::mem::take(&mut status.no_cluster.limitations);
        ours.extend(self.outbox.trouble().into_iter().chain(stuck.clone()));
        let complete = |cluster: &mut ClusterStatus| {
            stuck.iter().for_each(|why| withdraw_figures(cluster, why));
            cluster.limitations.extend(self.runtime.failures(&cluster.name));
            cluster.limitations.extend_from_slice(&ours);
        };
        let (pause, of_host) = (clusters.pause.get(), clusters.status.get());
        let pins = std::mem::take(&mut status.no_cluster.pins);
        status.no_cluster = ClusterStatus { paused: pause.paused, pins, ..of_host.no_cluster };
        complete(&mut status.no_cluster);
        for Engine { cluster, .. } in self.clusters(only) {
            let mut described = cluster.describe();
            described.paused = pause.holds_for(&cluster.name);
            described.pins = adjustments.pins_of(&cluster.name).cloned().collect();
            complete(&mut described);
            status.clusters.push(described);
        }
        status.has_clusters = clusters.policy().has_clusters;
        // A policy with no engine lists no cluster.
        if !status.has_clusters && status.first().engine.mode == EngineMode::None {
            status.no_cluster = status.clusters.pop().unwrap_or(status.no_cluster);
        }
        status.version = env!("CARGO_PKG_VERSION").into();
        status.daemon_pid = Some(Pid(std::process::id()));
        status.sections = of_host.sections;
        status
    }

    pub(super) fn history(&self, only: Option<&ClusterName>) -> History {
        let mut decisions = Vec::new();
        for Engine { cluster, .. } in self.clusters(only) {
            let mut its = cluster.history.with(|history| history.decisions());
            its.iter_mut().for_each(|decision| decision.cluster = cluster.label.get());
            decisions.extend(its);
        }
        decisions.sort_by_key(|decision| decision.unix_time);
        History { decisions }
    }

    pub(super) fn clusters(&self, only: Option<&ClusterName>) -> Vec<Engine> {
        let mut engines = self.runtime.clusters.all();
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
