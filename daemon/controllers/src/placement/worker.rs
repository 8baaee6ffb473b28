//! Each second's round over every cluster, and the page moves between rounds.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use numasteer_linux::clock::{thread_cpu_time, unix_time};
use numasteer_model::observation::{Host, Observation};
use numasteer_model::placement::decide::{Decider, Desired, SteeringPolicy};
use numasteer_model::policy::ClusterPolicy;
use numasteer_model::recording::{Decided, Frame};
use numasteer_model::status::EngineState;
use numasteer_model::{Bytes, ClusterName, Pid, Rate};

use super::apply::undo;
use super::observe::host::Machine;
use super::observe::sampling::Sampling;
use super::observe::server;
use super::reconcile::allowance::Allowance;
use super::rest::{QuickCheck, RestBasis, TickSkipper};
use super::server::Server;
use super::status::{self, HostView};
use super::view::SegmentView;
use crate::clusters::cluster::Cluster;
use crate::clusters::{Claim, ROLLED_BACK};
use crate::controller::{Cause, Wake, Worker};
use crate::runtime::context::Context;

const ROUND_EVERY: Duration = Duration::from_secs(1);
/// Many servers that appear together get one round.
const GATHERING: Duration = Duration::from_millis(50);

struct Placement {
    context: Context,
    next_round: Instant,
    last_round: Instant,
    /// Every time that `decide` and `reconcile` see counts from here.
    clock: Instant,
    machine: Machine,
    sampling: Sampling,
    decider: Decider,
    allowance: Allowance,
    move_budget: Rate,
    rest: TickSkipper,
    steered: BTreeMap<ClusterName, Steered>,
}

/// What lasts from one of a cluster's servers to the next.
struct Steered {
    cluster: Arc<Cluster>,
    policy: Arc<ClusterPolicy>,
    /// By `pause` or by `rollback`.
    is_paused: bool,
    is_stranger: bool,
    server: Option<Server>,
    /// Held for as long as `server` is.
    claim: Option<Arc<Claim>>,
    /// Why it is not steered in this round.
    trouble: Option<String>,
    moved: Bytes,
    /// The feed's count at the last round.
    turnover: u64,
}

pub fn start(context: Context) -> Box<dyn Worker> {
    crate::threads::stay_on_one_node();
    let now = Instant::now();
    Box::new(Placement {
        context,
        next_round: now,
        last_round: now,
        clock: now,
        machine: Machine::default(),
        sampling: Sampling::default(),
        decider: Decider::default(),
        allowance: Allowance::default(),
        move_budget: Rate(Bytes::ZERO),
        rest: TickSkipper::default(),
        steered: BTreeMap::new(),
    })
}

impl Worker for Placement {
    fn tick(&mut self, wake: Wake) -> anyhow::Result<Option<Duration>> {
        let now = Instant::now();
        self.next_round = self.next_round.min(match wake {
            Wake::Policy => now,
            Wake::Watched if now > self.last_round + 2 * ROUND_EVERY => now,
            Wake::Server => now + GATHERING,
            Wake::Watched | Wake::Timer => self.next_round,
        });
        if wake != Wake::Timer {
            self.rest.wake(self.clock.elapsed());
        }
        if now >= self.next_round {
            self.next_round = now + ROUND_EVERY;
            if !self.may_rest() {
                self.round();
                self.last_round = Instant::now();
            }
        }
        // Whoever waits for this tick does not wait for a batch of pages too.
        let next_batch = if wake == Wake::Timer { self.move_pages() } else { Some(now) };
        let next = next_batch.map_or(self.next_round, |batch| batch.min(self.next_round));
        Ok(Some(next.saturating_duration_since(Instant::now())))
    }

    fn let_go(&mut self, cause: Cause) -> anyhow::Result<()> {
        for server in self.servers() {
            server.let_go();
            if cause == Cause::Stall {
                server.start_afresh();
            }
        }
        Ok(())
    }
}

impl Placement {
    fn may_rest(&mut self) -> bool {
        if self.steered.values().any(|it| it.cluster.wants_throughput.get()) {
            return false;
        }
        let quick_check = || {
            let has_same_cpus = self.machine.has_same_cpus().unwrap_or(false);
            let has_news = !has_same_cpus || self.steered.values().any(Steered::has_other_backends);
            QuickCheck { idle: self.machine.idle_shares(), has_news }
        };
        let now = self.clock.elapsed();
        self.rest.may_skip(quick_check, now, now + ROUND_EVERY / 2)
    }

