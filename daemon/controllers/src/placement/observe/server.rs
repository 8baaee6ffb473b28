//! One observation a second of one server.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::{Duration, Instant, UNIX_EPOCH};

use anyhow::Result;
use numasteer_linux::steering::maps::Segment;
use numasteer_linux::steering::sampler::Sample;
use numasteer_model::history::{ClusterFigures, Mean, Reading};
use numasteer_model::observation::Cluster;
use numasteer_model::placement::{Accesses, Activity, Relation, Subject, Touch};
use numasteer_model::policy::ClusterPolicy;
use numasteer_model::status::Pace;
use numasteer_model::{NodeId, Pid};
use numasteer_postgres::discover::Postmaster;
use numasteer_postgres::sql::Endpoint;

use super::Draws;
use super::backends::Backends;
use super::clients::Clients;
use super::connections::{self, Connections};
use super::host::Machine;
use super::page_nodes::{PageNodes, TICKS_A_ROUND};
use super::private_locality::PrivateLocality;
use super::sql::{Question, RateFor, Sql};
use super::touches::SegmentMap;

pub const HOTTEST_RELATIONS: usize = 12;
/// In ticks: how often the dearer or less pressing things are done.
const PRIVATE_LOOK_EVERY: u64 = 3;
const QUIET_PAGES_EVERY: u64 = 5;
const STEADY_LOOK_EVERY: u64 = 12;
const RETRY_EVERY: u64 = 30;

pub struct Observer {
    pub segment: Option<Segment>,
    pub map: SegmentMap,
    pub backends: Backends,
    pub sql: Sql,
    pub accesses: Accesses,
    pub page_nodes: PageNodes,
    pub private: PrivateLocality,
    pub activity: Activity,
    pub clients: Clients,
    pub connections: Connections,
    /// Those of the last observation, for the history.
    pub readings: Vec<Reading>,
    /// As of the last decision. Whatever we read of a busy server crosses nodes too, so while no
    /// decision is near, all that only `status` needs is read seldom.
    pub is_steady: bool,
    endpoint: Endpoint,
    pages_failure: Option<String>,
    draws: Draws,
    ticks: u64,
    /// The tick until which pages may be elsewhere than they were last seen.
    moving_until: u64,
    last_tick: Instant,
}

/// What is known before a server is looked at.
pub struct Inputs<'a> {
    pub feed: &'a crate::activity::Feed,
    pub machine: &'a Machine,
    pub policy: &'a ClusterPolicy,
    /// Backends that serve a pooler, by the pooler's node.
    pub pooled: &'a BTreeMap<Pid, NodeId>,
    pub poolers: &'a [Pid],
    /// The sampler's, since the last observation.
    pub pace: Pace,
    pub at: Duration,
    pub wants_throughput: bool,
    /// Whether somebody keeps reading the status or the metrics.
    pub is_read: bool,
}

impl Observer {
    pub fn new(server: &Postmaster) -> Self {
        Self {
            segment: None,
            map: SegmentMap::Awaited,
            backends: Backends::new(server.pid),
            sql: Sql::new(),
            accesses: Accesses::default(),
            page_nodes: PageNodes::default(),
            private: PrivateLocality::default(),
            activity: Activity::default(),
            clients: Clients::default(),
            connections: Connections::default(),
            readings: Vec::new(),
            is_steady: false,
            endpoint: server.endpoint(),
            pages_failure: None,
            draws: Draws::default(),
            ticks: 0,
            moving_until: 0,
            last_tick: Instant::now(),
        }
    }

