//! The standby's next step: to be copied, started, stopped, deleted or left alone.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use nix::sys::signal::Signal;
use numasteer_linux::steering::process::Process;
use numasteer_model::Bytes;
use numasteer_model::back_off::BackOff;
use numasteer_model::policy::ClusterPolicy;
use numasteer_model::status::EngineState;
use numasteer_postgres::launch;

use super::fitness::{self, Remedy, Seen};
use super::guard::{Guard, GuardState};
use crate::clusters::cluster::Cluster;
use crate::clusters::engine::launched::Launched;
use crate::clusters::engine::observation::EngineObservation;
use crate::standby::guard_process::{Ending, Task};
use crate::standby::server::{self, Config, Copy, Disks, Primary, State};

/// Each try at a copy makes the primary write a checkpoint and read all of its files.
const BACK_OFF: (Duration, Duration) = (Duration::from_secs(15), Duration::from_secs(3600));
/// A copy that falls behind again within this time is not made again at once.
const RECOPY_MEMORY: Duration = Duration::from_secs(24 * 3600);
/// How long a reason to keep the copy stands before the files are read again.
const RECHECK: Duration = Duration::from_secs(30);
/// A new daemon takes a moment to find the primary.
const SETTLING: Duration = Duration::from_secs(10);

pub struct Situation<'a> {
    pub policy: &'a Arc<ClusterPolicy>,
    pub primary: Result<&'a Primary, &'a String>,
    pub is_new_survey: bool,
    pub surveyed_at: Option<Instant>,
    pub seen: Option<Seen>,
    /// Why no reader could reach it.
    pub no_entrance: Option<String>,
}

pub struct Lifecycle {
    cluster: Arc<Cluster>,
    pub guard: Guard,
    /// False after `engine stop`, or a stop from outside, which then has a note.
    wanted: bool,
    stop_note: Option<String>,
    /// Why it is not copied or run now, until `back_off` allows another try.
    failure: Option<String>,
    back_off: BackOff,
    created: Instant,
    recopied_at: Option<Instant>,
    /// Why the copy may have commits that this run of the primary lacks.
    doubt: Option<(Process, Instant, String)>,
    /// Why the copy could not be deleted.
    kept: Option<(Instant, String)>,
    /// The settings last written, and the launch that uses them with the policy that it came from.
    config: Option<Config>,
    is_config_stale: bool,
    launch: Option<(Arc<ClusterPolicy>, Arc<ClusterPolicy>)>,
    /// What the server is being stopped for.
    remedy: Option<Remedy>,
    /// Until the server is seen running under this guard, a stop may be the last one's doing.
    has_new_guard: bool,
}

impl Lifecycle {
    pub fn new(cluster: Arc<Cluster>) -> Self {
        Self {
            guard: Guard::new(&cluster.state_dir),
            cluster,
            wanted: true,
            stop_note: None,
            failure: None,
            back_off: BackOff::default(),
            created: Instant::now(),
            recopied_at: None,
            doubt: None,
            kept: None,
            config: None,
            is_config_stale: true,
            launch: None,
            remedy: None,
            has_new_guard: false,
        }
    }

    pub fn want(&mut self, run: bool) {
        self.wanted = run;
        self.stop_note = None;
        self.back_off = BackOff::default();
        self.doubt = None;
        self.kept = None;
    }

    pub fn is_wanted(&self) -> bool {
        self.wanted
    }

    /// Why a standby that streams and has caught up may take no readers.
    pub fn unfit(&self, policy: &ClusterPolicy) -> Option<String> {
        match self.guard.report().and_then(|report| report.primary) {
            None => Some("it has no guard yet".into()),
            Some(primary) if !primary.is_alive() => Some(fitness::NOT_STREAMING.into()),
            Some(_) => (self.config.as_ref()?.is_serializable(policy))
                .then(|| fitness::serializable("the server")),
        }
    }

    pub fn step(&mut self, now: &Situation<'_>, launched: &mut Launched) -> EngineObservation {
        self.is_config_stale |= now.is_new_survey;
        if let GuardState::Ending(Ending::NoRoom(why) | Ending::Failed(why)) =
            self.guard.duty.clone()
        {
            self.fail(why);
        }
        self.try_step(now, launched).unwrap_or_else(|why| {
            self.fail(format!("{why:#}"));
            self.guard.dismiss();
            failed(format!("{why:#}"))
        })
    }

