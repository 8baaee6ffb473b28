//! What the threads share: the steward, the manager, and the answer to each request.
//!
//! Changes take turns at the manager's lock, and may hold it for as long as the kernel takes.
//! Status, `pause` and the watchdog never take it.

use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use numasteer_model::Pid;
use numasteer_model::policy::{EngineMode, Rule};
use numasteer_model::protocol::{
    Backends, Done, EngineAction, JudgedHistory, Refusal, RefusalKind, Request, Status,
};
use numasteer_model::status::EngineState;
use numasteer_postgres::launch::Launch;
use serde::Serialize;
use serde_json::Value;

use crate::bounds::{lock, lock_within};
use crate::control::known_names;
use crate::manager::{Manager, Tuning};
use crate::saved::{Adjustments, Pause, Saved, Session};
use crate::steward::Steward;
use crate::watch::Watch;
use crate::{Cli, metrics};

/// How long a change waits for its turn.
const TURN_PATIENCE: Duration = Duration::from_secs(60);
const WORRYING_SILENCE: Duration = Duration::from_secs(15);

pub struct Daemon {
    state_dir: PathBuf,
    steward: Steward,
    manager: Mutex<Manager>,
    /// The manager's status as of the last change.
    published: Mutex<Status>,
    paused: AtomicBool,
    pausing: Mutex<()>,
    reload_asked: AtomicBool,
    metrics: Mutex<metrics::Endpoint>,
}

impl Daemon {
    pub fn start(cli: &Cli, manager: Manager) -> Arc<Self> {
        let mut complaints = Vec::new();
        let Pause { paused } = Pause::load(&cli.state_dir, &mut complaints);
        complaints.iter().for_each(|why| log::warn!(event = "saved_state"; "{why}"));
        let steward = Steward::spawn(&cli.state_dir, manager.policy().clone(), paused);
        let daemon = Arc::new_cyclic(|daemon: &Weak<Self>| {
            let daemon = daemon.clone();
            let source = Arc::new(move || Some(daemon.upgrade()?.status()));
            Self {
                state_dir: cli.state_dir.clone(),
                steward,
                published: Mutex::new(manager.status()),
                manager: Mutex::new(manager),
                paused: paused.into(),
                pausing: Mutex::default(),
                reload_asked: false.into(),
                metrics: Mutex::new(metrics::Endpoint::new(source)),
            }
        });
        daemon.publish(&lock(&daemon.manager));
        daemon
    }

    pub fn shut_down(&self) {
        self.steward.shutdown();
        if let Err(error) = Session::default().save(&self.state_dir) {
            log::warn!("{error}");
        }
    }

    /// The time since the steward's loop last turned.
    pub fn silence(&self) -> Duration {
        self.steward.heartbeat().elapsed()
    }

    pub fn status(&self) -> Status {
        let mut status = lock(&self.published).clone();
        let ours = std::mem::replace(&mut status.report, self.steward.report()).limitations;
        status.report.limitations.extend(ours);
        let silence = self.silence();
        if silence > WORRYING_SILENCE {
            let age = silence.as_secs();
            status.report.limitations.push(format!("steering is stuck; this is {age} s old"));
        }
        status.version = env!("CARGO_PKG_VERSION").into();
        status.daemon_pid = Some(Pid(std::process::id()));
        status.paused = self.paused.load(Ordering::Relaxed);
        status
    }

    pub fn answer(&self, request: Request) -> Result<Value, Refusal> {
        match request {
            Request::Status => json(self.status()),
            Request::History => {
                let judged =
                    self.steward.history().into_iter().map(|it| self.steward.with_effects(it));
                json(JudgedHistory { decisions: judged.collect() })
            }
            Request::Set { key, value } => {
                let message = format!("{key} = {value}, until `numasteerctl reset`");
                self.adjust(|all| all.set(&key, &value), &message, &message)
            }
            Request::Reset { key: Some(key) } => self.adjust(
                |all| all.reset(&key),
                &format!("{key} follows the policy files again"),
                &format!("{key} has no override"),
            ),
            Request::Reset { key: None } => self.adjust(
                |all| *all = Adjustments::default(),
                "every override and pin is dropped",
                "no override or pin is in force",
            ),
            Request::Pin { rule } => self.pin(rule),
            Request::Unpin { backends: Some(backends) } => self.adjust(
                |all| all.unpin(&backends),
                &format!("{backends} is no longer pinned"),
                &format!("{backends} has no pin"),
            ),
            Request::Unpin { backends: None } => {
                self.adjust(|all| all.pins.clear(), "every pin is dropped", "there is no pin")
            }
            Request::Pause => self.pause(true, "paused: no page moves, and backends run anywhere"),
            Request::Resume => self.pause(false, "resumed"),
            Request::Reload => {
                let notes = self.change(|manager| manager.reload(Tuning::Ordered))?;
                self.done_steering(&format!("reloaded {}", self.status().policy_source), notes)
            }
            Request::Engine { action } => self.run_engine(action),
            Request::Apply { source } => {
                let mut applied = self.change(|manager| manager.apply(&source))?;
                applied.pending_restart = self.steward.report().engine.pending_restart;
                json(applied)
            }
            Request::Rollback => json(self.change(Manager::roll_back)?),
        }
    }

    pub fn ask_for_reload(&self) {
        self.reload_asked.store(true, Ordering::Relaxed);
    }