    /// It leaves the limits, and whether the pages have settled, to the caller.
    pub fn observe(
        &mut self,
        segment: &Segment,
        samples: Vec<Sample>,
        inputs: &Inputs,
    ) -> Result<Cluster> {
        let (machine, now) = (inputs.machine, Instant::now());
        let elapsed = now - std::mem::replace(&mut self.last_tick, now);
        if self.segment.as_ref() != Some(segment) {
            (self.map, self.page_nodes, self.ticks) =
                (SegmentMap::Awaited, PageNodes::default(), 0);
            self.segment = Some(segment.clone());
        }
        self.take_answer(segment);
        let mut touches = self.touches(samples, segment, machine);
        // With no samples to point at them, backends that start to work have to be looked for.
        let is_sampled = inputs.pace != Pace::Off && !self.activity.is_idle();
        self.backends.refresh(machine, !is_sampled && !machine.is_quiet(), now)?;
        let (running, transient_load) = (self.backends.running(), self.backends.transient_load);
        self.activity.observe(running, transient_load, inputs.at);
        let several_nodes = machine.topology.nodes.len() > 1;
        // Our own sessions are load too, and must not bring about more of them.
        let load = if self.activity.is_idle() { 0.0 } else { running + transient_load };
        let load_has_changed = self.sql.note_load(load);
        self.ask(inputs, load, load_has_changed);
        if load_has_changed {
            // Another load touches other pages.
            self.note_moves();
        }

        let pages_every = match (several_nodes, self.activity.is_idle()) {
            _ if self.ticks < self.moving_until => 1,
            _ if self.is_steady => STEADY_LOOK_EVERY,
            (true, false) => 1,
            _ => QUIET_PAGES_EVERY,
        };
        if self.ticks.is_multiple_of(pages_every) {
            self.pages_failure =
                self.page_nodes.advance(segment, &self.map).err().map(|why| why.to_string());
        }
        inputs.feed.with_names(|sessions| self.backends.learn(sessions));
        let backends = self.backends.snapshot(inputs.pooled, self.sql.failure().is_none(), now);
        let placeable = |pid| backends.binary_search_by_key(&pid, |backend| backend.pid).is_ok();
        // Every new process reads the catalogs first, and so do autovacuum and our own sessions.
        touches.retain(|touch| placeable(touch.pid) || !touch.target.is_catalog());
        self.accesses.add(&touches, elapsed, inputs.pace);
        if self.activity.is_idle() {
            self.accesses = Accesses::default();
        }
        // To the controller, helpers and backends that are only too new would be short connections.
        touches.retain(|touch| placeable(touch.pid) || !self.backends.contains(touch.pid));
        let private_every = if self.is_steady { STEADY_LOOK_EVERY } else { PRIVATE_LOOK_EVERY };
        if self.ticks.is_multiple_of(private_every)
            || self.private.share().is_err()
            || backends.is_empty()
        {
            self.private.advance(&backends, machine);
        }
        let wants_census = !self.is_steady || self.ticks.is_multiple_of(QUIET_PAGES_EVERY);
        let client_of = self.clients.look(&backends, &inputs.policy.pools.clients);
        let connections = match machine.has_distances() {
            true => self.connections.look(&backends, now),
            false => BTreeMap::new(),
        };
        let poolers_away = (several_nodes && inputs.policy.placement.steer_packets && load > 0.0)
            .then(|| connections::poolers_away(inputs.poolers, machine));
        self.ticks += 1;
        let nodes = machine.topology.nodes.iter();
        let seen = Cluster {
            backends,
            census: if several_nodes && !touches.is_empty() && wants_census {
                self.map.census(segment, &mut self.draws)
            } else {
                Vec::new()
            },
            touches,
            transient_load,
            segment_bytes: segment.size(),
            segment_on: nodes
                .filter_map(|it| Some((it.id, self.page_nodes.bytes_on(it.id)?)))
                .collect(),
            // Without root no page of the segment is ever found.
            can_move_pages: self.pages_failure.is_none() || !self.page_nodes.is_empty(),
            databases: self.sql.databases.clone(),
            remote_share: self.accesses.remote_share_of_data(),
            tps: self.sql.tps(),
            wal_region: self.map.wal().map(|(region, _)| region),
            reads_files: self.sql.reads_files(),
            wal_helpers: self.backends.wal_helpers(),
            client_of,
            connections,
            poolers_away: poolers_away.flatten(),
            blocks: self.sql.blocks_a_second,
            changed_blocks: self.sql.changed_blocks_a_second,
            ..Cluster::default()
        };
        self.take_readings(&seen, now - elapsed..now);
        Ok(seen)
    }

