//! The loop: observe, decide, reconcile and execute once a second, and move pages in between.
//! It never waits for PostgreSQL.

pub mod apply;
mod observe;
mod reconcile;
mod recorder;
mod rest;
mod server;
mod status;
mod survey;
mod weighing;
mod worker;

use std::path::Path;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};

use numasteer_model::policy::Policy;
use numasteer_model::protocol::Frames;
use numasteer_model::status::Report;

use self::recorder::Recorder;
use self::worker::Turns;
use crate::clusters::{Clusters, Pause, Restraint};
use crate::threads::{self, Shared};

const TICK: Duration = Duration::from_secs(1);
/// Many servers that appear together get one turn.
const GATHERING: Duration = Duration::from_millis(50);
/// Longer than any one step of the loop, short of a kernel that is stuck.
const PATIENCE: Duration = Duration::from_secs(20);

pub struct Steering {
    pub clusters: Arc<Clusters>,
    published: Arc<Published>,
    orders: Sender<Order>,
}

/// What the loop tells the other threads, beside each cluster's report.
struct Published {
    heartbeat: Shared<Instant>,
    turned_at: Shared<Instant>,
    /// For when there is no cluster to report on.
    host: Shared<Report>,
    recorder: Shared<Recorder>,
}

enum Order {
    /// A server has come or gone.
    Look,
    /// Somebody is watching.
    Wake,
    Turn(Sender<()>),
    Quit(Sender<()>),
}

impl Steering {
    pub fn start(state_dir: &Path, policies: Policy, pause: Pause, restraint: Restraint) -> Self {
        let (orders, inbox) = mpsc::channel();
        let wake = orders.clone();
        let wake = Arc::new(move || drop(wake.send(Order::Look)));
        let clusters = Clusters::start(state_dir, policies, pause, restraint, wake);
        let published = Arc::new(Published {
            heartbeat: Shared::new(Instant::now()),
            turned_at: Shared::new(Instant::now()),
            host: Shared::default(),
            recorder: Shared::default(),
        });
        let (its, tells) = (clusters.clone(), published.clone());
        threads::spawn("steering", move || run(Turns::new(its, tells.clone()), &tells, &inbox));
        Self { clusters, published, orders }
    }

    /// Returns once a whole turn has acted on the policy and the pause as they are now.
    pub fn await_turn(&self) {
        self.wait_for(Order::Turn);
    }

    /// The time since the loop last went round.
    pub fn silence(&self) -> Duration {
        self.published.heartbeat.get().elapsed()
    }

    pub fn host_report(&self) -> Report {
        self.published.host.get()
    }

    /// Ends a rest, and waits a moment for a turn if the last one is old.
    pub fn wake(&self) {
        let (done, finished) = mpsc::channel();
        let is_old = self.published.turned_at.get().elapsed() > 2 * TICK;
        let _ = self.orders.send(if is_old { Order::Turn(done) } else { Order::Wake });
        if is_old {
            let _ = finished.recv_timeout(TICK / 2);
        }
    }

    pub fn frames(&self, from: Option<u64>) -> Frames {
        self.wake();
        self.published.recorder.with(|recorder| recorder.frames(from, Instant::now()))
    }

    /// Takes our changes back. The servers go on running, with their pages where they are.
    pub fn shut_down(&self) {
        self.clusters.all().iter().for_each(|engine| engine.stop_supervising());
        self.wait_for(Order::Quit);
    }

    fn wait_for(&self, order: impl FnOnce(Sender<()>) -> Order) {
        let (done, finished) = mpsc::channel();
        let _ = self.orders.send(order(done));
        if finished.recv_timeout(PATIENCE).is_err() {
            log::warn!("the steering loop has not answered; backends may still be pinned");
        }
    }
}

fn run(mut turns: Turns, published: &Published, inbox: &Receiver<Order>) {
    let (mut next_turn, mut waiting) = (Instant::now(), None::<Sender<()>>);
    loop {
        turns.feed_watchdog();
        if Instant::now() >= next_turn {
            next_turn = Instant::now() + TICK;
            if !turns.may_leave_out(TICK) {
                turns.turn();
                published.turned_at.set(Instant::now());
            }
            waiting.take().map(|done| done.send(()));
        }
        let wake = turns.move_pages().map_or(next_turn, |batch| batch.min(next_turn));
        published.heartbeat.set(Instant::now());
        let order = inbox.recv_timeout(wake.saturating_duration_since(Instant::now()));
        match order.inspect(|_| turns.wake()) {
            Ok(Order::Look) => next_turn = next_turn.min(Instant::now() + GATHERING),
            Ok(Order::Turn(done)) => (waiting, next_turn) = (Some(done), Instant::now()),
            Ok(Order::Quit(done)) => {
                turns.let_go();
                return done.send(()).unwrap_or_default();
            }
            Err(RecvTimeoutError::Disconnected) => return turns.let_go(),
            Ok(Order::Wake) | Err(RecvTimeoutError::Timeout) => {}
        }
    }
}
