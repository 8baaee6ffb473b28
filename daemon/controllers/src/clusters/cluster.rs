//! What the threads know of one cluster.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Arc, Weak};

use numasteer_linux::steering::process::Process;
use numasteer_model::classes::{ClassStatus, WeightsStatus};
use numasteer_model::policy::{ClusterPolicy, EngineMode};
use numasteer_model::protocol::ClientStatus;
use numasteer_model::standby::StandbyStatus;
use numasteer_model::status::{EngineState, EngineStatus, PlacementStatus, Report};
use numasteer_model::{ClusterName, NodeId};
use numasteer_postgres::discover::Postmaster;
use numasteer_postgres::lineup::Presence;

use super::decisions::History;
use crate::threads::Shared;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct EngineView {
    pub status: EngineStatus,
    /// Set from when it first takes connections until it is gone.
    pub server: Option<Postmaster>,
    pub limitations: Vec<String>,
}

pub struct Cluster {
    pub name: ClusterName,
    /// The name for the log and for `history`, under a policy that has `clusters`.
    pub label: Shared<Option<ClusterName>>,
    pub state_dir: PathBuf,
    pub policy: Shared<Arc<ClusterPolicy>>,
    /// The cluster that `engine.standby_of` names, while there is one.
    pub primary: Shared<Weak<Cluster>>,
    pub presence: Shared<Presence>,
    pub engine: Shared<EngineView>,
    /// The server whose segment has been looked at, and has had its first spreading.
    pub prepared: Shared<Option<Process>>,
    /// The server that this daemon has started itself.
    pub launched: Shared<Option<Process>>,
    pub steering: Shared<Report>,
    pub standby: Shared<Option<StandbyStatus>>,
    pub clients: Shared<Vec<ClientStatus>>,
    pub pool_sizes: Shared<BTreeMap<NodeId, u32>>,
    pub classes: Shared<(Vec<ClassStatus>, WeightsStatus)>,
    pub history: Shared<History>,
}

impl Cluster {
    pub fn new(name: ClusterName, state_dir: PathBuf, policy: ClusterPolicy) -> Self {
        let mut engine = EngineView::default();
        engine.status.mode = policy.engine.mode;
        if policy.engine.mode != EngineMode::None {
            engine.status.state = EngineState::Starting;
        }
        let why = || "the daemon has only just started".to_owned();
        let report = Report {
            placement: PlacementStatus {
                strategy: policy.placement.strategy,
                reason: why(),
                ..PlacementStatus::default()
            },
            remote_share_reason: Some(why()),
            remote_share_floor_reason: Some(why()),
            private_local_share_reason: Some(why()),
            ..Report::default()
        };
        Self {
            name,
            label: Shared::default(),
            state_dir,
            policy: Shared::new(Arc::new(policy)),
            primary: Shared::default(),
            presence: Shared::default(),
            standby: Shared::default(),
            clients: Shared::default(),
            engine: Shared::new(engine),
            prepared: Shared::default(),
            launched: Shared::default(),
            steering: Shared::new(report),
            pool_sizes: Shared::default(),
            classes: Shared::default(),
            history: Shared::default(),
        }
    }

    /// A line for the log, which says whom it is about where there may be several.
    pub fn says(&self, text: &str) -> String {
        let line = self.label.get().map_or(text.into(), |name| format!("{name}: {text}"));
        numasteer_model::text::printable(&line)
    }

    /// Whether the server that we started awaits its first spreading.
    pub fn is_unprepared(&self) -> bool {
        let server = self.engine.with(|engine| Some(engine.server.as_ref()?.process));
        server.is_some() && server == self.launched.get() && server != self.prepared.get()
    }

    pub fn report(&self) -> Report {
        let (mut report, engine) = (self.steering.get(), self.engine.get());
        report.engine = engine.status;
        report.limitations.extend(engine.limitations);
        for tenant in &mut report.tenants {
            let mut open =
                report.poolers.iter().filter(|it| it.pid.is_some() && it.reason.is_none());
            let beside = open.find(|pooler| tenant.nodes.contains(pooler.node));
            tenant.best_port = beside.map(|pooler| pooler.port);
        }
        report
    }
}

#[cfg(test)]
mod tests {
    use numasteer_model::policy::Strategy;

    use super::*;

    #[test]
    fn the_first_report_has_the_policys_strategy_and_a_reason_for_each_unknown() {
        let mut policy = ClusterPolicy::default();
        (policy.engine.mode, policy.placement.strategy) = (EngineMode::Attach, Strategy::Off);
        let report = Cluster::new(ClusterName::default(), PathBuf::new(), policy).report();
        assert_eq!(report.placement.strategy, Strategy::Off);
        let why = Some(report.placement.reason);
        assert_eq!([&report.remote_share_reason, &report.remote_share_floor_reason], [&why; 2]);
        assert_eq!(report.private_local_share_reason, why);
    }
}