    /// Reloads if a signal asked for it or the files changed, once they are written in full.
    pub fn follow_files(&self, watch: &mut Watch) {
        let (sources, changed) = {
            let manager = lock(&self.manager);
            (manager.sources().clone(), manager.files_have_changed())
        };
        watch.follow(&sources);
        if watch.is_being_written(&sources) {
            return;
        }
        let asked = self.reload_asked.swap(false, Ordering::Relaxed);
        if asked || changed {
            let tuning = if asked { Tuning::Ordered } else { Tuning::IfChanged };
            // The manager logs a refusal, and keeps it for status.
            let _ = self.change(|manager| manager.reload(tuning));
            watch.follow(&lock(&self.manager).sources().clone());
        }
    }

    pub fn check_host(&self) {
        let engine_runs = self.steward.report().engine.state == EngineState::Running;
        let mut manager = lock(&self.manager);
        manager.check_host(engine_runs);
        self.publish(&manager);
    }

    fn change<T>(
        &self,
        act: impl FnOnce(&mut Manager) -> Result<T, Refusal>,
    ) -> Result<T, Refusal> {
        let mut manager = lock_within(&self.manager, TURN_PATIENCE).ok_or_else(|| {
            RefusalKind::Busy.because("an earlier change is still under way; nothing was done")
        })?;
        let before = manager.policy().clone();
        let outcome = act(&mut manager);
        self.publish(&manager);
        let after = manager.policy();
        if *after != before || after.states_move_budget() != before.states_move_budget() {
            self.steward.set_policy(manager.policy().clone());
            self.await_steward();
        }
        outcome
    }

    fn publish(&self, manager: &Manager) {
        let mut status = manager.status();
        let mut metrics = lock(&self.metrics);
        metrics.listen(manager.policy().metrics.listen);
        status.report.limitations.extend(metrics.trouble());
        *lock(&self.published) = status;
    }

    /// So that the next status shows a change: this call returns after a whole turn of the loop.
    fn await_steward(&self) {
        let _turn = lock(&self.pausing);
        self.steward.set_paused(self.paused.load(Ordering::Relaxed));
    }

    fn adjust(
        &self,
        change: impl FnOnce(&mut Adjustments),
        if_changed: &str,
        if_not: &str,
    ) -> Result<Value, Refusal> {
        let (changed, notes) = self.change(|manager| manager.adjust(change))?;
        self.done_steering(if changed { if_changed } else { if_not }, notes)
    }

    fn pin(&self, rule: Rule) -> Result<Value, Refusal> {
        let backends = Backends::from(&rule);
        let names = [&backends.database, &backends.role, &backends.application];
        let mut given = names.into_iter().flatten().peekable();
        if given.peek().is_none() || given.any(String::is_empty) {
            let why = "a pin needs the name of a database, a role or an application";
            return Err(RefusalKind::BadInput.because(why));
        }
        let message = format!("{backends} is pinned to node {}", rule.node);
        let (mut notes, role) = self.change(|manager| {
            let (_, notes) = manager.adjust(|all| all.pin(rule))?;
            Ok((notes, manager.policy().engine.sql_user.clone()))
        })?;
        // Only a warning: the database or the role may be about to be made.
        notes.extend(known_names::warnings(&backends, self.steward.server(), role));
        self.done_steering(&message, notes)
    }

    /// This is the emergency brake, so it works even when it cannot be saved.
    fn pause(&self, paused: bool, message: &str) -> Result<Value, Refusal> {
        let _turn = lock(&self.pausing);
        self.steward.set_paused(paused);
        self.paused.store(paused, Ordering::Relaxed);
        let unsaved = Pause { paused }.save(&self.state_dir).err();
        let note =
            |error| format!("this lasts only until the daemon restarts: cannot save {error}");
        self.done(message, unsaved.map(note).into_iter().collect())
    }

    fn run_engine(&self, action: EngineAction) -> Result<Value, Refusal> {
        let failed = |error| RefusalKind::Failed.because(error);
        let launches = self.steward.report().engine.mode == EngineMode::Launch;
        if launches && action == EngineAction::Restart {
            self.rehearse_launch()?;
        }
        if action != EngineAction::Start {
            self.steward.stop_engine().map_err(failed)?;
        }
        if action == EngineAction::Stop {
            return self.done("the engine is stopped", Vec::new());
        }
        // Whatever becomes of the tuning, the server gets its chance to start.
        let tuned = self.change(|manager| Ok(manager.tune_for_launch()));
        let notes = tuned.unwrap_or_else(|why| vec![why.message]);
        self.steward.start_engine().map_err(failed)?;
        self.done("the engine is running", notes)
    }

    /// A working server is not stopped for settings that PostgreSQL would then refuse.
    fn rehearse_launch(&self) -> Result<(), Refusal> {
        let policy = self.change(|manager| Ok(manager.policy().clone()))?;
        let tried = Launch::plan(&policy, &self.state_dir).and_then(|launch| launch.segment_size());
        tried.map(drop).map_err(|why| {
            RefusalKind::Failed
                .because(format!("nothing was stopped, since it would not start: {why}"))
        })
    }

    /// For a change that would show in the steering, unless that is paused.
    fn done_steering(&self, message: &str, mut notes: Vec<String>) -> Result<Value, Refusal> {
        if self.paused.load(Ordering::Relaxed) {
            notes.push("steering stays paused until `numasteerctl resume`".into());
        }
        self.done(message, notes)
    }

    fn done(&self, message: &str, mut notes: Vec<String>) -> Result<Value, Refusal> {
        notes.extend(lock(&self.metrics).trouble());
        let pending_restart = self.steward.report().engine.pending_restart;
        json(Done { message: message.into(), notes, pending_restart })
    }
}

fn json(reply: impl Serialize) -> Result<Value, Refusal> {
    serde_json::to_value(reply).map_err(|error| RefusalKind::Failed.because(error))
}
