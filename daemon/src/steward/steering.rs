//! The loop: observe, decide and pin once a second, and move pages in between.

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};

use numasteer_model::placement::Controller;
use numasteer_model::status::{EngineState, Report};
use numasteer_model::text::printable;

use super::act::batch::Allowance;
use super::act::imprint;
use super::board::Board;
use super::observe::machine::Machine;
use super::poolers::Poolers;
use super::report;
use super::watch::Watch;
use super::watchdog::Watchdog;

const TICK: Duration = Duration::from_secs(1);

pub enum Order {
    /// The policy or the engine has changed.
    Look,
    Pause(bool, Sender<()>),
    Quit(Sender<()>),
}

/// What lasts from one server to the next.
pub struct Steering {
    pub board: Arc<Board>,
    pub started: Instant,
    pub paused: bool,
    pub machine: Machine,
    pub controller: Controller,
    pub allowance: Allowance,
    pub watchdog: Watchdog,
    poolers: Poolers,
}

pub fn spawn(board: Arc<Board>, paused: bool) -> Sender<Order> {
    let (orders, inbox) = mpsc::channel();
    super::spawn_named("steering", move || {
        // What an earlier daemon left is taken back even if this one has no server to watch.
        imprint::release(&board.state_dir).unwrap_or_else(|why| log::warn!("{why}"));
        let steering = Steering {
            poolers: Poolers::spawn(&board.state_dir),
            board,
            started: Instant::now(),
            paused,
            machine: Machine::default(),
            controller: Controller::default(),
            allowance: Allowance::default(),
            watchdog: Watchdog::default(),
        };
        steering.run(&inbox);
    });
    orders
}

impl Steering {
    fn run(mut self, inbox: &Receiver<Order>) {
        let (mut watch, mut next_tick) = (None, Instant::now());
        let mut waiting: Option<Sender<()>> = None;
        loop {
            if self.watchdog.feed() {
                watch.iter_mut().for_each(Watch::start_afresh);
            }
            if Instant::now() >= next_tick {
                next_tick = Instant::now() + TICK;
                let mut report = self.tick(&mut watch);
                report.limitations.extend(self.poolers.limitations());
                self.publish(Report { poolers: self.poolers.statuses(), ..report });
                waiting.take().map(|done| done.send(()));
            }
            let next_batch = watch.as_mut().and_then(|watch| watch.move_pages(&mut self));
            self.board.heartbeat.set(Instant::now());
            let wake = next_batch.map_or(next_tick, |batch| batch.min(next_tick));
            match inbox.recv_timeout(wake.saturating_duration_since(Instant::now())) {
                Ok(Order::Look) => next_tick = Instant::now(),
                Ok(Order::Pause(paused, done)) => {
                    (self.paused, waiting, next_tick) = (paused, Some(done), Instant::now())
                }
                Ok(Order::Quit(done)) => {
                    watch.iter_mut().for_each(Watch::let_go);
                    self.poolers.let_go();
                    self.watchdog.dismiss();
                    let _ = done.send(());
                    return;
                }
                Err(RecvTimeoutError::Disconnected) => {
                    return watch.iter_mut().for_each(Watch::let_go);
                }
                Err(RecvTimeoutError::Timeout) => {}
            }
        }
    }

    fn tick(&mut self, watch: &mut Option<Watch>) -> Report {
        let (policy, engine) = (self.board.policy.get(), self.board.engine.get());
        let process = engine.server.as_ref().map(|server| server.process);
        if let Some(mut ended) = watch.take_if(|watch| Some(watch.server.process) != process) {
            ended.let_go();
        }
        let hardware_changed = match self.machine.refresh() {
            Ok(changed) => changed,
            Err(why) => return report::without_engine(self, &policy, why.to_string()),
        };
        self.poolers.follow(&policy, &self.machine, engine.server.as_ref(), self.paused);
        self.board.pooled.set(self.poolers.backends());
        let Some(server) = engine.server else {
            let why = match engine.status.state {
                EngineState::Starting => "the engine is still starting",
                _ => "no engine is running",
            };
            return report::without_engine(self, &policy, why.into());
        };
        let watch = watch.get_or_insert_with(|| Watch::new(server, &self.board.state_dir));
        if hardware_changed {
            watch.start_afresh();
        }
        watch.tick(self, &policy).unwrap_or_else(|why| {
            watch.let_go();
            report::without_engine(self, &policy, format!("{why:#}"))
        })
    }

    fn publish(&self, report: Report) {
        let known = self
            .board
            .steering
            .with(|earlier| std::mem::replace(earlier, report.clone()).limitations);
        for limitation in report.limitations.iter().filter(|limitation| !known.contains(limitation))
        {
            log::warn!("{}", printable(limitation));
        }
    }
}
