//! What the threads know of one cluster.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Arc, Weak};
use std::time::Instant;

use numasteer_linux::steering::process::Process;
use numasteer_model::analysis::throughput::Counted;
use numasteer_model::policy::{ClusterPolicy, EngineMode};
use numasteer_model::status::{ClusterStatus, EngineState, EngineStatus, PlacementStatus};
use numasteer_model::{ClusterName, NodeId, Pid};
use numasteer_postgres::discover::Postmaster;
use numasteer_postgres::lineup::Presence;

use super::decisions::History;
use crate::activity::Feed;
use crate::placement::view::SegmentView;
use crate::threads::Shared;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct EngineView {
    pub status: EngineStatus,
    /// Set from when it first takes connections until it is gone.
    pub server: Option<Postmaster>,
    /// Whether it is a server that root has not vouched for.
    pub is_stranger: bool,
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
    /// Whether the policy files say which server it is, and so vouch for it.
    pub is_named: Shared<bool>,
    /// The node of the pooler that each pooled backend serves.
    pub pooled: Shared<BTreeMap<Pid, NodeId>>,
    /// What its processes are doing.
    pub feed: Feed,
    /// What placement saw of the segment in its last round.
    pub segment: Shared<Option<Arc<SegmentView>>>,
    /// Whether another controller's guard needs placement to measure each second.
    pub wants_throughput: Shared<bool>,
    /// What placement last counted, and when it said so.
    transactions: Shared<Option<(Counted, Instant)>>,
    /// Each controller writes its own part.
    pub status: Shared<ClusterStatus>,
    /// By controller.
    limitations: Shared<BTreeMap<&'static str, Vec<String>>>,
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
        let status = ClusterStatus {
            name: name.clone(),
            placement: PlacementStatus {
                strategy: policy.placement.strategy,
                reason: why(),
                away_from_packets_reason: Some(why()),
                ..PlacementStatus::default()
            },
            remote_share_reason: Some(why()),
            remote_share_floor_reason: Some(why()),
            private_local_share_reason: Some(why()),
            ..ClusterStatus::default()
        };
        Self {
            name,
            label: Shared::default(),
            state_dir,
            policy: Shared::new(Arc::new(policy)),
            primary: Shared::default(),
            presence: Shared::default(),
            engine: Shared::new(engine),
            prepared: Shared::default(),
            launched: Shared::default(),
            is_named: Shared::default(),
            pooled: Shared::default(),
            feed: Feed::default(),
            segment: Shared::default(),
            wants_throughput: Shared::default(),
            transactions: Shared::default(),
            status: Shared::new(status),
            limitations: Shared::default(),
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

    pub fn set_transactions(&self, counted: Option<Counted>) {
        self.transactions.set(counted.map(|it| (it, Instant::now())));
    }

    pub fn transactions(&self) -> Option<Counted> {
        self.transactions.get().map(|(it, at)| Counted { age: it.age + at.elapsed(), ..it })
    }

    /// Logs those that are new.
    pub fn set_limitations(&self, controller: &'static str, limitations: Vec<String>) {
        let known = self.limitations.with(|all| all.insert(controller, limitations.clone()));
        for limitation in
            limitations.iter().filter(|it| !known.iter().flatten().any(|old| old == *it))
        {
            log::warn!(cluster = self.name.as_str(); "{}", self.says(limitation));
        }
    }

    /// All that has been published, put together.
    pub fn describe(&self) -> ClusterStatus {
        let (mut status, engine) = (self.status.get(), self.engine.get());
        status.engine = engine.status;
        status.limitations = self.limitations.get().into_values().flatten().collect();
        status.limitations.extend(engine.limitations);
        for tenant in &mut status.tenants {
            let mut open = status.poolers.iter().filter(|pooler| pooler.is_accepting());
            let beside = open.find(|pooler| tenant.nodes.contains(pooler.node));
            tenant.best_port = beside.map(|pooler| pooler.port);
        }
        status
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
        let report = Cluster::new(ClusterName::default(), PathBuf::new(), policy).describe();
        assert_eq!(report.placement.strategy, Strategy::Off);
        let why = Some(report.placement.reason);
        assert_eq!([&report.remote_share_reason, &report.remote_share_floor_reason], [&why; 2]);
        assert_eq!(report.private_local_share_reason, why);
    }
}