    fn take_readings(&mut self, seen: &Cluster, covers: Range<Instant>) {
        let seconds = |covers: &Range<Instant>| (covers.end - covers.start).as_secs_f64();
        let mut load = ClusterFigures::load(seen, seconds(&covers));
        if !self.backends.counts_waiting {
            load.waiting = Mean::default();
        }
        self.readings = vec![dated(load, covers)];
        if let Some((tps, covers)) = self.sql.take_rate() {
            let tps = Mean::of(tps, seconds(&covers));
            self.readings.push(dated(ClusterFigures { tps, ..ClusterFigures::default() }, covers));
        }
    }

    /// Whether it has had the answers that it asked for.
    pub fn is_informed(&self) -> bool {
        !self.sql.is_waiting() && !matches!(self.map, SegmentMap::Awaited)
    }

    pub fn note_moves(&mut self) {
        self.moving_until = self.ticks + TICKS_A_ROUND;
    }

    pub fn limitations(&self) -> Vec<String> {
        let ranges =
            if let SegmentMap::Ranges { why } = &self.map { Some(why.as_str()) } else { None };
        [
            self.pages_failure
                .as_ref()
                .map(|why| format!("the segment's pages cannot be found or moved: {why}")),
            self.sql.failure().map(|why| {
                format!(
                    "no SQL access, so new relations have no names and throughput is unknown: {why}"
                )
            }),
            self.clients.failure.as_ref().map(|why| format!("clients cannot be found: {why}")),
            ranges.map(|why| format!("working on address ranges instead of relations: {why}")),
        ]
        .into_iter()
        .flatten()
        .collect()
    }

    fn touches(
        &mut self,
        mut samples: Vec<Sample>,
        segment: &Segment,
        machine: &Machine,
    ) -> Vec<Touch> {
        samples.iter().for_each(|sample| self.backends.note_sampled(sample.pid, sample.cpu));
        self.map.scatter_block_pointers(&mut samples, &mut self.draws);
        self.map.touches(&samples, segment, machine)
    }

    fn take_answer(&mut self, segment: &Segment) {
        if let Some(answer) = self.sql.collect() {
            if let Some(layout) = answer.layout {
                self.set_map(SegmentMap::from_answer(layout, segment));
            }
        } else if let (SegmentMap::Awaited, Some(why)) = (&self.map, self.sql.failure()) {
            self.set_map(SegmentMap::Ranges { why: why.into() });
        }
    }

    /// Counts by range and counts by relation do not add up.
    fn set_map(&mut self, map: SegmentMap) {
        if std::mem::discriminant(&map) != std::mem::discriminant(&self.map) {
            self.accesses = Accesses::default();
        }
        self.map = map;
    }

    fn ask(&mut self, inputs: &Inputs, load: f64, load_has_changed: bool) {
        if self.ticks.is_multiple_of(RETRY_EVERY) {
            self.sql.retry_nameless();
        }
        let hottest = self.accesses.hottest_subjects(HOTTEST_RELATIONS).into_iter();
        let relations: Vec<Relation> = hottest
            .filter_map(|heat| {
                if let Subject::Relation(relation) = heat.of { Some(relation) } else { None }
            })
            .collect();
        let question = Question {
            endpoint: self.endpoint.clone().with_role(inputs.policy.engine.sql_user.as_deref()),
            wants_layout: match self.map {
                SegmentMap::Awaited => true,
                SegmentMap::Ranges { .. } => {
                    self.sql.failure().is_some() || self.ticks.is_multiple_of(RETRY_EVERY)
                }
                SegmentMap::Buffers { .. } => false,
            },
            relations,
        };
        let is_busy = !self.activity.is_idle();
        let wants_tps = is_busy && !self.is_steady || load_has_changed || inputs.wants_throughput;
        // A server that is too quiet to be sampled still has transactions to show.
        let has_worked = is_busy || self.backends.running() > 0.0;
        let for_readers = (has_worked && inputs.is_read).then_some(RateFor::Readers);
        self.sql.offer(question, load, wants_tps.then_some(RateFor::Decisions).or(for_readers));
    }
}

fn dated(figures: ClusterFigures, covers: Range<Instant>) -> Reading {
    let now = UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64();
    let [since, until] = [covers.start, covers.end].map(|at| now - at.elapsed().as_secs_f64());
    Reading { since, until, figures }
}
