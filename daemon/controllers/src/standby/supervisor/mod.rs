//! Making, running and watching a standby. It gives way wherever the primary could come to harm.

mod fitness;
mod gate;
mod guard;
mod life;
mod primary_facts;
mod watch;

use std::sync::Arc;

use numasteer_model::ClusterName;
use numasteer_model::policy::ClusterPolicy;
use numasteer_model::standby::StandbyStatus;
use numasteer_model::status::EngineState;
use numasteer_postgres::discover::Phase;

use self::gate::Gate;
use self::life::{Lifecycle, Situation};
use self::primary_facts::PrimaryFacts;
use self::watch::Watch;
use super::server::readers;
use crate::clusters::cluster::Cluster;
use crate::clusters::engine::launched::Launched;
use crate::clusters::engine::observation::EngineObservation;

pub struct Standby {
    cluster: Arc<Cluster>,
    primary_facts: PrimaryFacts,
    life: Lifecycle,
    watch: Option<Watch>,
    gate: Gate,
}

impl Standby {
    pub fn new(cluster: Arc<Cluster>) -> Self {
        Self {
            life: Lifecycle::new(cluster.clone()),
            cluster,
            primary_facts: PrimaryFacts::default(),
            watch: None,
            gate: Gate::default(),
        }
    }

    /// For `engine start` and `engine stop`.
    pub fn want(&mut self, run: bool) {
        self.life.want(run);
        self.primary_facts = PrimaryFacts::default();
    }

    pub fn is_wanted(&self) -> bool {
        self.life.is_wanted()
    }

    pub fn look(
        &mut self,
        of: ClusterName,
        policy: &Arc<ClusterPolicy>,
        launched: &mut Launched,
    ) -> EngineObservation {
        self.life.guard.ask();
        let source = self.cluster.primary.get().upgrade();
        let server = source.as_ref().and_then(|primary| primary.engine.get().server);
        let server = server.filter(|it| it.phase == Phase::Ready && it.process.is_alive());
        let is_well =
            !self.life.is_wanted() || self.watch.as_ref().is_some_and(Watch::is_streaming);
        let reloads = self.life.guard.report().map(|report| report.reloads);
        let is_new_survey = self.primary_facts.follow(server, reloads, is_well);
        let primary = self.primary_facts.primary().map_err(|why| format!("{of}: {why}"));
        let both = source.as_deref().zip(primary.as_deref().ok());
        let situation = Situation {
            policy,
            primary: primary.as_deref(),
            is_new_survey,
            surveyed_at: self.primary_facts.taken_at(),
            seen: self.watch.as_ref().and_then(Watch::latest),
            no_entrance: both
                .and_then(|(source, it)| readers::check_entrance(it, &source.state_dir).err())
                .map(|why| why.to_string()),
        };
        let observed = self.life.step(&situation, launched);

        let running = observed.server.as_ref().filter(|_| observed.state == EngineState::Running);
        self.watch.take_if(|watch| Some(watch.process) != running.map(|it| it.process));
        let watch = running.map(|server| self.watch.get_or_insert_with(|| Watch::start(server)));
        let mut status = StandbyStatus { of, ..StandbyStatus::default() };
        let unfit = match watch {
            Some(watch) => watch.judge(&mut status).or_else(|| self.life.unfit(policy)),
            None => Some(observed.detail.clone().unwrap_or_else(|| "it is not running".into())),
        };
        if let Some((source, primary)) = both {
            self.gate.make_entrance(&self.cluster, source, primary);
            status.reads = self.gate.connection_string();
        }
        status.reason = self.gate.set(&self.cluster, running.filter(|_| unfit.is_none())).or(unfit);
        status.takes_readers = status.reason.is_none();
        self.publish(status);
        observed
    }

    fn publish(&self, status: StandbyStatus) {
        let took = self
            .cluster
            .status
            .with(|it| it.standby.clone())
            .is_some_and(|earlier| earlier.takes_readers);
        match &status.reason {
            None if !took => log::info!("{}", self.cluster.says("the standby takes readers")),
            Some(why) if took => {
                log::warn!("{}", self.cluster.says(&format!("the standby takes no readers: {why}")))
            }
            _ => {}
        }
        self.cluster.status.with(|it| it.standby = Some(status));
    }
}
