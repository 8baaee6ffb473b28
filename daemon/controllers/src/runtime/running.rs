//! Gives the host and each cluster their workers, and passes news and orders on to them.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};

use numasteer_model::ClusterName;
use numasteer_model::policy::Policy;
use numasteer_postgres::lineup;

use super::context::Context;
use super::release;
use super::thread::{Done, Order, WorkerThread};
use super::watchdog::Watchdog;
use crate::clusters::cluster::Cluster;
use crate::clusters::{Clusters, Pause, Switches};
use crate::controller::{Cause, Wake};
use crate::registry::REGISTRY;
use crate::threads::{self, Shared};

const TICK: Duration = Duration::from_secs(1);
/// Longer than any tick that does not block, short of a kernel that is stuck.
const PATIENCE: Duration = Duration::from_secs(20);
/// A reply does not wait longer for systemd or a pooler; `status` shows when they have followed.
const PATIENCE_WITH_OTHER_PROGRAMS: Duration = Duration::from_secs(4);
/// Taking a neighbour's CPUs back has systemd reload twice. The unit allows a stop 25 s.
const PATIENCE_AT_A_STOP: Duration = Duration::from_secs(15);
const PATIENCE_FOR_STATUS: Duration = Duration::from_millis(500);

pub struct Runtime {
    pub clusters: Arc<Clusters>,
    watchdog: Arc<Watchdog>,
    workers: Arc<Shared<Vec<WorkerThread>>>,
    messages: Sender<Message>,
}

enum Message {
    /// Without a cluster, the news is for every worker.
    Server(Option<ClusterName>),
    /// With one `Done` for the workers that do not block, and one for those that may.
    Policy([Done; 2]),
    Stop(Done),
}

struct Manager {
    context: Context,
    workers: Arc<Shared<Vec<WorkerThread>>>,
    clusters: Vec<Arc<Cluster>>,
    /// Workers that are ending, by their controller and state directory.
    ending: BTreeMap<(&'static str, PathBuf), Receiver<()>>,
}

impl Runtime {
    pub fn start(state_dir: &Path, policy: Policy, pause: Pause, switches: Switches) -> Self {
        let (messages, inbox) = mpsc::channel();
        let news = messages.clone();
        let on_change = Arc::new(move |cluster| drop(news.send(Message::Server(cluster))));
        let clusters = Clusters::start(state_dir, policy, pause, switches, on_change);
        let watchdog = Arc::new(Watchdog::new(state_dir));
        let runtime = Self { clusters, watchdog, workers: Arc::default(), messages };
        let manager = Manager {
            context: Context {
                controller: "runtime",
                clusters: runtime.clusters.clone(),
                watchdog: runtime.watchdog.clone(),
            },
            workers: runtime.workers.clone(),
            clusters: Vec::new(),
            ending: BTreeMap::new(),
        };
        threads::spawn("runtime", move || manager.run(&inbox));
        runtime
    }

    /// Returns once the workers have acted on the policy and the pause as they are now.
    pub fn await_workers(&self) {
        let (started, (quick, acted), (slow, followed)) =
            (Instant::now(), mpsc::channel(), mpsc::channel());
        let _ = self.messages.send(Message::Policy([quick, slow]));
        if !is_done(&acted, PATIENCE) {
            log::warn!("a controller has not answered; backends may still be pinned");
        }
        is_done(&followed, PATIENCE_WITH_OTHER_PROGRAMS.saturating_sub(started.elapsed()));
    }

    /// Gives workers that rest a moment to bring their figures up to date.
    pub fn refresh(&self) {
        let (done, refreshed) = mpsc::channel();
        self.workers.with(|workers| {
            let quick = workers.iter().filter(|it| !it.controller.may_block);
            quick.for_each(|it| it.send(Order::Tick(Wake::Watched, Some(done.clone()))));
        });
        drop(done);
        is_done(&refreshed, PATIENCE_FOR_STATUS);
    }

    /// How long the slowest of the workers that must not block has been in its tick.
    pub fn silence(&self) -> Duration {
        self.watchdog.silence()
    }

    /// Why the ticks of the host's workers, and of this cluster's, are failing.
    pub fn failures(&self, cluster: &ClusterName) -> Vec<String> {
        self.workers.with(|workers| {
            let its = workers
                .iter()
                .filter(|it| it.cluster.as_ref().is_none_or(|it| it.name == *cluster));
            its.filter_map(|worker| worker.failure.get()).collect()
        })
    }

