//! Making, running and watching a standby. It gives way wherever the primary could come to harm.

mod fitness;
mod survey;
mod watch;

use std::sync::Arc;
use std::time::{Duration, Instant};

use numasteer_model::back_off::BackOff;
use numasteer_model::policy::Policy;
use numasteer_model::standby::StandbyStatus;
use numasteer_model::status::EngineState;
use numasteer_model::{Bytes, ClusterName, NodeId};
use numasteer_postgres::discover::{Phase, Postmaster};
use numasteer_postgres::service::Started;
use numasteer_postgres::standby::{self, Config, Copy, Primary, State, readers};
use numasteer_postgres::{Error, Result, launch};

use self::fitness::Remedy;
use self::survey::Survey;
use self::watch::Watch;
use super::Sighting;
use super::launched::Launched;
use crate::clusters::cluster::Cluster;

/// Each try at a copy makes the primary write a checkpoint and read all of its files.
const BACK_OFF: (Duration, Duration) = (Duration::from_secs(15), Duration::from_secs(3600));

pub struct Standby {
    cluster: Arc<Cluster>,
    /// False after `engine stop`.
    pub wanted: bool,
    survey: Survey,
    copy: Option<Copy>,
    copier: Option<Started>,
    /// Why it is not copied or run now, until `back_off` allows another try.
    failure: Option<String>,
    back_off: BackOff,
    created: Instant,
    /// The settings last written, and the launch that uses them with the policy that it came from.
    config: Option<Config>,
    launch: Option<(Arc<Policy>, Arc<Policy>)>,
    watch: Option<Watch>,
    /// What the server is being stopped for.
    remedy: Option<Remedy>,
    entrance: Option<((NodeId, u16), String)>,
}

impl Standby {
    pub fn new(cluster: Arc<Cluster>) -> Self {
        let (survey, copy, copier, failure, back_off, config, launch, watch, remedy, entrance) =
            Default::default();
        Self {
            cluster,
            wanted: true,
            created: Instant::now(),
            survey,
            copy,
            copier,
            failure,
            back_off,
            config,
            launch,
            watch,
            remedy,
            entrance,
        }
    }

    pub fn try_again(&mut self) {
        self.back_off = BackOff::default();
    }

    pub fn look(
        &mut self,
        of: ClusterName,
        policy: &Arc<Policy>,
        launched: &mut Launched,
    ) -> Sighting {
        let source = self.cluster.primary.get().upgrade();
        let server = source.as_ref().and_then(|primary| primary.engine.get().server);
        let is_well = !self.wanted || self.watch.as_ref().is_some_and(Watch::is_fit);
        if self.survey.follow(server.filter(|it| it.phase == Phase::Ready), is_well) {
            self.config = None;
        }
        let primary = self.survey.primary().map_err(|why| format!("{of}: {why}"));
        let sighting = self.run(policy, primary.as_deref(), launched).unwrap_or_else(|why| {
            self.fail(&why);
            Sighting::without_server(EngineState::Failed, why)
        });
        let running = sighting.server.as_ref().filter(|_| sighting.state == EngineState::Running);
        self.watch.take_if(|watch| Some(watch.process) != running.map(|it| it.process));
        let watch = running.map(|server| self.watch.get_or_insert_with(|| Watch::start(server)));
        let mut status = StandbyStatus { of, ..StandbyStatus::default() };
        let unfit = match watch {
            Some(watch) => watch.judge(&mut status),
            None => Some(sighting.detail.clone().unwrap_or_else(|| "it is not running".into())),
        };
        if let (Some(source), Ok(primary)) = (&source, &primary) {
            status.reads = self.entrance(source, primary);
        }
        status.reason = self.set_gate(running.filter(|_| unfit.is_none())).or(unfit);
        status.takes_readers = status.reason.is_none();
        self.publish(status);
        sighting
    }

