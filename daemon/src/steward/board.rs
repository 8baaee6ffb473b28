//! What the steward's threads tell each other. No lock here is held across a system call.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Instant;

use numasteer_linux::steering::process::Process;
use numasteer_model::policy::{EngineMode, Policy};
use numasteer_model::status::{EngineState, EngineStatus, Report};
use numasteer_model::{NodeId, Pid};
use numasteer_postgres::discover::Postmaster;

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
        let report = Report {
            remote_share_reason: Some("the daemon has only just started".into()),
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
            let beside = report.poolers.iter().find(|pooler| tenant.nodes.contains(pooler.node));
            tenant.best_port = beside.map(|pooler| pooler.port);
        }
        report
    }
}
