//! The thread that knows which server is the engine, and what state it is in.

mod attached;
pub mod launched;
pub mod observation;

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::time::Duration;

use numasteer_linux::steering::process::Process;
use numasteer_model::ClusterName;
use numasteer_model::policy::{ClusterPolicy, EngineMode};
use numasteer_model::status::{EngineState, EngineStatus};
use numasteer_postgres::discover::{self, Phase, Postmaster};
use numasteer_postgres::lineup::Presence;
use numasteer_postgres::{launch, vouch};

use self::attached::Attached;
use self::launched::Launched;
use self::observation::EngineObservation;
use super::cluster::{Cluster, EngineView};
use crate::standby::server::{Copy, State, readers, retire};
use crate::standby::supervisor::Standby;
use crate::threads;

/// Tells the runtime that a cluster's server has changed, or without a name that the host has.
pub type Wake = Arc<dyn Fn(Option<ClusterName>) + Send + Sync>;

type Reply = Sender<Result<(), String>>;

/// A cluster, and the way to its thread. That ends with the last of these; the server does not.
#[derive(Clone)]
pub struct Engine {
    pub cluster: Arc<Cluster>,
    orders: Sender<Order>,
}

enum Order {
    Start(Reply),
    Stop(Reply),
    Look(Sender<()>),
    /// The daemon stops.
    Quit,
    /// The cluster has left the policy.
    Dismiss,
}

struct Supervisor {
    cluster: Arc<Cluster>,
    wake: Wake,
    launched: Launched,
    attached: Attached,
    standby: Option<Standby>,
    /// The server that the host was last found to vouch for.
    vouched: Option<Process>,
    starting: Vec<Reply>,
    stopping: Vec<Reply>,
}

impl Engine {
    pub fn supervise(cluster: Arc<Cluster>, wake: Wake) -> Self {
        let ((orders, inbox), its) = (mpsc::channel(), cluster.clone());
        threads::spawn("engine", move || {
            let supervisor = Supervisor {
                launched: Launched::new(its.clone()),
                attached: Attached::new(&its),
                cluster: its,
                wake,
                standby: None,
                vouched: None,
                starting: Vec::new(),
                stopping: Vec::new(),
            };
            supervisor.run(&inbox);
        });
        Self { cluster, orders }
    }

    /// Returns once the engine takes connections and is prewarmed.
    pub fn start(&self) -> Result<(), String> {
        self.order(Order::Start)
    }

    pub fn stop(&self) -> Result<(), String> {
        self.order(Order::Stop)
    }

    /// The channel says when it has.
    pub fn look_now(&self) -> Receiver<()> {
        let (done, looked) = mpsc::channel();
        let _ = self.orders.send(Order::Look(done));
        looked
    }

    pub fn stop_supervising(&self) {
        let _ = self.orders.send(Order::Quit);
        // Nobody will be watching its lag.
        readers::withdraw(&self.cluster.state_dir).unwrap_or_else(|why| log::warn!("{why}"));
    }

    /// A launched server goes on, unless it is a standby.
    pub fn dismiss(&self) {
        let _ = self.orders.send(Order::Dismiss);
    }

    fn order(&self, order: impl FnOnce(Reply) -> Order) -> Result<(), String> {
        let (reply, outcome) = mpsc::channel();
        let _ = self.orders.send(order(reply));
        outcome.recv().map_err(|_| "the cluster is no longer supervised")?
    }
}

impl Supervisor {
    fn run(mut self, inbox: &Receiver<Order>) {
        let mut looked: Option<Sender<()>> = None;
        loop {
            let state = self.look();
            if let Some(looked) = looked.take() {
                let _ = looked.send(());
            }
            let changing = matches!(
                state,
                EngineState::Starting | EngineState::Prewarming | EngineState::Stopping
            );
            match inbox.recv_timeout(Duration::from_millis(if changing { 100 } else { 1000 })) {
                Ok(Order::Start(reply)) => self.obey(true, reply),
                Ok(Order::Stop(reply)) => self.obey(false, reply),
                Ok(Order::Look(done)) => looked = Some(done),
                Ok(Order::Dismiss) => return self.end_standby(),
                Ok(Order::Quit) | Err(RecvTimeoutError::Disconnected) => {
                    return readers::withdraw(&self.cluster.state_dir).unwrap_or_default();
                }
                Err(RecvTimeoutError::Timeout) => {}
            }
        }
    }

    fn obey(&mut self, run: bool, reply: Reply) {
        let refusal = match self.cluster.policy.get().engine.mode {
            EngineMode::Launch => {
                self.launched.want(run);
                if let Some(standby) = &mut self.standby {
                    standby.want(run);
                }
                let (ours, overruled) = if run {
                    (&mut self.starting, &mut self.stopping)
                } else {
                    (&mut self.stopping, &mut self.starting)
                };
                answer(overruled, &Err("a later command overruled this one".into()));
                return ours.push(reply);
            }
            EngineMode::Attach => "an attached cluster is started and stopped by its own manager",
            EngineMode::None => "the policy has no engine: set engine.mode to launch",
        };
        let _ = reply.send(Err(refusal.into()));
    }