    fn try_step(
        &mut self,
        now: &Situation<'_>,
        launched: &mut Launched,
    ) -> Result<EngineObservation> {
        let state_dir = &self.cluster.state_dir.clone();
        let data_dir = launch::data_dir(now.policy, state_dir);
        let mut copy = match Copy::last(state_dir)? {
            Some(last) if last.data_dir == data_dir => last,
            // The record of the last one is replaced only once that has stopped.
            Some(last) if last.server().is_some() || !self.guard.is_absent() => {
                server::retire(state_dir)?;
                return Ok(starting("it moves to another directory"));
            }
            _ => Copy::open(&data_dir, state_dir)?,
        };
        copy.adopt()?;
        let is_copying = self.guard.report().is_some_and(|report| report.is_copying)
            || copy.unguarded_copier().is_some();
        let state = copy.state();
        if state != State::Complete {
            self.remedy = None;
        }
        let left_alone = |what| failed(format!("{} {what}; it is left alone", data_dir.display()));
        match (state, now.primary) {
            (State::Promoted, _) => {
                self.guard.dismiss();
                Ok(left_alone("has been promoted, or its standby.signal has been changed"))
            }
            (State::Foreign, _) => {
                self.guard.dismiss();
                Ok(left_alone(
                    "is not empty, and is not the copy that numasteer made, or was promoted since",
                ))
            }
            (State::Complete, Ok(primary)) => self.run(&mut copy, primary, now, launched),
            (State::Complete, Err(why)) => Ok(self.go_on_alone(&copy, why, now.policy, launched)),
            (_, Ok(primary)) if is_copying => {
                if let Some(why) = primary.objection(false) {
                    self.fail(why);
                }
                if !self.wanted || self.standing_failure().is_some() {
                    server::retire(state_dir)?;
                }
                Ok(starting("copying the primary"))
            }
            (State::Copied, Ok(primary)) => {
                copy.seal(primary)?;
                // What it knows of the last server there says nothing of this copy.
                *launched = Launched::new(self.cluster.clone());
                Ok(starting("copying the primary"))
            }
            (_, Ok(primary)) => self.make(&mut copy, primary, now, launched),
            (_, Err(why)) => {
                if !self.wanted || !is_copying && !matches!(self.guard.duty, GuardState::Starting) {
                    self.guard.dismiss();
                }
                Ok(EngineObservation::without_server(EngineState::Stopped, why))
            }
        }
    }

    fn make(
        &mut self,
        copy: &mut Copy,
        primary: &Primary,
        now: &Situation<'_>,
        launched: &Launched,
    ) -> Result<EngineObservation> {
        match self.guard.duty {
            GuardState::Absent => {}
            GuardState::Starting => return Ok(starting("copying the primary")),
            _ => {
                self.guard.dismiss();
                return Ok(starting("its last copy is being cleared away"));
            }
        }
        // At once, whatever else is waited for: it may be filling the primary's disk.
        if copy.state() == State::Partial
            && let Some(kept) = self.discard(copy, primary, launched)
        {
            return Ok(failed(kept));
        }
        if !self.wanted {
            return Ok(EngineObservation {
                state: EngineState::Stopped,
                ..EngineObservation::default()
            });
        }
        let objection = self.objection(primary, now, true)?.or(self.standing_failure());
        if let Some(why) = objection.or(primary.memory_shortage(now.policy)?) {
            return Ok(failed(why));
        }
        let label = copy.claim(primary)?;
        self.guard.start(Task::Copy { label }, primary)?;
        self.is_config_stale = true;
        Ok(starting("copying the primary"))
    }

