//! One snapshot a second of one server.

use std::time::Instant;

use anyhow::Result;
use numasteer_linux::steering::maps::Segment;
use numasteer_model::CpuSet;
use numasteer_model::placement::{
    Accesses, Activity, Attention, NodeState, Relation, Setting, Snapshot, Subject, Touch,
    cpus_to_sample,
};
use numasteer_model::policy::{Assign, Policy};
use numasteer_model::status::Pace;
use numasteer_postgres::discover::Postmaster;
use numasteer_postgres::sql::Endpoint;

use super::Draws;
use super::backends::Backends;
use super::inquiry::{Inquiry, Question};
use super::machine::Machine;
use super::private_locality::PrivateLocality;
use super::sampling::Sampling;
use super::survey::Survey;
use super::touches::Map;
use crate::steward::steering::Steering;

pub const HOTTEST_RELATIONS: usize = 12;
/// In ticks: how often the dearer or less pressing things are done.
const PRIVATE_LOOK_EVERY: u64 = 3;
const QUIET_SURVEY_EVERY: u64 = 5;
const RETRY_EVERY: u64 = 30;

pub struct Observer {
    pub segment: Option<Segment>,
    pub map: Map,
    pub backends: Backends,
    pub inquiry: Inquiry,
    pub accesses: Accesses,
    pub survey: Survey,
    pub private: PrivateLocality,
    pub sampling: Sampling,
    pub attention: Attention,
    pub activity: Activity,
    endpoint: Endpoint,
    survey_failure: Option<String>,
    rename_all: bool,
    draws: Draws,
    ticks: u64,
    last_tick: Instant,
}

impl Observer {
    pub fn new(server: &Postmaster) -> Self {
        Self {
            segment: None,
            map: Map::Awaited,
            backends: Backends::new(server.pid),
            inquiry: Inquiry::new(),
            accesses: Accesses::default(),
            survey: Survey::default(),
            private: PrivateLocality::default(),
            sampling: Sampling::default(),
            attention: Attention::default(),
            activity: Activity::default(),
            endpoint: server.endpoint(),
            survey_failure: None,
            rename_all: false,
            draws: Draws::default(),
            ticks: 0,
            last_tick: Instant::now(),
        }
    }

    /// `cpus` are those on which backends may run.
    pub fn observe(
        &mut self,
        segment: Segment,
        steering: &Steering,
        policy: &Policy,
        setting: &Setting,
        cpus: &CpuSet,
    ) -> Result<Snapshot> {
        let (machine, now) = (&steering.machine, Instant::now());
        let elapsed = now - std::mem::replace(&mut self.last_tick, now);
        if self.segment.as_ref() != Some(&segment) {
            (self.map, self.survey, self.ticks) = (Map::Awaited, Survey::default(), 0);
            self.segment = Some(segment.clone());
        }
        self.take_answer(&segment);
        let mut touches = self.sample(&segment, machine);
        // With no samples to point at them, backends that start to work have to be looked for.
        let searching = self.sampling.pace == Pace::Off && !machine.is_quiet();
        self.backends.refresh(machine, searching, now)?;
        let (running, transient_load) = (self.backends.running(), self.backends.transient_load);
        self.activity.observe(running, transient_load, steering.started.elapsed());
        let pace = if self.activity.is_idle() { Pace::Off } else { self.attention.pace() };
        self.sampling
            .aim(cpus_to_sample(cpus, &machine.shielded, &self.backends.busy_cpus()), pace);
        self.ask(policy, setting);

        let several_nodes = setting.topology.nodes.len() > 1;
        if several_nodes && !self.activity.is_idle()
            || self.ticks.is_multiple_of(QUIET_SURVEY_EVERY)
        {
            self.survey_failure =
                self.survey.advance(&segment, &self.map).err().map(|why| why.to_string());
        }
        let backends = self.backends.snapshot(
            &steering.board.pooled.get(),
            self.inquiry.failure().is_none(),
            now,
        );
        let placeable = |pid| backends.binary_search_by_key(&pid, |backend| backend.pid).is_ok();
        // Every new process reads the catalogs first, and so do autovacuum and our own sessions.
        touches.retain(|touch| placeable(touch.pid) || !touch.target.is_catalog());
        self.accesses.add(&touches, elapsed, self.sampling.pace);
        // To the controller, helpers and backends that are only too new would be short connections.
        touches.retain(|touch| placeable(touch.pid) || !self.backends.contains(touch.pid));
        if self.ticks.is_multiple_of(PRIVATE_LOOK_EVERY) || self.private.share().is_err() {
            self.private.advance(&backends, machine);
        }
        self.ticks += 1;
        let state = |id| NodeState {
            idle: setting.pool(id).and_then(|pool| machine.idle(&pool.cpus)).unwrap_or(0.0),
            room: machine.room(id),
            segment_bytes: self.survey.bytes_on(id).unwrap_or_default(),
        };
        Ok(Snapshot {
            nodes: setting.topology.nodes.iter().map(|node| (node.id, state(node.id))).collect(),
            backends,
            census: if several_nodes && !touches.is_empty() {
                self.map.census(&segment, &mut self.draws)
            } else {
                Vec::new()
            },
            touches,
            transient_load: self.backends.transient_load,
            segment_bytes: segment.size(),
            databases: self.inquiry.databases.clone(),
            remote_share: self.accesses.remote_share_of_data(),
            tps: self.inquiry.tps(),
            settled: false,
        })
    }

