//! Starting threads, and sharing values between them.

use std::sync::{Mutex, MutexGuard, PoisonError, TryLockError};
use std::thread;
use std::time::{Duration, Instant};

use numasteer_linux::steering::home_node;
use numasteer_model::CpuSet;

/// A value whose lock is never held across a system call.
#[derive(Default)]
pub struct Shared<T>(Mutex<T>);

impl<T> Shared<T> {
    pub fn new(value: T) -> Self {
        Self(Mutex::new(value))
    }

    pub fn with<R>(&self, work: impl FnOnce(&mut T) -> R) -> R {
        work(&mut lock(&self.0))
    }

    pub fn set(&self, value: T) {
        self.with(|shared| *shared = value);
    }

    pub fn get(&self) -> T
    where
        T: Clone,
    {
        self.with(|shared| shared.clone())
    }
}

pub fn spawn(name: &str, work: impl FnOnce() + Send + 'static) {
    let spawned = thread::Builder::new().name(name.into()).spawn(work);
    spawned.unwrap_or_else(|why| panic!("cannot start the {name} thread: {why}"));
}

/// For a thread that wakes often. Each time it woke on another node, all that it works on would
/// cross with it. What it starts inherits the mask, so it must start no server, pooler or standby.
/// Returns the CPUs that it has given up some of.
pub fn stay_on_one_node() -> Option<CpuSet> {
    home_node::stay().inspect_err(|why| log::debug!("a thread runs on any node: {why}")).ok()?
}

/// Returns false if `patience` runs out first.
pub fn wait(patience: Duration, mut holds: impl FnMut() -> bool) -> bool {
    let deadline = Instant::now() + patience;
    while !holds() {
        if Instant::now() > deadline {
            return false;
        }
        thread::sleep(Duration::from_millis(20));
    }
    true
}

/// A panic ends the process, so no lock is ever seen poisoned.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn lock_within<T>(mutex: &Mutex<T>, patience: Duration) -> Option<MutexGuard<'_, T>> {
    let deadline = Instant::now() + patience;
    loop {
        match mutex.try_lock() {
            Ok(guard) => return Some(guard),
            Err(TryLockError::Poisoned(poisoned)) => return Some(poisoned.into_inner()),
            Err(TryLockError::WouldBlock) if Instant::now() >= deadline => return None,
            Err(TryLockError::WouldBlock) => thread::sleep(Duration::from_millis(10)),
        }
    }
}