    fn run(
        &mut self,
        copy: &mut Copy,
        primary: &Primary,
        now: &Situation<'_>,
        launched: &mut Launched,
    ) -> Result<EngineObservation> {
        let is_guards_primary = |process| process == Some(primary.server.process);
        if self.guard.report().is_some_and(|report| !is_guards_primary(report.primary)) {
            self.guard.dismiss();
        }
        if let GuardState::Ending(why) = self.guard.duty.clone() {
            return Ok(self.stop(now.policy, launched).unwrap_or_else(|| starting(why)));
        }
        if let Some(doubt) = self.doubt(copy, primary) {
            let why = kept(copy, &doubt);
            return Ok(self.stop(now.policy, launched).unwrap_or_else(|| failed(why)));
        }
        let needed = self.config.as_ref().map(|config| &config.limits);
        self.prescribe(fitness::remedy(primary, now.surveyed_at, needed, now.seen.as_ref()));
        // A guard watches the disk itself, and more often.
        let mut no_room = None;
        let mut danger = self.objection(primary, now, false)?.or(self.standing_failure());
        if self.guard.is_absent() {
            let disks =
                Disks::of(&copy.data_dir, &primary.server.data_dir, &self.cluster.state_dir);
            no_room = disks?.shortage(Bytes::ZERO, primary.max_wal_size);
            if danger.is_none() && copy.server().is_none() {
                danger = primary.memory_shortage(now.policy)?;
            }
        }
        if self.wanted && danger.is_none() && no_room.is_none() && self.remedy.is_none() {
            return self.keep_running(copy, primary, now.policy, launched);
        }
        if let Some(stopping) = self.stop(now.policy, launched) {
            return Ok(stopping);
        }
        let remedy = self.remedy.filter(|remedy| remedy.takes_new_copy());
        if let Some(why) = no_room.or(remedy.map(|remedy| remedy.cause().into())) {
            if let Some(kept) = self.discard(copy, primary, launched) {
                return Ok(failed(format!("{why}; {kept}")));
            }
            let last = self.recopied_at.replace(Instant::now());
            if remedy.is_none() || last.is_some_and(|at| at.elapsed() < RECOPY_MEMORY) {
                self.fail(format!("{why}, so the copy was deleted; another is made after a pause"));
            }
        }
        self.remedy = None;
        Ok(match danger {
            _ if !self.wanted => EngineObservation {
                state: EngineState::Stopped,
                detail: self.stop_note.clone(),
                ..EngineObservation::default()
            },
            Some(why) => failed(why),
            None => starting("it is restarting"),
        })
    }

    fn keep_running(
        &mut self,
        copy: &Copy,
        primary: &Primary,
        policy: &Arc<ClusterPolicy>,
        launched: &mut Launched,
    ) -> Result<EngineObservation> {
        if self.guard.is_absent() {
            self.guard.start(Task::Guard, primary)?;
            self.has_new_guard = true;
        }
        if self.guard.report().is_none() {
            let waiting = || starting("its guard is starting");
            return Ok(copy.server().map_or_else(waiting, EngineObservation::of));
        }
        let is_for_policy = self.launch.as_ref().is_some_and(|(from, _)| Arc::ptr_eq(from, policy));
        if self.is_config_stale || !is_for_policy {
            self.configure(copy, policy, primary)?;
        }
        Ok(self.supervise(launched))
    }

    /// While the primary is away, a standby that has its guard goes on, and nothing new is begun.
    fn go_on_alone(
        &mut self,
        copy: &Copy,
        why: &str,
        policy: &Arc<ClusterPolicy>,
        launched: &mut Launched,
    ) -> EngineObservation {
        let is_guarded = match self.guard.duty {
            GuardState::Absent => self.created.elapsed() < SETTLING,
            GuardState::Ending(_) => false,
            GuardState::Starting | GuardState::Active(_) => true,
        };
        match copy.server().filter(|_| is_guarded && self.wanted) {
            Some(_) if self.launch.is_some() && self.guard.report().is_some() => {
                self.supervise(launched)
            }
            Some(server) => EngineObservation::of(server),
            None => self
                .stop(policy, launched)
                .unwrap_or_else(|| EngineObservation::without_server(EngineState::Stopped, why)),
        }
    }

    fn supervise(&mut self, launched: &mut Launched) -> EngineObservation {
        let Some((_, launch)) = &self.launch else { return EngineObservation::default() };
        launched.hold_back(false);
        let mut observed = launched.look(launch);
        let is_stuck = observed.detail.as_deref().is_some_and(Copy::has_met_tablespace);
        self.prescribe(is_stuck.then_some(Remedy::MetTablespace));
        self.has_new_guard &= observed.state != EngineState::Running;
        if observed.state == EngineState::Stopped {
            // A stop from outside stands, as with any launched server, unless it was the guard's.
            self.guard.ask();
            if self.guard.report().is_some() && !self.has_new_guard {
                (self.wanted, self.stop_note) = (false, observed.detail.clone());
            } else {
                launched.hold_back(true);
                observed = starting("it is restarting");
            }
        }
        observed
    }

