//! One running server: what is observed of it, and what is done to it.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use numasteer_linux::steering::maps::Segment;
use numasteer_linux::steering::sampler::Sample;
use numasteer_model::bounds::Bounds;
use numasteer_model::placement::cpus_to_sample;
use numasteer_model::placement::decide::DesiredCluster;
use numasteer_model::policy::Strategy;
use numasteer_model::status::{ClientStatus, Measures, Pace};
use numasteer_model::text::printable;
use numasteer_model::{Bytes, Pid, Rate, observation};
use numasteer_postgres::discover::Postmaster;

use super::apply::clients;
use super::apply::held_client::HeldClient;
use super::apply::mover::Mover;
use super::apply::pins::Pinner;
use super::apply::undo::Undo;
use super::observe::host::Machine;
use super::observe::memory_limits::MemoryLimits;
use super::observe::sampling::Need;
use super::observe::server::{Inputs, Observer};
use super::reconcile::allowance::Allowance;
use super::reconcile::moves::{self, Job, Moves};
use super::reconcile::pins;
use crate::clusters::cluster::Cluster;
use crate::runtime::watchdog::Watchdog;

pub struct Server {
    pub postmaster: Postmaster,
    pub observer: Observer,
    pub pinner: Pinner,
    /// What went wrong in this tick.
    pub limitations: Vec<String>,
    undo: Undo,
    /// These two last as long as one segment does.
    memory: Option<(Mover, MemoryLimits)>,
}

impl Server {
    pub fn new(postmaster: Postmaster, state_dir: &Path) -> Self {
        let (observer, undo) =
            (Observer::new(&postmaster), Undo::open(state_dir, postmaster.process));
        Self {
            postmaster,
            observer,
            pinner: Pinner::default(),
            limitations: Vec::new(),
            undo,
            memory: None,
        }
    }

    /// For when CPUs have come or gone, or the watchdog may have freed the backends.
    pub fn start_afresh(&mut self) {
        complain_of(self.pinner.start_afresh(&mut self.undo));
    }

    /// Leaves nothing of ours on the server. Its pages stay where they are.
    pub fn let_go(&mut self) {
        self.memory.iter_mut().for_each(|(mover, _)| mover.moves.pace = 0.0);
        complain_of(self.pinner.free(&mut self.undo));
        complain_of(self.undo.reset_segment_policy());
    }

    pub fn mover(&self) -> Option<&Mover> {
        self.memory.as_ref().map(|(mover, _)| mover)
    }

    pub fn segment(&self) -> Option<&Segment> {
        self.mover().map(Mover::segment)
    }

    /// A backend's crash makes a new one.
    pub fn find_segment(&mut self) -> Result<()> {
        if !self.segment().is_some_and(Segment::is_confirmed) {
            let segment = Segment::find(self.postmaster.pid)?;
            if self.segment() != Some(&segment) {
                self.memory = Some((Mover::new(segment.clone()), MemoryLimits::of(&segment)));
            }
        }
        Ok(())
    }

    pub fn observe(
        &mut self,
        samples: Vec<Sample>,
        inputs: &Inputs,
    ) -> Result<observation::Cluster> {
        let (mover, limits) = self.memory.as_ref().context("it has no shared segment")?;
        let cpus = self.pinner.allowed_cpus(&mut self.undo)?.clone();
        let seen = self.observer.observe(mover.segment(), samples, inputs)?;
        let backends = seen.backends.iter().map(|backend| backend.pid);
        let mut backends: Vec<Pid> = backends.chain(seen.wal_helpers.clone()).collect();
        backends.sort_unstable();
        complain_of(self.pinner.check(&backends, &mut self.undo));
        self.limitations = self.observer.limitations();
        let would_move = inputs.machine.topology.nodes.len() > 1
            && inputs.policy.placement.strategy != Strategy::Off;
        let obstacle = limits.obstacle().filter(|_| would_move);
        self.limitations.extend(obstacle.map(|why| format!("no page moves: {why}")));
        Ok(observation::Cluster {
            bounds: Bounds { cpus, memory: limits.nodes()? },
            by_hand: self.pinner.by_hand.masks().clone(),
            can_move_pages: seen.can_move_pages && limits.obstacle().is_none(),
            is_settled: mover.moves.sweep.is_settled(),
            ..seen
        })
    }

