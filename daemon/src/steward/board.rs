//! What the steward's threads tell each other. No lock here is held across a system call.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Instant;

use numasteer_linux::steering::process::Process;
use numasteer_model::policy::{EngineMode, Policy};
use numasteer_model::protocol::JudgedDecision;
use numasteer_model::status::{Decision, EngineState, EngineStatus, PlacementStatus, Report};
use numasteer_model::{NodeId, Pid};
use numasteer_postgres::discover::Postmaster;

use super::Steward;
use super::history::History;

#[derive(Default)]
pub struct Slot<T>(Mutex<T>);

impl<T> Slot<T> {
    pub fn with<R>(&self, work: impl FnOnce(&mut T) -> R) -> R {
        work(&mut self.0.lock().unwrap_or_else(PoisonError::into_inner))
    }

    pub fn set(&self, value: T) {
        self.with(|slot| *slot = value);
    }

    pub fn get(&self) -> T
    where
        T: Clone,
    {
        self.with(|slot| slot.clone())
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct EngineView {
    pub status: EngineStatus,
    /// Set from when it first takes connections until it is gone.
    pub server: Option<Postmaster>,
    pub limitations: Vec<String>,
}

pub struct Board {
    pub state_dir: PathBuf,
    pub policy: Slot<Arc<Policy>>,
    pub engine: Slot<EngineView>,
    /// The server whose segment has been looked at, and has had its first spreading.
    pub prepared: Slot<Option<Process>>,
    /// Backends that serve a pooler, by the pooler's node.
    pub pooled: Slot<BTreeMap<Pid, NodeId>>,
    pub steering: Slot<Report>,
    pub history: Slot<History>,
    pub heartbeat: Slot<Instant>,
}

impl Board {
    pub fn new(state_dir: PathBuf, policy: Policy) -> Self {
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
            state_dir,
            policy: Slot(Mutex::new(Arc::new(policy))),
            engine: Slot(Mutex::new(engine)),
            prepared: Slot::default(),
            pooled: Slot::default(),
            steering: Slot(Mutex::new(report)),
            history: Slot::default(),
            heartbeat: Slot(Mutex::new(Instant::now())),
        }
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

impl Steward {
    /// The engine, while it takes connections.
    pub fn server(&self) -> Option<Postmaster> {
        self.board.engine.get().server
    }

    pub fn with_effects(&self, decision: Decision) -> JudgedDecision {
        let effects = self.board.history.with(|history| history.effects_of(&decision));
        JudgedDecision { decision, effects }
    }
}

#[cfg(test)]
mod tests {
    use numasteer_model::policy::Strategy;

    use super::*;

    #[test]
    fn the_first_report_has_the_policys_strategy_and_a_reason_for_each_unknown() {
        let mut policy = Policy::default();
        (policy.engine.mode, policy.placement.strategy) = (EngineMode::Attach, Strategy::Off);
        let report = Board::new(PathBuf::new(), policy).report();
        assert_eq!(report.placement.strategy, Strategy::Off);
        let why = Some(report.placement.reason);
        assert_eq!([&report.remote_share_reason, &report.remote_share_floor_reason], [&why; 2]);
        assert_eq!(report.private_local_share_reason, why);
    }
}
