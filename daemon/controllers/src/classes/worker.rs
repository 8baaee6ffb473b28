//! One cluster's thread for its classes. It asks the server with no lock held, so a server that
//! hangs never delays taking the weights back.

use std::collections::BTreeSet;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use numasteer_linux::steering::process::Process;
use numasteer_model::Pid;
use numasteer_model::back_off::BackOff;
use numasteer_model::classes::Class;
use numasteer_postgres::activity::Watcher;
use numasteer_postgres::sql::Endpoint;

use super::keeper::Keeper;
use crate::clusters::cluster::Cluster;
use crate::runtime::watchdog::Pulse;
use crate::threads::{self, lock};

/// A lightweight lock is held for microseconds, and a flush of the WAL for a few milliseconds.
const SECOND_LOOK_AFTER: Duration = Duration::from_millis(25);
const AFTER_FAILURE: (Duration, Duration) = (Duration::from_millis(500), Duration::from_secs(10));

#[derive(Clone, PartialEq)]
pub struct Task {
    pub classes: Vec<Class>,
    pub server: Option<(Process, Endpoint)>,
    /// Why they are only to be counted.
    pub withheld: Option<String>,
    /// A stranger's classes can lower a priority, but not raise it.
    pub is_stranger: bool,
}

#[derive(Default)]
pub struct Classes {
    task: Option<Task>,
    /// The thread ends with the sender.
    running: Option<(Arc<Mutex<Keeper>>, Sender<()>)>,
}

impl Classes {
    /// On return, every process that is known has its weight under `task`.
    pub fn follow(
        &mut self,
        cluster: &Arc<Cluster>,
        task: Task,
        pooled: BTreeSet<Pid>,
        pulse: &Pulse,
    ) {
        let server = task.server.clone().filter(|_| !task.classes.is_empty());
        if server.is_none() || self.task.as_ref().is_some_and(|earlier| earlier.server != server) {
            self.let_go();
        }
        let Some((postmaster, endpoint)) = server else {
            return cluster.classes.set(Keeper::without_server(&task.classes));
        };
        let (keeper, _) = self.running.get_or_insert_with(|| {
            let keeper =
                Arc::new(Mutex::new(Keeper::new(cluster.clone(), postmaster, pulse.clone())));
            let (its, (leash, held)) = (keeper.clone(), mpsc::channel());
            threads::spawn("classes", move || _ = keep(&its, Watcher::new(endpoint), &held));
            (keeper, leash)
        });
        let mut keeper = lock(keeper);
        keeper.pooled = pooled;
        if self.task.as_ref() != Some(&task) {
            keeper.take_on(&task);
            self.task = Some(task);
        }
    }

    pub fn own_backend(&self) -> Option<Pid> {
        lock(&self.running.as_ref()?.0).own_backend
    }

    pub fn let_go(&mut self) {
        self.task = None;
        self.running.take().inspect(|(keeper, _)| lock(keeper).end());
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
