//! What the threads share: the running policy and the controllers.
//!
//! Changes take turns at the configuration's lock, and may hold it for as long as the kernel takes.
//! Status, `pause` and the watchdog never take it.

mod present;
mod requests;
mod status;

use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use numasteer_controllers::clusters::{Pause, Switches};
use numasteer_controllers::runtime::Runtime;
use numasteer_controllers::threads::{Shared, lock, lock_within};
use numasteer_model::protocol::{Refusal, RefusalKind};
use numasteer_model::status::{EngineState, HostState, Status};

use crate::config::files::FileWatch;
use crate::config::saved::{Adjustments, LastApply, Saved};
use crate::config::{Config, Tuning};
use crate::history::{HistoryRecorder, Outbox};
use crate::{Cli, metrics};

/// How long a change waits for its turn.
const TURN_PATIENCE: Duration = Duration::from_secs(60);
const STOP_PATIENCE: Duration = Duration::from_secs(2);

pub struct Daemon {
    state_dir: PathBuf,
    runtime: Runtime,
    config: Mutex<Config>,
    /// The configuration's part of the status, as of the last change.
    published: Shared<(Status, Adjustments)>,
    pausing: Mutex<()>,
    /// Anyone who may read can ask for a survey, and each takes a connection to the server.
    surveying: Mutex<()>,
    reload_asked: AtomicBool,
    metrics: Mutex<metrics::Endpoint>,
    past: Mutex<HistoryRecorder>,
    outbox: Arc<Outbox>,
}

impl Daemon {
    pub fn start(cli: &Cli, config: Config) -> Arc<Self> {
        let mut complaints = Vec::new();
        let pause = Pause::load(&cli.state_dir, &mut complaints);
        complaints.iter().for_each(|why| log::warn!(event = "saved_state"; "{why}"));
        let is_rolled_back = config.status().host.state == HostState::RolledBack;
        let switches = Switches { has_no_host: cli.no_host, is_rolled_back, is_on_trial: false };
        let runtime = Runtime::start(&cli.state_dir, config.policy().clone(), pause, switches);
        let (past, outbox) = HistoryRecorder::new(&cli.state_dir);
        let daemon = Arc::new_cyclic(|daemon: &Weak<Self>| {
            let daemon = daemon.clone();
            let source = Arc::new(move || {
                let daemon = daemon.upgrade()?;
                daemon.runtime.clusters.note_reader();
                Some(daemon.status(None))
            });
            Self {
                state_dir: cli.state_dir.clone(),
                runtime,
                published: Shared::default(),
                config: Mutex::new(config),
                pausing: Mutex::default(),
                surveying: Mutex::default(),
                reload_asked: false.into(),
                metrics: Mutex::new(metrics::Endpoint::new(source)),
                past: Mutex::new(past),
                outbox,
            }
        });
        daemon.publish(&lock(&daemon.config));
        daemon.note_present();
        daemon
    }

    pub fn shut_down(&self) {
        self.note_end();
        self.runtime.shut_down();
        // Host settings outlast the daemon, and those of a trial must not.
        if let Some(mut config) = lock_within(&self.config, STOP_PATIENCE) {
            config.end_trial();
        }
        if let Err(error) = LastApply::default().save(&self.state_dir) {
            log::warn!("{error}");
        }
        self.await_history();
    }

    /// For how long a controller has been stuck.
    pub fn silence(&self) -> Duration {
        self.runtime.silence()
    }

    pub fn ask_for_reload(&self) {
        self.reload_asked.store(true, Ordering::Relaxed);
    }

    /// Reloads if a signal asked for it or the files changed, once they are written in full.
    pub fn follow_files(&self, watch: &mut FileWatch) {
        let (sources, changed) = {
            let config = lock(&self.config);
            (config.sources().clone(), config.files_have_changed())
        };
        watch.follow(&sources);
        if watch.is_being_written(&sources) {
            return;
        }
        let asked = self.reload_asked.swap(false, Ordering::Relaxed);
        if asked || changed {
            let tuning = if asked { Tuning::Ordered } else { Tuning::IfChanged };
            // A refusal is logged, and kept for status.
            if self.change(|config| config.reload(tuning)).is_ok() && asked {
                self.note_rollback(false);
            }
            watch.follow(&lock(&self.config).sources().clone());
        }
    }

    pub fn check_host(&self) {
        if lock(&self.config).has_lapsed_trial() {
            let _ = self.change(|config| {
                config.end_lapsed_trial();
                Ok(())
            });
        }
        let engines =
            self.runtime.clusters.all().into_iter().map(|it| it.cluster.engine.get().status);
        let running = engines.filter(|it| it.state == EngineState::Running).filter_map(|it| it.pid);
        let mut config = lock(&self.config);
        config.check_host(running.collect());
        self.publish(&config);
    }

    fn change<T>(&self, act: impl FnOnce(&mut Config) -> Result<T, Refusal>) -> Result<T, Refusal> {
        let mut config = lock_within(&self.config, TURN_PATIENCE).ok_or_else(|| {
            RefusalKind::Busy.because("an earlier change is still under way; nothing was done")
        })?;
        let outcome = act(&mut config);
        self.publish(&config);
        let (before, after) = (self.runtime.clusters.policy(), config.policy());
        if *before != *after
            || before.defaults.states_move_budget() != after.defaults.states_move_budget()
        {
            self.runtime.clusters.set_policy(after.clone());
            let _turn = lock(&self.pausing);
            self.runtime.await_workers();
        }
        outcome
    }

    /// Returns once the pins and weights are taken back, or given again.
    fn note_rollback(&self, is_rolled_back: bool) {
        let switches = &self.runtime.clusters.switches;
        if switches.with(|it| std::mem::replace(&mut it.is_rolled_back, is_rolled_back))
            != is_rolled_back
        {
            let _turn = lock(&self.pausing);
            self.runtime.await_workers();
        }
    }

    fn publish(&self, config: &Config) {
        self.runtime.clusters.switches.with(|it| it.is_on_trial = config.is_on_trial());
        let mut status = config.status();
        let mut metrics = lock(&self.metrics);
        metrics.listen(config.policy().metrics.listen);
        status.first_mut().limitations.extend(metrics.trouble());
        self.published.set((status, config.adjustments().clone()));
    }
}