    /// Stops the server and its guard. Returns `None` once both are gone.
    fn stop(
        &mut self,
        policy: &Arc<ClusterPolicy>,
        launched: &mut Launched,
    ) -> Option<EngineObservation> {
        self.guard.dismiss();
        launched.hold_back(true);
        let observed = launched.look(self.launch.as_ref().map_or(policy, |(_, launch)| launch));
        match observed.state {
            EngineState::Stopped if self.guard.is_absent() => None,
            EngineState::Stopped | EngineState::Stopping => Some(EngineObservation {
                state: EngineState::Stopping,
                detail: None,
                pending_restart: Vec::new(),
                ..observed
            }),
            _ => Some(observed),
        }
    }

    fn configure(
        &mut self,
        copy: &Copy,
        policy: &Arc<ClusterPolicy>,
        primary: &Primary,
    ) -> Result<()> {
        let state_dir = &self.cluster.state_dir;
        let config = Config::new(primary, &copy.limits(primary), state_dir);
        if self.config.as_ref() != Some(&config) {
            config.store(state_dir, primary)?;
            copy.server().map(|server| server.process.signal(Signal::SIGHUP)).transpose()?;
        }
        let launch = Arc::new(Config::launch(policy, state_dir, primary));
        let known = self.launch.take().map(|(_, known)| known).filter(|known| *known == launch);
        self.launch = Some((policy.clone(), known.unwrap_or(launch)));
        (self.config, self.is_config_stale) = (Some(config), false);
        Ok(())
    }

    fn objection(
        &self,
        primary: &Primary,
        now: &Situation<'_>,
        is_copying: bool,
    ) -> Result<Option<String>> {
        if now.policy.engine.port == Some(primary.server.port) {
            bail!("engine.port is the primary's own");
        }
        server::guard::check_paths(&self.cluster.state_dir)?;
        Ok(now.no_entrance.clone().or_else(|| primary.objection(is_copying)))
    }

    /// Why the copy may be all that is left of some commits.
    fn doubt(&mut self, copy: &mut Copy, primary: &Primary) -> Option<String> {
        let process = primary.server.process;
        if !copy.is_of(primary) {
            return Some("it is a copy of another cluster".into());
        } else if copy.source() == Some(process) {
            return None;
        }
        self.doubt.take_if(|(of, at, _)| *of != process || at.elapsed() > RECHECK);
        if self.doubt.is_none() {
            let why = match copy.compare(primary) {
                Ok(doubt) => format!("it may have commits that the primary lacks: {}", doubt?),
                Err(why) => format!("it could not be compared with the primary: {why}"),
            };
            self.doubt = Some((process, Instant::now(), why));
        }
        self.doubt.as_ref().map(|(.., why)| why.clone())
    }

    /// Deletes the copy, or returns why it is kept.
    fn discard(&mut self, copy: &Copy, primary: &Primary, launched: &Launched) -> Option<String> {
        self.kept.take_if(|(at, _)| at.elapsed() > RECHECK);
        if self.kept.is_none() {
            let outcome = self.guard.discard(copy, primary, launched.signature());
            self.kept = outcome.err().map(|why| (Instant::now(), kept(copy, &format!("{why:#}"))));
        }
        self.kept.as_ref().map(|(_, why)| why.clone())
    }

    fn prescribe(&mut self, remedy: Option<Remedy>) {
        if let Some(remedy) = remedy.filter(|_| self.remedy.is_none()) {
            log::warn!("{}", self.cluster.says(&remedy.to_string()));
            self.remedy = Some(remedy);
        }
    }

    fn fail(&mut self, why: String) {
        if self.standing_failure().is_none() {
            self.back_off.fail(self.created.elapsed(), BACK_OFF);
            self.failure = Some(why);
        }
    }

    fn standing_failure(&self) -> Option<String> {
        self.failure.clone().filter(|_| !self.back_off.allows(self.created.elapsed()))
    }
}

fn kept(copy: &Copy, why: &str) -> String {
    format!("{} is kept, since {why}. Remove it to get a new copy", copy.data_dir.display())
}

fn starting(detail: impl ToString) -> EngineObservation {
    EngineObservation::without_server(EngineState::Starting, detail)
}

fn failed(why: String) -> EngineObservation {
    EngineObservation::without_server(EngineState::Failed, why)
}
