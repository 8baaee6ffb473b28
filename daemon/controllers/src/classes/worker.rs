//! One cluster's classes. A second thread follows the feed, and holds no lock while it waits, so
//! that a server which hangs never delays taking the weights back.

use std::sync::mpsc::{self, Receiver, Sender, TryRecvError};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::Result;
use numasteer_linux::steering::process::Process;
use numasteer_postgres::discover::Phase;

use super::keeper::{Keeper, Task};
use crate::activity::Feed;
use crate::clusters::Claim;
use crate::controller::{Cause, Wake, Worker};
use crate::runtime::context::ClusterContext;
use crate::threads::{self, lock};

/// For a server that another cluster still has, and a watchdog that has to be started again.
const TICK: Duration = Duration::from_secs(2);
/// A lightweight lock is held for microseconds, and a flush of the WAL for a few milliseconds.
const SECOND_LOOK_AFTER: Duration = Duration::from_millis(25);
const SILENCE_CHECKED_EVERY: Duration = Duration::from_millis(500);
const LONGEST_SILENCE: Duration = Duration::from_secs(5);

struct Classes {
    context: ClusterContext,
    running: Option<Running>,
}

struct Running {
    server: Process,
    task: Task,
    keeper: Arc<Mutex<Keeper>>,
    /// The thread that follows the feed ends with this.
    _leash: Sender<()>,
    _claim: Arc<Claim>,
}

pub fn start(context: ClusterContext) -> Box<dyn Worker> {
    Box::new(Classes { context, running: None })
}

impl Worker for Classes {
    /// On return, every process that is known has its weight.
    fn tick(&mut self, _: Wake) -> Result<Option<Duration>> {
        let (policy, engine) = (self.context.policy(), self.context.cluster.engine.get());
        let server =
            engine.server.filter(|it| it.phase != Phase::Starting && !policy.classes.is_empty());
        let server = server.map(|it| it.process);
        let next = server.as_ref().map(|_| TICK);
        if self.running.as_ref().map(|running| &running.server) != server.as_ref() {
            self.end();
        }
        if let Some(server) = server {
            let permit =
                self.context.host.policy().weights.permit().and_then(|()| self.context.permit());
            let task = Task {
                classes: policy.classes.clone(),
                withheld: permit.err(),
                is_stranger: engine.is_stranger,
            };
            match &mut self.running {
                None => self.running = Running::start(&self.context, server, task),
                Some(running) if running.task != task => {
                    lock(&running.keeper).take_on(&task);
                    running.task = task;
                }
                Some(_) => {}
            }
        }
        if self.running.is_none() {
            Keeper::publish_without_server(&self.context, &policy.classes);
        }
        Ok(next)
    }

    fn let_go(&mut self, cause: Cause) -> Result<()> {
        // The tick that follows a pause takes the weights back, and goes on counting.
        if cause != Cause::Pause {
            self.end();
        }
        Ok(())
    }
}

impl Classes {
    fn end(&mut self) {
        self.running.take().inspect(|running| lock(&running.keeper).end());
    }
}

impl Running {
    fn start(context: &ClusterContext, server: Process, task: Task) -> Option<Self> {
        let claim = context.host.clusters.claim(&context.cluster, server.pid).ok()?;
        let keeper = Arc::new(Mutex::new(Keeper::new(context.clone(), server, &task)));
        let (its, cluster, (leash, held)) =
            (keeper.clone(), context.cluster.clone(), mpsc::channel());
        threads::spawn("weights", move || keep(&its, &cluster.feed, &held));
        Some(Self { server, task, keeper, _leash: leash, _claim: claim })
    }
}

fn keep(keeper: &Mutex<Keeper>, feed: &Feed, leash: &Receiver<()>) {
    let samples = feed.subscribe();
    let mut heard_at = Instant::now();
    while leash.try_recv() == Err(TryRecvError::Empty) {
        let interval = lock(keeper).glance_interval();
        let sample = match samples.recv_timeout(interval.unwrap_or(SILENCE_CHECKED_EVERY)) {
            Ok(sample) => {
                heard_at = Instant::now();
                Ok(Some(sample))
            }
            Err(_) if heard_at.elapsed() > LONGEST_SILENCE => {
                feed.latest().and(Err("the server does not answer".into()))
            }
            Err(_) if interval.is_some() => feed.glance().map(|sample| Some(sample.into())),
            Err(_) => feed.latest().map(|_| None),
        };
        match sample {
            Ok(Some(sample)) => {
                let needs_second_look = lock(keeper).learn(&sample);
                if needs_second_look {
                    std::thread::sleep(SECOND_LOOK_AFTER);
                    let _next_sample_says_why =
                        feed.glance().map(|it| lock(keeper).learn_again(&it));
                }
            }
            Ok(None) => {}
            Err(why) => lock(keeper).lose_sight(why),
        }
    }
}