    fn round(&mut self) {
        let cpu_before = thread_cpu_time();
        let hardware = self.machine.refresh();
        self.follow_clusters();
        match hardware {
            Ok(false) => {}
            Ok(true) => {
                self.servers().for_each(Server::start_afresh);
                self.context.clusters.set_topology(self.machine.topology.clone());
            }
            Err(why) => self.steered.values_mut().for_each(|it| it.give_up(&why)),
        }
        let observation = self.observe();
        let own = self.steered.iter().map(|(name, steered)| (name, &*steered.policy));
        let policies = self.context.policy();
        let policy = SteeringPolicy::new(&policies.defaults, own);
        let desired = self.decider.decide(&policy, &observation);
        self.apply(&desired, &observation);
        self.publish(&desired, &observation);
        let mut servers = self.steered.values().filter_map(|it| it.server.as_ref());
        let backends = observation.clusters.values().map(|it| it.backends.len()).sum();
        let pace = match self.machine.has_distances() {
            true => RestBasis::Samples { share: self.sampling.share, backends },
            false => RestBasis::Cost { cost: thread_cpu_time() - cpu_before, backends },
        };
        let pace = servers.all(Server::is_at_rest).then_some(pace);
        self.rest.after_tick(pace, self.machine.idle_shares(), observation.at);
        let frame = Frame { observation, policy, decisions: Decided::all_in(&desired) };
        self.context.clusters.observations.with(|recorder| recorder.offer(frame, Instant::now()));
    }

    /// Runs the batch that has been due for longest, and returns when the next one is.
    fn move_pages(&mut self) -> Option<Instant> {
        for Steered { cluster, server, .. } in self.steered.values() {
            if let Some(server) = server.as_ref().filter(|server| server.is_prepared()) {
                cluster.prepared.set(Some(server.postmaster.process));
            }
        }
        let waiting = self.steered.values_mut().filter_map(|Steered { server, moved, .. }| {
            Some((server.as_ref()?.next_job()?, server.as_mut()?, moved))
        });
        let ((due, job), server, moved) = waiting.min_by_key(|((due, _), ..)| *due)?;
        let due = self.clock + due.max(self.allowance.rests_until);
        if due <= Instant::now() {
            let batch = server.move_pages(job, &mut self.allowance, self.move_budget, self.clock);
            let clusters = &self.context.clusters;
            clusters.budget.with(|budget| budget.spend(batch, clusters.uptime()));
            *moved += batch;
        }
        Some(due)
    }

    fn servers(&mut self) -> impl Iterator<Item = &mut Server> {
        self.steered.values_mut().filter_map(|steered| steered.server.as_mut())
    }

    fn follow_clusters(&mut self) {
        let clusters = &self.context.clusters;
        let mut earlier = std::mem::take(&mut self.steered);
        for cluster in clusters.all().iter().map(|engine| &engine.cluster) {
            let known =
                earlier.get(&cluster.name).is_some_and(|it| Arc::ptr_eq(&it.cluster, cluster));
            let known = known.then(|| earlier.remove(&cluster.name)).flatten();
            self.steered
                .insert(cluster.name.clone(), known.unwrap_or_else(|| Steered::new(cluster)));
        }
        for (name, steered) in earlier {
            steered.end(!self.steered.contains_key(&name));
        }
        for (name, steered) in &mut self.steered {
            let view = steered.cluster.engine.get();
            let process = view.server.as_ref().map(|server| server.process);
            if let Some(mut ended) =
                steered.server.take_if(|it| Some(it.postmaster.process) != process)
            {
                ended.let_go();
                steered.claim = None;
            }
            steered.policy = steered.cluster.policy.get();
            steered.is_paused = clusters.why_suspended(Some(name)).is_some();
            steered.is_stranger = view.is_stranger;
            steered.turnover = steered.cluster.feed.turnover();
            let Steered { cluster, server, claim, trouble, .. } = steered;
            *trouble = match view.server {
                None if view.status.state == EngineState::Starting => {
                    Some("the engine is still starting".into())
                }
                None => Some("no engine is running".into()),
                Some(postmaster) => {
                    let claimed = clusters.claim(cluster, postmaster.pid).map(|granted| {
                        *claim = Some(granted);
                        server.get_or_insert_with(|| Server::new(postmaster, &cluster.state_dir));
                    });
                    claimed.err()
                }
            };
        }
    }

    fn observe(&mut self) -> Observation {
        let steering = &self.context.clusters.packet_steering;
        let steering_before = steering.get();
        let mut running: Vec<&mut Steered> = self.steered.values_mut().collect();
        running.retain_mut(|steered| steered.attempt(Server::find_segment).is_some());
        let servers = running.iter().filter_map(|steered| steered.server.as_ref());
        let backends = servers.clone().enumerate();
        let backends =
            backends.flat_map(|(at, it)| it.observer.backends.pids().map(move |pid| (pid, at)));
        let segments: Vec<_> = servers.filter_map(Server::segment).collect();
        let samples = self.sampling.drain(&segments, &backends.collect());

        let (machine, pace, at) = (&self.machine, self.sampling.pace, self.clock.elapsed());
        let is_read = self.context.clusters.is_status_read();
        let mut clusters = BTreeMap::new();
        for (steered, samples) in running.into_iter().zip(samples) {
            let (policy, pooled) = (&steered.policy.clone(), &steered.cluster.pooled.get());
            let wants_throughput = steered.cluster.wants_throughput.get();
            let feed = &steered.cluster.clone().feed;
            let poolers: &Vec<Pid> = &steered
                .cluster
                .status
                .with(|it| it.poolers.iter().filter_map(|it| it.pid).collect());
            let inputs = server::Inputs {
                feed,
                machine,
                policy,
                pooled,
                poolers,
                pace,
                at,
                wants_throughput,
                is_read,
            };
            if let Some(mut seen) = steered.attempt(|server| server.observe(samples, &inputs)) {
                seen.is_paused = steered.is_paused;
                seen.is_stranger = steered.is_stranger;
                seen.is_starting = steered.cluster.is_unprepared();
                clusters.insert(steered.cluster.name.clone(), seen);
            }
        }
        // It may have begun or ended while the sockets were looked at.
        let packet_steering =
            Some(steering.get()).filter(|it| !it.is_off()).unwrap_or(steering_before);
        let host = Host { packet_steering, ..machine.observation() };
        Observation { at, unix_time: unix_time(), host, clusters }
    }

