//! One worker's thread: its ticks, and letting go at a pause, after a stall and at the end.

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};

use numasteer_model::back_off::BackOff;

use super::context::{ClusterContext, Context};
use super::watchdog::BusySince;
use crate::clusters::cluster::Cluster;
use crate::controller::{Cause, Controller, Start, Wake, Worker};
use crate::threads::{self, Shared};

const AFTER_FAILURE: (Duration, Duration) = (Duration::from_secs(1), Duration::from_secs(60));
const WHILE_STALLED: Duration = Duration::from_secs(1);

/// Dropped once the order has been carried out. Whoever holds the receiver waits for that.
pub type Done = Sender<()>;

pub enum Order {
    Tick(Wake, Option<Done>),
    Stop(Cause, Done),
}

pub struct WorkerThread {
    pub controller: &'static Controller,
    pub cluster: Option<Arc<Cluster>>,
    /// Why its last tick failed.
    pub failure: Arc<Shared<Option<String>>>,
    orders: Sender<Order>,
}

struct Runner {
    worker: Box<dyn Worker>,
    context: Context,
    cluster: Option<Arc<Cluster>>,
    busy_since: Arc<BusySince>,
    failure: Arc<Shared<Option<String>>>,
    stalls_seen: u64,
    was_suspended: bool,
    back_off: BackOff,
    started: Instant,
}

impl WorkerThread {
    /// `None` if the controller has no worker of that scope. The worker starts once `predecessor`,
    /// which had the same state directory, has ended.
    pub fn spawn(
        controller: &'static Controller,
        context: &Context,
        cluster: Option<&Arc<Cluster>>,
        predecessor: Option<Receiver<()>>,
    ) -> Option<Self> {
        let context = Context { controller: controller.name, ..context.clone() };
        let host = context.clone();
        let start: Box<dyn FnOnce() -> Box<dyn Worker> + Send> = match (&controller.start, cluster)
        {
            (Start::ForTheHost(start), None) => Box::new(move || start(host)),
            (Start::ForEachCluster(start), Some(cluster)) => {
                let context = ClusterContext { host, cluster: cluster.clone() };
                Box::new(move || start(context))
            }
            _ => return None,
        };
        let (orders, inbox) = mpsc::channel();
        let thread =
            Self { controller, cluster: cluster.cloned(), failure: Arc::default(), orders };
        let (cluster, failure) = (thread.cluster.clone(), thread.failure.clone());
        threads::spawn(controller.name, move || {
            predecessor.map(|ended| ended.recv());
            let busy_since = Arc::default();
            if !controller.may_block {
                context.watchdog.watch(&busy_since);
            }
            let runner = Runner {
                worker: start(),
                stalls_seen: context.watchdog.feed(),
                context,
                cluster,
                busy_since,
                failure,
                was_suspended: false,
                back_off: BackOff::default(),
                started: Instant::now(),
            };
            runner.run(&inbox);
        });
        Some(thread)
    }

    pub fn send(&self, order: Order) {
        let _has_ended = self.orders.send(order);
    }
}

impl Runner {
    fn run(mut self, inbox: &Receiver<Order>) {
        let mut next = self.step(Wake::Policy);
        let (cause, _done) = loop {
            let order = match next {
                Some(time) => inbox.recv_timeout(time),
                None => inbox.recv().map_err(Into::into),
            };
            next = match order {
                Ok(Order::Tick(wake, _done)) => self.step(wake),
                Err(RecvTimeoutError::Timeout) => self.step(Wake::Timer),
                Ok(Order::Stop(cause, done)) => break (cause, Some(done)),
                Err(RecvTimeoutError::Disconnected) => break (Cause::Exit, None),
            };
        };
        self.let_go(cause);
        if let Some(cluster) = self.cluster.filter(|_| cause == Cause::Removal) {
            let _kept_unless_empty = std::fs::remove_dir(&cluster.state_dir);
        }
    }

    fn step(&mut self, mut wake: Wake) -> Option<Duration> {
        let stalls = self.context.watchdog.feed();
        if self.context.watchdog.has_timed_out() {
            return Some(WHILE_STALLED);
        }
        self.busy_since.set(Some(Instant::now()));
        if std::mem::replace(&mut self.stalls_seen, stalls) != stalls {
            self.let_go(Cause::Stall);
            wake = Wake::Policy;
        }
        let cluster = self.cluster.as_ref().map(|cluster| &cluster.name);
        let is_suspended = self.context.clusters.why_suspended(cluster).is_some();
        if !std::mem::replace(&mut self.was_suspended, is_suspended) && is_suspended {
            self.let_go(Cause::Pause);
        }
        let outcome = self.worker.tick(wake);
        self.busy_since.set(None);
        self.note(outcome.as_ref().err());
        match outcome {
            Ok(next) => {
                self.back_off = BackOff::default();
                next
            }
            Err(_) => Some(self.back_off.fail(self.started.elapsed(), AFTER_FAILURE)),
        }
    }

    fn let_go(&mut self, cause: Cause) {
        if let Err(why) = self.worker.let_go(cause) {
            log::error!("{}", self.says(&format!("could not take its changes back: {why:#}")));
        }
    }

    fn note(&self, failure: Option<&anyhow::Error>) {
        let failure = failure.map(|why| format!("{}: {why:#}", self.context.controller));
        let earlier = self.failure.with(|known| std::mem::replace(known, failure.clone()));
        if let Some(why) = failure.filter(|why| Some(why) != earlier.as_ref()) {
            log::warn!("{}", self.cluster.as_ref().map_or(why.clone(), |it| it.says(&why)));
        }
    }

    fn says(&self, text: &str) -> String {
        let line = format!("{}: {text}", self.context.controller);
        self.cluster.as_ref().map_or(line.clone(), |cluster| cluster.says(&line))
    }
}
