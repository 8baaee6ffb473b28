//! Looks after the engine: keeps it running, watches it, and steers its workers and pages.
//!
//! One thread supervises the server. Another runs the loop of observe, decide and act, and never
//! waits for PostgreSQL: a third asks the questions in SQL.

mod act;
mod board;
mod engine;
mod history;
mod observe;
mod poolers;
mod report;
mod steering;
mod watch;
mod watchdog;

use std::path::Path;
use std::sync::Arc;
use std::sync::mpsc::{self, Sender};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use numasteer_model::policy::Policy;
use numasteer_model::status::{Decision, Report};

use self::board::Board;
pub use self::watchdog::keep_watch;

/// Longer than any one step of the steering loop, short of a kernel that is stuck.
const STEERING_PATIENCE: Duration = Duration::from_secs(20);

#[derive(Clone)]
pub struct Steward {
    board: Arc<Board>,
    engine: Sender<engine::Order>,
    steering: Sender<steering::Order>,
}

impl Steward {
    pub fn spawn(state_dir: &Path, policy: Policy, paused: bool) -> Self {
        let board = Arc::new(Board::new(state_dir.into(), policy));
        let steering = steering::spawn(board.clone(), paused);
        let engine = engine::spawn(board.clone(), steering.clone());
        Self { board, engine, steering }
    }

    pub fn set_policy(&self, policy: Policy) {
        self.board.policy.set(Arc::new(policy));
        self.ask_engine_to_look();
        let _ = self.steering.send(steering::Order::Look);
    }

    /// Pausing frees the CPUs, since nobody would widen a full pool, and returns once they are.
    pub fn set_paused(&self, paused: bool) {
        self.wait_for_steering(|done| steering::Order::Pause(paused, done));
    }

    /// Returns once the engine takes connections and is prewarmed.
    pub fn start_engine(&self) -> Result<()> {
        self.wait_for_engine(engine::Order::Start)
    }

    pub fn stop_engine(&self) -> Result<()> {
        self.wait_for_engine(engine::Order::Stop)
    }

    pub fn report(&self) -> Report {
        self.board.report()
    }

    /// The oldest first.
    pub fn history(&self) -> Vec<Decision> {
        self.board.history.with(|history| history.decisions())
    }

    /// When the steering loop last went round.
    pub fn heartbeat(&self) -> Instant {
        self.board.heartbeat.get()
    }

    /// Takes our changes back. The engine goes on running, with its pages where they are.
    pub fn shutdown(&self) {
        let _ = self.engine.send(engine::Order::Quit);
        self.wait_for_steering(steering::Order::Quit);
    }

    /// So that a `status` right after a change shows the restart that it needs.
    fn ask_engine_to_look(&self) {
        let (done, looked) = mpsc::channel();
        let _ = self.engine.send(engine::Order::Look(done));
        let _busy_launching = looked.recv_timeout(Duration::from_secs(2));
    }

    fn wait_for_steering(&self, order: impl FnOnce(Sender<()>) -> steering::Order) {
        let (done, finished) = mpsc::channel();
        let _ = self.steering.send(order(done));
        if finished.recv_timeout(STEERING_PATIENCE).is_err() {
            log::warn!("the steering loop has not answered; backends may still be pinned");
        }
    }

    fn wait_for_engine(&self, order: impl FnOnce(engine::Reply) -> engine::Order) -> Result<()> {
        let (reply, outcome) = mpsc::channel();
        let _ = self.engine.send(order(reply));
        outcome.recv().context("the daemon is stopping")?.map_err(|why| anyhow!(why))
    }
}

/// Undoes what a daemon that is gone left on the engine: the pinning and the segment's memory
/// policy. One that is gone `for_good` takes its poolers along.
pub fn release(state_dir: &Path, for_good: bool) -> Result<()> {
    let server = act::imprint::release(state_dir);
    let poolers = poolers::release(state_dir, for_good);
    server?;
    Ok(poolers?)
}

fn spawn_named(name: &str, work: impl FnOnce() + Send + 'static) {
    let spawned = std::thread::Builder::new().name(name.into()).spawn(work);
    spawned.unwrap_or_else(|why| panic!("cannot start the {name} thread: {why}"));
}
