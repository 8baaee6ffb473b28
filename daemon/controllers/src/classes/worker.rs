//! One cluster's classes. A second thread asks the server, with no lock held, so that a server
//! which hangs never delays taking the weights back.

use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::Result;
use numasteer_linux::steering::process::Process;
use numasteer_model::back_off::BackOff;
use numasteer_postgres::activity::Watcher;
use numasteer_postgres::discover::Phase;
use numasteer_postgres::sql::Endpoint;

use super::keeper::{Keeper, Task};
use crate::clusters::Claim;
use crate::controller::{Cause, Wake, Worker};
use crate::runtime::context::ClusterContext;
use crate::threads::{self, lock};

/// For a server that another cluster still has, and a watchdog that has to be started again.
const TICK: Duration = Duration::from_secs(2);
/// A lightweight lock is held for microseconds, and a flush of the WAL for a few milliseconds.
const SECOND_LOOK_AFTER: Duration = Duration::from_millis(25);
const AFTER_FAILURE: (Duration, Duration) = (Duration::from_millis(500), Duration::from_secs(10));

struct Classes {
    context: ClusterContext,
    running: Option<Running>,
}

struct Running {
    server: (Process, Endpoint),
    task: Task,
    keeper: Arc<Mutex<Keeper>>,
    /// The thread that asks the server ends with this.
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
        let server = server
            .map(|it| (it.process, it.endpoint().with_role(policy.engine.sql_user.as_deref())));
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
    fn start(context: &ClusterContext, server: (Process, Endpoint), task: Task) -> Option<Self> {
        let claim = context.host.clusters.claim(&context.cluster, server.0.pid).ok()?;
        let keeper = Arc::new(Mutex::new(Keeper::new(context.clone(), server.0, &task)));
        let (its, endpoint, (leash, held)) = (keeper.clone(), server.1.clone(), mpsc::channel());
        threads::spawn("activity", move || _ = keep(&its, Watcher::new(endpoint), &held));
        Some(Self { server, task, keeper, _leash: leash, _claim: claim })
    }
}

fn keep(keeper: &Mutex<Keeper>, mut watcher: Watcher, leash: &Receiver<()>) -> Option<()> {
    let nap = |time| (leash.recv_timeout(time) == Err(RecvTimeoutError::Timeout)).then_some(());
    let (started, mut failures) = (Instant::now(), BackOff::default());
    loop {
        let began = Instant::now();
        if let Err(why) = look(keeper, &mut watcher) {
            lock(keeper).lose_sight(why.to_string());
            nap(failures.fail(started.elapsed(), AFTER_FAILURE))?;
            continue;
        }
        failures = BackOff::default();
        let (interval, for_workers) = lock(keeper).intervals();
        let left = || interval.saturating_sub(began.elapsed());
        while let Some(moment) = for_workers.filter(|moment| *moment < left()) {
            nap(moment)?;
            lock(keeper).meet_workers();
        }
        // A server that is slow to answer gets a rest all the same.
        nap(left().max(SECOND_LOOK_AFTER))?;
    }
}

fn look(keeper: &Mutex<Keeper>, watcher: &mut Watcher) -> numasteer_postgres::Result<()> {
    let seen = watcher.look()?;
    if lock(keeper).needs_catalog(&seen) {
        let catalog = watcher.catalog()?;
        lock(keeper).learn_catalog(catalog);
    }
    let needs_locks = lock(keeper).learn(seen)?;
    let contests = if needs_locks { watcher.contests()? } else { Vec::new() };
    if lock(keeper).weigh(&contests) {
        std::thread::sleep(SECOND_LOOK_AFTER);
        let seen = watcher.look()?;
        lock(keeper).weigh_again(seen)?;
    }
    Ok(())
}