    /// Takes our changes back. The servers go on running, with their pages where they are.
    pub fn shut_down(&self) {
        self.clusters.all().iter().for_each(|engine| engine.stop_supervising());
        let (done, stopped) = mpsc::channel();
        let _ = self.messages.send(Message::Stop(done));
        if !is_done(&stopped, PATIENCE) {
            log::warn!("a controller has not answered; the watchdog takes its changes back");
        }
    }
}

fn is_done(receiver: &Receiver<()>, patience: Duration) -> bool {
    receiver.recv_timeout(patience) != Err(RecvTimeoutError::Timeout)
}

impl Manager {
    fn run(mut self, inbox: &Receiver<Message>) {
        self.clear_up_after_earlier_daemon();
        self.start_workers(None);
        let (mut stalls, mut message) = (0, Err(RecvTimeoutError::Timeout));
        loop {
            self.follow_clusters();
            if std::mem::replace(&mut stalls, self.context.watchdog.feed()) != stalls {
                self.tell(|_| Some(Order::Tick(Wake::Timer, None)));
            }
            match message {
                Ok(Message::Server(name)) => self.tell(|worker| {
                    let both = worker.cluster.as_ref().zip(name.as_ref());
                    let is_its = both.is_none_or(|(cluster, name)| cluster.name == *name);
                    is_its.then_some(Order::Tick(Wake::Server, None))
                }),
                Ok(Message::Policy(done)) => self.tell(|worker| {
                    let done = done[usize::from(worker.controller.may_block)].clone();
                    Some(Order::Tick(Wake::Policy, Some(done)))
                }),
                Ok(Message::Stop(_done)) => return self.stop(),
                Err(RecvTimeoutError::Disconnected) => return self.stop(),
                Err(RecvTimeoutError::Timeout) => {}
            }
            message = inbox.recv_timeout(TICK);
        }
    }

    /// That covers clusters which this daemon does not have.
    fn clear_up_after_earlier_daemon(&self) {
        let (state_dir, ours) = (self.context.state_dir(), self.context.clusters.all());
        let mut gone = lineup::state_dirs(state_dir);
        gone.retain(|dir| ours.iter().all(|engine| engine.cluster.state_dir != *dir));
        warn_of(release::everything(state_dir, Cause::Start));
        warn_of(release::in_dirs(&gone, Cause::Removal));
    }

    fn follow_clusters(&mut self) {
        let now: Vec<_> = self.context.clusters.all().into_iter().map(|it| it.cluster).collect();
        let is_among =
            |cluster: &Arc<Cluster>, all: &[_]| all.iter().any(|it| Arc::ptr_eq(it, cluster));
        let has_left =
            |it: &mut WorkerThread| it.cluster.as_ref().is_some_and(|it| !is_among(it, &now));
        let left: Vec<_> = self.workers.with(|all| all.extract_if(.., has_left).collect());
        self.ending.retain(|_, ended| !is_done(ended, Duration::ZERO));
        for worker in left {
            let (done, ended) = mpsc::channel();
            worker.send(Order::Stop(Cause::Removal, done));
            let dir = worker.cluster.map(|cluster| cluster.state_dir.clone()).unwrap_or_default();
            self.ending.insert((worker.controller.name, dir), ended);
        }
        let before = std::mem::replace(&mut self.clusters, now.clone());
        for cluster in now.iter().filter(|cluster| !is_among(cluster, &before)) {
            self.start_workers(Some(cluster));
        }
    }

    fn start_workers(&mut self, cluster: Option<&Arc<Cluster>>) {
        for controller in REGISTRY {
            let key = cluster.map(|cluster| (controller.name, cluster.state_dir.clone()));
            let predecessor = key.and_then(|key| self.ending.remove(&key));
            let worker = WorkerThread::spawn(controller, &self.context, cluster, predecessor);
            self.workers.with(|workers| workers.extend(worker));
        }
    }

    fn tell(&self, order_for: impl Fn(&WorkerThread) -> Option<Order>) {
        self.workers.with(|workers| {
            for worker in workers {
                order_for(worker).into_iter().for_each(|order| worker.send(order));
            }
        });
    }

    /// If a worker does not answer, the watchdog stays, and frees the rest when the daemon has gone.
    fn stop(&self) {
        let (done, stopped) = mpsc::channel();
        self.tell(|_| Some(Order::Stop(Cause::Exit, done.clone())));
        drop(done);
        if is_done(&stopped, PATIENCE_AT_A_STOP) {
            warn_of(release::everything(self.context.state_dir(), Cause::Exit));
            self.context.watchdog.dismiss();
        }
    }
}

fn warn_of(outcome: anyhow::Result<()>) {
    outcome.unwrap_or_else(|why| log::warn!("{why}"));
}