    /// While the primary is away, a standby that runs goes on, and nothing new is begun.
    fn run(
        &mut self,
        policy: &Arc<Policy>,
        primary: std::result::Result<&Primary, &String>,
        launched: &mut Launched,
    ) -> Result<Sighting> {
        let (state_dir, data_dir) =
            (&self.cluster.state_dir, launch::data_dir(policy, &self.cluster.state_dir));
        let mut copy = match self.copy.take().filter(|copy| copy.data_dir == data_dir) {
            Some(copy) => copy,
            None if Copy::last(state_dir)?.is_some_and(|last| last.data_dir != data_dir) => {
                standby::retire(state_dir)?;
                Copy::open(&data_dir, state_dir)?
            }
            None => Copy::open(&data_dir, state_dir)?,
        };
        let sighting = match (copy.state(), primary) {
            (State::Foreign, _) => Ok(Sighting::without_server(
                EngineState::Failed,
                format!(
                    "{} is not empty, and holds no standby that numasteer made or one that has been \
                     promoted; it is left alone",
                    data_dir.display()
                ),
            )),
            (State::Whole, Ok(primary)) => self.run_server(&copy, policy, primary, launched),
            (State::Whole, Err(why)) => Ok(self.go_on_alone(policy, why, launched)),
            (_, Ok(primary)) => self.make(&mut copy, primary, launched),
            (_, Err(why)) => Ok(Sighting::without_server(EngineState::Stopped, why)),
        };
        self.copy = Some(copy);
        sighting
    }

    fn make(
        &mut self,
        copy: &mut Copy,
        primary: &Primary,
        launched: &Launched,
    ) -> Result<Sighting> {
        let state = copy.state();
        if state == State::Copying {
            let trouble = self.danger(copy, primary).or((!self.wanted).then(|| "stopped".into()));
            if let Some(why) = trouble {
                copy.stop_copying();
                self.copier = None;
                self.fail(&why);
            }
            return Ok(Sighting::without_server(EngineState::Starting, "copying the primary"));
        }
        if let Some(copier) = self.copier.take() {
            self.fail(&format!("the copy failed: {}", copier.last_words()));
        }
        // At once, whatever else is waited for: it may be filling the primary's disk.
        copy.discard(primary, launched.signature())?;
        if !self.wanted {
            return Ok(Sighting { state: EngineState::Stopped, ..Sighting::default() });
        } else if let Some(why) = primary.objection.as_ref().or(self.standing_failure()) {
            return Ok(Sighting::without_server(EngineState::Failed, why));
        }
        (self.copier, self.config, self.remedy) = (Some(copy.begin(primary)?), None, None);
        Ok(Sighting::without_server(EngineState::Starting, "copying the primary"))
    }

    fn run_server(
        &mut self,
        copy: &Copy,
        policy: &Arc<Policy>,
        primary: &Primary,
        launched: &mut Launched,
    ) -> Result<Sighting> {
        self.copier = None;
        let danger = self.danger(copy, primary);
        let may_run = self.wanted && danger.is_none();
        if self.config.is_none() && may_run
            || !self.launch.as_ref().is_some_and(|(from, _)| Arc::ptr_eq(from, policy))
        {
            if let Some(why) = self.standing_failure().filter(|_| self.launch.is_none()) {
                return Ok(Sighting::without_server(EngineState::Failed, why));
            }
            self.configure(copy, policy, primary)?;
        }
        let seen = self.watch.as_ref().and_then(Watch::latest);
        let needed = self.config.as_ref().map(|config| &config.limits);
        let found = fitness::remedy(primary, self.survey.taken_at(), needed, seen);
        self.prescribe(found.filter(|_| copy.is_of(primary)));
        let runs = may_run && self.remedy.is_none();
        let mut sighting = self.supervise(runs, launched);
        let is_stuck = sighting.detail.as_deref().is_some_and(Copy::has_met_tablespace);
        self.prescribe(is_stuck.then_some(Remedy::MetTablespace));
        if sighting.state == EngineState::Stopped && self.wanted {
            if self.remedy.take().is_some_and(Remedy::takes_new_copy) {
                copy.discard(primary, launched.signature())?;
            }
            match danger {
                Some(why) => sighting = Sighting::without_server(EngineState::Failed, why),
                None if !runs => sighting.state = EngineState::Starting,
                None => {}
            }
        }
        Ok(sighting)
    }

    fn prescribe(&mut self, remedy: Option<Remedy>) {
        if let Some(remedy) = remedy.filter(|_| self.remedy.is_none()) {
            log::warn!("{}", self.cluster.says(&remedy.to_string()));
            self.remedy = Some(remedy);
        }
    }