    fn look(&mut self) -> EngineState {
        let policy = self.cluster.policy.get();
        let primary = self.cluster.policy.get().engine.standby_of.clone();
        if primary.is_none() && self.standby.is_some() {
            self.end_standby();
        }
        let observed = match policy.engine.mode {
            EngineMode::Launch => match primary {
                Some(primary) => {
                    let standby =
                        self.standby.get_or_insert_with(|| Standby::new(self.cluster.clone()));
                    standby.look(primary, &policy, &mut self.launched)
                }
                None => {
                    self.refusal_of_copy(&policy).unwrap_or_else(|| self.launched.look(&policy))
                }
            },
            EngineMode::Attach if self.cluster.presence.get() == Presence::Unmatched => {
                let why = "waiting for a server whose container, unit or directory has this name; \
                           engine.data_dir or engine.port can say which is meant";
                EngineObservation::without_server(EngineState::Stopped, why)
            }
            EngineMode::Attach => self.attached.look(policy.engine.data_dir.as_deref()),
            EngineMode::None => EngineObservation::default(),
        };
        let (state, detail) = (observed.state, observed.detail.clone().unwrap_or_default());
        self.publish(policy.engine.mode, observed);
        match state {
            EngineState::Running => answer(&mut self.starting, &Ok(())),
            EngineState::Stopped => {
                answer(&mut self.stopping, &Ok(()));
                // It was shut down from outside while it started, and will not start by itself.
                if !self.standby.as_ref().map_or(self.launched.is_wanted(), Standby::is_wanted) {
                    answer(&mut self.starting, &Err(detail));
                }
            }
            EngineState::Failed | EngineState::None => {
                answer(&mut self.starting, &Err(detail.clone()));
                answer(&mut self.stopping, &Err(detail));
            }
            _ => {}
        }
        state
    }

    fn end_standby(&mut self) {
        if self.standby.take().is_some() {
            self.launched = Launched::new(self.cluster.clone());
        }
        self.cluster.status.with(|status| status.standby = None);
        retire(&self.cluster.state_dir).unwrap_or_else(|why| log::warn!("{why}"));
    }

    /// A copy has its primary's own configuration file, with its port and its archive.
    fn refusal_of_copy(&mut self, policy: &ClusterPolicy) -> Option<EngineObservation> {
        let copy = Copy::last(&self.cluster.state_dir).ok()??;
        let is_meant = copy.data_dir == launch::data_dir(policy, &self.cluster.state_dir);
        (is_meant && matches!(copy.state(), State::Copied | State::Complete)).then(|| {
            self.end_standby();
            let dir = copy.data_dir.display();
            let why = format!("{dir} holds a standby's copy; give engine.standby_of, or remove it");
            EngineObservation::without_server(EngineState::Failed, why)
        })
    }

    fn publish(&mut self, mode: EngineMode, observed: EngineObservation) {
        let earlier = self.cluster.engine.get();
        let server = observed.server.as_ref();
        let known = server.is_some_and(|server| earlier.status.pid == Some(server.pid));
        let status = EngineStatus {
            mode,
            state: observed.state,
            detail: observed.detail,
            pid: server.map(|server| server.pid),
            major_version: match known {
                true => earlier.status.major_version,
                false => server.and_then(|server| discover::cluster_version(&server.data_dir).ok()),
            },
            data_dir: server.map(|server| server.data_dir.clone()),
            bin_dir: server.map(|server| server.bin_dir.clone()).filter(|dir| dir.is_absolute()),
            user: server.map(|server| server.owner.name.clone()),
            socket_dir: server
                .map(|server| server.socket_dir.clone())
                .filter(|dir| dir.is_absolute()),
            port: server.map(|server| server.port),
            restarts: observed.restarts,
            pending_restart: observed.pending_restart,
        };
        if (status.state, &status.detail) != (earlier.status.state, &earlier.status.detail) {
            log_state(&self.cluster, &status);
        }
        let was_ready = known && earlier.server.is_some();
        let server = observed.server.filter(|server| was_ready || server.phase == Phase::Ready);
        let is_stranger = self.is_stranger(server.as_ref());
        let outline =
            |server: &Option<Postmaster>| server.as_ref().map(|it| (it.process, it.phase));
        let has_changed =
            (outline(&server), is_stranger) != (outline(&earlier.server), earlier.is_stranger);
        let limitations = observed.limitations;
        self.cluster.engine.set(EngineView { status, server, is_stranger, limitations });
        if has_changed {
            (self.wake)(Some(self.cluster.name.clone()));
        }
    }

    /// A stranger is judged again at each look: a unit that is starting can look like anybody's.
    fn is_stranger(&mut self, server: Option<&Postmaster>) -> bool {
        let is_named = self.cluster.is_named.get();
        let is_vouched = |it: &&Postmaster| self.vouched == Some(it.process) || vouch::by_host(it);
        self.vouched = server.filter(|_| !is_named).filter(is_vouched).map(|it| it.process);
        !is_named && self.vouched.is_none()
    }
}

fn log_state(cluster: &Cluster, status: &EngineStatus) {
    let level =
        if status.state == EngineState::Failed { log::Level::Error } else { log::Level::Info };
    let state = format!("{:?}", status.state).to_lowercase();
    let detail = status.detail.as_deref().map(|detail| format!(": {detail}")).unwrap_or_default();
    let line = cluster.says(&format!("engine {state}{detail}"));
    log::log!(level, engine_state = state.as_str(), cluster = cluster.name.as_str(); "{line}");
}

fn answer(waiting: &mut Vec<Reply>, outcome: &Result<(), String>) {
    for reply in waiting.drain(..) {
        let _ = reply.send(outcome.clone());
    }
}