    fn apply(&mut self, desired: &Desired, observation: &Observation) {
        self.move_budget = desired.move_budget;
        self.context.clusters.packet_request.set(desired.packets.clone());
        self.context.clusters.budget.with(|budget| budget.set_rate(desired.move_budget));
        self.allowance.set_room(observation.host.room.clone());
        let mut sampling = Vec::new();
        for (name, steered) in &mut self.steered {
            let Some((desired, seen)) =
                desired.clusters.get(name).zip(observation.clusters.get(name))
            else {
                continue;
            };
            let cluster = steered.cluster.clone();
            sampling.extend(steered.attempt(|server| {
                let desired = desired.as_ref().map_err(Clone::clone)?;
                server.apply(
                    desired,
                    seen,
                    &mut self.allowance,
                    &self.context.watchdog,
                    observation.at,
                );
                server.record(&cluster, desired, seen);
                Ok(server.sampling_for(desired, &self.machine))
            }));
        }
        self.sampling.aim(&sampling);
    }

    fn publish(&self, desired: &Desired, observation: &Observation) {
        let host = HostView {
            machine: &self.machine,
            sampling: &self.sampling,
            allowance: &self.allowance,
        };
        let clusters = &self.context.clusters;
        for (name, Steered { cluster, policy, server, trouble, moved, .. }) in &self.steered {
            let desired = desired.clusters.get(name).and_then(|desired| desired.as_ref().ok());
            let steered = server.as_ref().zip(desired).zip(observation.clusters.get(name));
            let view = steered.and_then(|((server, desired), seen)| {
                SegmentView::of(server, policy.placement.strategy, desired, seen, observation.at)
            });
            cluster.segment.set(view.map(Arc::new));
            let counted = server.as_ref().and_then(|it| it.observer.sql.counted());
            cluster.set_transactions(counted);
            let clients = server.as_ref().map(Server::clients).unwrap_or_default();
            cluster.status.with(|it| {
                match steered {
                    Some(((server, desired), seen)) => {
                        status::with_engine(it, &host, policy, server, desired, seen)
                    }
                    None => status::without_engine(
                        it,
                        &host,
                        policy,
                        trouble.clone().unwrap_or_default(),
                    ),
                }
                (it.clients, it.moved_bytes) = (clients, *moved);
            });
            let limitations =
                steered.map(|((server, desired), _)| status::limitations(&host, server, desired));
            let mut limitations = limitations.unwrap_or_default();
            if server.is_some() && clusters.why_suspended(Some(name)) == Some(ROLLED_BACK) {
                limitations.push(format!("nothing is steered: {ROLLED_BACK}"));
            }
            cluster.set_limitations("placement", limitations);
        }
        if self.steered.is_empty() {
            let (defaults, why) = (&clusters.policy().defaults, "no cluster is running".into());
            clusters
                .status
                .with(|it| status::without_engine(&mut it.no_cluster, &host, defaults, why));
        }
    }
}

impl Steered {
    fn has_other_backends(&self) -> bool {
        self.turnover != self.cluster.feed.turnover()
            || self.server.as_ref().is_some_and(|it| it.observer.backends.has_infant())
    }

    fn new(cluster: &Arc<Cluster>) -> Self {
        Self {
            cluster: cluster.clone(),
            policy: cluster.policy.get(),
            is_paused: false,
            is_stranger: false,
            claim: None,
            server: None,
            trouble: None,
            moved: Bytes::ZERO,
            turnover: 0,
        }
    }

    /// Nothing happens to a cluster that has trouble in this round already.
    fn attempt<T>(&mut self, step: impl FnOnce(&mut Server) -> anyhow::Result<T>) -> Option<T> {
        let server = self.server.as_mut().filter(|_| self.trouble.is_none())?;
        step(server).inspect_err(|why| self.give_up(why)).ok()
    }

    /// Nobody would be watching its pools.
    fn give_up(&mut self, why: &impl std::fmt::Display) {
        self.server.iter_mut().for_each(Server::let_go);
        self.trouble = Some(format!("{why:#}"));
    }

    fn end(mut self, has_left: bool) {
        self.server.iter_mut().for_each(Server::let_go);
        if has_left {
            let dir = &self.cluster.state_dir;
            undo::release(dir, Cause::Removal).unwrap_or_else(|why| log::warn!("{why}"));
            let _kept_unless_empty = std::fs::remove_dir(dir);
        }
    }
}