    fn go_on_alone(
        &mut self,
        policy: &Arc<Policy>,
        why: &str,
        launched: &mut Launched,
    ) -> Sighting {
        let data_dir = launch::data_dir(policy, &self.cluster.state_dir);
        match (Postmaster::of(&data_dir).ok().flatten(), &self.launch) {
            (Some(_), Some(_)) => self.supervise(self.wanted, launched),
            (Some(server), None) => Sighting::of(server),
            (None, _) => Sighting::without_server(EngineState::Stopped, why),
        }
    }

    /// A stop from outside stands, as with any launched server: only a change of mind is passed on.
    fn supervise(&mut self, runs: bool, launched: &mut Launched) -> Sighting {
        launched.hold_back(!runs);
        self.launch.as_ref().map_or_else(Sighting::default, |(_, launch)| launched.look(launch))
    }

    fn configure(&mut self, copy: &Copy, policy: &Arc<Policy>, primary: &Primary) -> Result<()> {
        let state_dir = &self.cluster.state_dir;
        if policy.engine.port == Some(primary.server.port) {
            return Err(Error::Refused("engine.port is the primary's own".into()));
        }
        let config = Config::new(primary, &copy.limits(primary));
        config.store(state_dir, primary)?;
        match Postmaster::of(&copy.data_dir)? {
            Some(server) => server.process.signal(nix::sys::signal::Signal::SIGHUP)?,
            None => copy.finish(primary)?,
        }
        let launch = Arc::new(Config::launch(policy, state_dir, primary));
        let known = self.launch.take().map(|(_, known)| known).filter(|known| *known == launch);
        (self.config, self.launch) =
            (Some(config), Some((policy.clone(), known.unwrap_or(launch))));
        Ok(())
    }

    /// Why it must not go on.
    fn danger(&self, copy: &Copy, primary: &Primary) -> Option<String> {
        let no_room = || copy.check_room(primary, Bytes::ZERO).err().map(|why| why.to_string());
        // It may be all that is left of the cluster that was there before.
        let is_stranger = (!copy.is_of(primary)).then(|| {
            format!(
                "{} is a copy of another cluster; remove it to get a new one",
                copy.data_dir.display()
            )
        });
        is_stranger.or(primary.objection.clone()).or_else(no_room)
    }

    fn fail(&mut self, why: &impl ToString) {
        if self.standing_failure().is_none() {
            self.back_off.fail(self.created.elapsed(), BACK_OFF);
            self.failure = Some(why.to_string());
        }
    }

    fn standing_failure(&self) -> Option<&String> {
        self.failure.as_ref().filter(|_| !self.back_off.allows(self.created.elapsed()))
    }

    /// The connection string for readers on its node, once steering has given it one.
    fn entrance(&mut self, source: &Cluster, primary: &Primary) -> Option<String> {
        let held = self
            .cluster
            .steering
            .with(|it| it.segment.as_ref().and(it.pools.first()).map(|it| it.node));
        let wanted = held.map(|node| (node, primary.server.port));
        if let Some(place) =
            wanted.filter(|it| self.entrance.as_ref().is_none_or(|(known, _)| known != it))
        {
            let made =
                readers::entrance(primary, &source.state_dir, &self.cluster.state_dir, place.0);
            self.entrance =
                made.inspect_err(|why| log::debug!("{why}")).ok().map(|reads| (place, reads));
        }
        self.entrance.as_ref().map(|(_, reads)| reads.clone())
    }

    /// Returns why a server that is `fit` gets no readers all the same.
    fn set_gate(&self, fit: Option<&Postmaster>) -> Option<String> {
        let state_dir = &self.cluster.state_dir;
        let outcome =
            fit.map_or_else(|| readers::withdraw(state_dir), |it| readers::admit(state_dir, it));
        let no_way =
            (fit.is_some() && self.entrance.is_none()).then(|| "it has no node yet".into());
        outcome.err().map(|why| why.to_string()).or(no_way)
    }

    fn publish(&self, status: StandbyStatus) {
        let took = self.cluster.standby.get().is_some_and(|earlier| earlier.takes_readers);
        match &status.reason {
            None if !took => log::info!("{}", self.cluster.says("the standby takes readers")),
            Some(why) if took => {
                log::warn!("{}", self.cluster.says(&format!("the standby takes no readers: {why}")))
            }
            _ => {}
        }
        self.cluster.standby.set(Some(status));
    }
}