    /// Pins now, and says which pages are to move until the next tick.
    pub fn apply(
        &mut self,
        desired: &DesiredCluster,
        seen: &observation::Cluster,
        allowance: &mut Allowance,
        watchdog: &Watchdog,
        now: Duration,
    ) {
        let DesiredCluster { plan, pins: wanted, setting, .. } = desired;
        let several_nodes = setting.topology.nodes.len() > 1;
        if (several_nodes && plan.pages.is_some() || !wanted.is_empty())
            && let Err(why) = watchdog.start()
        {
            self.let_go();
            return self.limitations.push(format!("nothing is pinned or moved: {why:#}"));
        }
        if seen.is_paused {
            self.let_go();
        }
        let commands =
            pins::commands(wanted, &self.pinner.held, |pid| self.pinner.by_hand.contains(pid));
        let joined = self.pinner.execute(commands, &mut self.undo).unwrap_or_else(|why| {
            self.limitations.push(format!("backends are not pinned: {why}"));
            Vec::new()
        });
        if let Err(why) = clients::hold(&desired.clients, &mut self.undo) {
            self.limitations.push(format!("clients are not pinned: {why}"));
        }
        self.observer.is_steady = desired.is_steady;
        let Some((mover, limits)) = self.memory.as_mut().filter(|_| several_nodes) else { return };
        mover.learn_page_size();
        if mover.moves.aim(plan, desired.pace, desired.is_steady, seen, now) {
            allowance.pacing.relearn();
        }
        // Under an operator's memory policy, new pages and backends' own go where that says.
        if !limits.has_policy() {
            let nodes = moves::segment_policy(plan, mover.segment().has_huge_pages());
            if let Err(why) = mover.set_segment_policy(nodes, &mut self.undo) {
                self.limitations.push(format!("new pages are not interleaved: {why}"));
            }
            let members = &self.pinner.held.members;
            let memory_of = |pid| Some((pid, wanted.pools.get(&members.get(&pid)?.pool)?.memory));
            let joined = joined.into_iter().filter_map(memory_of).collect();
            mover.moves.follow(joined, |pid| members.contains_key(&pid), now);
        }
        if plan.pages.is_some() {
            let full = allowance.full_nodes();
            let full =
                full.iter().map(|node| format!("node {node} is full, so no page moves there"));
            self.limitations.extend(full.chain(mover.failure()));
        }
    }

    pub fn sampling_for(&self, desired: &DesiredCluster, machine: &Machine) -> Need {
        let (reachable, busy) = (self.pinner.reachable_cpus(), self.observer.backends.busy_cpus());
        let pace = if self.observer.activity.is_idle() { Pace::Off } else { desired.sampling };
        let cpus = cpus_to_sample(&reachable, &machine.shielded, &busy);
        Need { cpus, pace, share: desired.sample_share }
    }

    pub fn clients(&self) -> Vec<ClientStatus> {
        let status = |held: &HeldClient| {
            let (pid, cpus) = (held.process.pid, held.cpus.clone());
            Some(ClientStatus { pid, program: self.observer.clients.program_of(pid)?.into(), cpus })
        };
        self.undo
            .changed()
            .clients
            .iter()
            .filter(|it| it.is_confirmed())
            .filter_map(status)
            .collect()
    }

    /// Whether no decision is near, and no page is on its way.
    pub fn is_at_rest(&self) -> bool {
        let is_calm = self.observer.is_steady || self.observer.activity.is_idle();
        let moves = self.mover().map(|mover| &mover.moves);
        is_calm && self.observer.is_informed() && moves.is_some_and(Moves::is_at_rest)
    }

    /// Whether its segment has had its first spreading, or gets none.
    pub fn is_prepared(&self) -> bool {
        self.mover().is_none_or(|it| it.moves.pace == 0.0 || !it.moves.sweep.is_on_first_pass())
    }

    pub fn next_job(&self) -> Option<(Duration, Job)> {
        self.mover()?.moves.next_job()
    }

    pub fn move_pages(
        &mut self,
        job: Job,
        allowance: &mut Allowance,
        budget: Rate,
        clock: Instant,
    ) -> Bytes {
        let run = |(mover, _): &mut (Mover, _)| {
            mover.run(job, allowance, &self.observer.map, budget, clock)
        };
        let moved = self.memory.as_mut().map(run).unwrap_or_default();
        if moved > Bytes::ZERO {
            self.observer.note_moves();
        }
        moved
    }

    /// Puts this tick's decisions into words, for the log and for `history`.
    pub fn record(
        &mut self,
        cluster: &Cluster,
        desired: &DesiredCluster,
        seen: &observation::Cluster,
    ) {
        let waiting = seen.backends.iter().map(|backend| backend.load.waiting).sum();
        let cpu_wait = self.observer.backends.counts_waiting.then_some(waiting);
        let measures = Measures { remote_share: seen.remote_share, tps: seen.tps, cpu_wait };
        cluster.history.with(|history| history.measure(measures, seen.is_settled, Instant::now()));
        let readings = std::mem::take(&mut self.observer.readings);
        cluster.history.with(|history| history.add_unstored(readings));
        for change in &desired.changes {
            let action = printable(&change.action.to_string());
            let reason = printable(&change.reason.to_string());
            log::info!(
                action = action.as_str(), reason = reason.as_str(), cluster = cluster.name.as_str();
                "{}", cluster.says(&format!("{}: {}", change.action, change.reason))
            );
            cluster.history.with(|history| history.record(change, measures, Instant::now()));
        }
    }
}

fn complain_of(outcome: numasteer_linux::Result<()>) {
    if let Err(why) = outcome {
        log::error!("could not take a change to the server back: {why}");
    }
}