    /// Whether no page of the segment has ever been found, as without root.
    pub fn cannot_reach_pages(&self) -> bool {
        self.survey_failure.is_some() && self.survey.is_empty()
    }

    pub fn limitations(&self) -> Vec<String> {
        let ranges = if let Map::Ranges { why } = &self.map { Some(why.as_str()) } else { None };
        [
            self.sampling.failure().map(|why| format!("accesses are not sampled: {why}")),
            self.survey_failure
                .as_ref()
                .map(|why| format!("the segment's pages cannot be found or moved: {why}")),
            self.inquiry
                .failure()
                .map(|why| format!("no SQL access, so backends have no names: {why}")),
            ranges.map(|why| format!("working on address ranges instead of relations: {why}")),
        ]
        .into_iter()
        .flatten()
        .collect()
    }

    fn sample(&mut self, segment: &Segment, machine: &Machine) -> Vec<Touch> {
        let mut samples = self.sampling.drain(segment, &|pid| self.backends.contains(pid));
        samples.iter().for_each(|sample| self.backends.note_sampled(sample.pid, sample.cpu));
        self.map.scatter_block_pointers(&mut samples, &mut self.draws);
        self.map.touches(&samples, segment, machine)
    }

    fn take_answer(&mut self, segment: &Segment) {
        if let Some(answer) = self.inquiry.collect() {
            self.backends.learn(&answer.asked, answer.sessions);
            if let Some(layout) = answer.layout {
                self.set_map(Map::from_answer(layout, segment));
            }
        } else if let (Map::Awaited, Some(why)) = (&self.map, self.inquiry.failure()) {
            self.set_map(Map::Ranges { why: why.into() });
        }
    }

    /// Counts by range and counts by relation do not add up.
    fn set_map(&mut self, map: Map) {
        if std::mem::discriminant(&map) != std::mem::discriminant(&self.map) {
            self.accesses = Accesses::default();
        }
        self.map = map;
    }

    fn ask(&mut self, policy: &Policy, setting: &Setting) {
        let pools = &policy.pools;
        // A session can change its application name at any time; its other names it cannot.
        let by_application = pools.assign == Assign::Application
            || pools.rules.iter().any(|rule| rule.application.is_some());
        self.rename_all |= by_application && self.ticks.is_multiple_of(RETRY_EVERY / 3);
        if self.ticks.is_multiple_of(RETRY_EVERY) {
            self.inquiry.retry_nameless();
        }
        let hottest = self.accesses.hottest_subjects(HOTTEST_RELATIONS).into_iter();
        let relations: Vec<Relation> = hottest
            .filter_map(|heat| {
                if let Subject::Relation(relation) = heat.of { Some(relation) } else { None }
            })
            .collect();
        let question = Question {
            endpoint: self.endpoint.clone().with_role(policy.engine.sql_user.as_deref()),
            wants_layout: match self.map {
                Map::Awaited => true,
                Map::Ranges { .. } => {
                    self.inquiry.failure().is_some() || self.ticks.is_multiple_of(RETRY_EVERY)
                }
                Map::Buffers { .. } => false,
            },
            pids: self.backends.unnamed(self.rename_all),
            relations,
        };
        let guarding = setting.topology.nodes.len() > 1 && !self.activity.is_idle();
        self.rename_all &= !self.inquiry.offer(question, guarding);
    }
}
