//! One turn of the loop, over every cluster.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant, UNIX_EPOCH};

use numasteer_linux::steering::process::Process;
use numasteer_model::observation::Observation;
use numasteer_model::placement::decide::{Decider, Desired, SteeringPolicy};
use numasteer_model::policy::ClusterPolicy;
use numasteer_model::recording::{Decided, Frame};
use numasteer_model::status::{EngineState, Report};
use numasteer_model::{Bytes, ClusterName, Rate};
use numasteer_postgres::discover::Postmaster;
use numasteer_postgres::{lineup, vouch};

use super::observe::host::Machine;
use super::observe::sampling::Sampling;
use super::observe::server;
use super::reconcile::allowance::Allowance;
use super::rest::{Glance, Rest};
use super::server::{Means, Server};
use super::status::{self, Surroundings};
use super::{Published, weighing};
use crate::classes::Classes;
use crate::clusters::cluster::Cluster;
use crate::clusters::{Clusters, ROLLED_BACK};
use crate::neighbours::worker::Neighbours;
use crate::poolers::worker::Poolers;
use crate::runtime::release::{self, Cause, Controller};
use crate::runtime::watchdog::Watchdog;

pub struct Turns {
    clusters: Arc<Clusters>,
    published: Arc<Published>,
    /// Every time that `decide` and `reconcile` see counts from here.
    clock: Instant,
    machine: Machine,
    sampling: Sampling,
    decider: Decider,
    allowance: Allowance,
    move_budget: Rate,
    watchdog: Watchdog,
    rest: Rest,
    neighbours: Neighbours,
    steered: BTreeMap<ClusterName, Steered>,
}

/// What lasts from one of a cluster's servers to the next.
struct Steered {
    cluster: Arc<Cluster>,
    policy: Arc<ClusterPolicy>,
    /// By `pause` or by `rollback`.
    is_paused: bool,
    /// The server that the host was last found to vouch for.
    vouched: Option<Process>,
    is_stranger: bool,
    poolers: Poolers,
    classes: Classes,
    server: Option<Server>,
    /// Why it is not steered in this turn.
    trouble: Option<String>,
    moved: Bytes,
}

impl Turns {
    /// What an earlier daemon left is taken back, also from clusters that this one does not have.
    pub fn new(clusters: Arc<Clusters>, published: Arc<Published>) -> Self {
        let ours = clusters.all();
        warn_of(release::everything(&clusters.state_dir, Cause::Start));
        for dir in lineup::state_dirs(&clusters.state_dir) {
            if ours.iter().all(|engine| engine.cluster.state_dir != dir) {
                warn_of(release::cluster(&dir, Cause::Removal));
            }
        }
        Self {
            clusters,
            published,
            clock: Instant::now(),
            machine: Machine::default(),
            sampling: Sampling::default(),
            decider: Decider::default(),
            allowance: Allowance::default(),
            move_budget: Rate(Bytes::ZERO),
            watchdog: Watchdog::default(),
            rest: Rest::default(),
            neighbours: Neighbours::default(),
            steered: BTreeMap::new(),
        }
    }

    pub fn feed_watchdog(&mut self) {
        if self.watchdog.feed() {
            self.free_from_memory(Cause::Stall);
            self.wake();
        }
    }

    pub fn wake(&mut self) {
        self.rest.wake(self.clock.elapsed());
    }

    pub fn may_leave_out(&mut self, tick: Duration) -> bool {
        let glance = || {
            let has_same_cpus = self.machine.glance().unwrap_or(false);
            let has_news = !has_same_cpus || self.steered.values_mut().any(Steered::has_newcomer);
            Glance { idle: self.machine.idle_shares(), has_news }
        };
        let now = self.clock.elapsed();
        self.rest.goes_on(glance, now, now + tick / 2)
    }

    pub fn turn(&mut self) {
        let hardware = self.machine.refresh();
        self.follow_clusters();
        match hardware {
            Ok(false) => {}
            Ok(true) => self.servers().for_each(Server::start_afresh),
            Err(why) => self.steered.values_mut().for_each(|it| it.give_up(&why)),
        }
        self.weigh();
        let observation = self.observe();
        let own = self.steered.iter().map(|(name, steered)| (name, &*steered.policy));
        let policies = self.clusters.policies();
        let policy = SteeringPolicy::new(&policies.defaults, own);
        let desired = self.decider.decide(&policy, &observation);
        self.pursue(&desired, &observation);
        self.report(&desired, &observation);
        let mut servers = self.steered.values().filter_map(|it| it.server.as_ref());
        let share = servers.all(Server::is_at_rest).then_some(self.sampling.share);
        self.rest.after_turn(share, self.machine.idle_shares(), observation.at);
        let frame = Frame { observation, policy, decisions: Decided::all_in(&desired) };
        self.published.recorder.with(|recorder| recorder.offer(frame, Instant::now()));
    }

    /// Runs the batch that has been due for longest, and returns when the next one is.
    pub fn move_pages(&mut self) -> Option<Instant> {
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
            *moved += server.move_pages(job, &mut self.allowance, self.move_budget, self.clock);
        }
        Some(due)
    }

    pub fn let_go(&mut self) {
        self.free_from_memory(Cause::Exit);
        warn_of(release::everything(&self.clusters.state_dir, Cause::Exit));
        self.watchdog.dismiss();
    }

    /// Has each controller free and forget what it holds. After a stall, the next turn takes it again.
    fn free_from_memory(&mut self, cause: Cause) {
        for controller in Controller::ALL {
            match controller {
                Controller::Pins => self.servers().for_each(|server| {
                    server.let_go();
                    server.start_afresh();
                }),
                Controller::Weights => self.steered.values_mut().for_each(|it| it.classes.let_go()),
                // Its thread keeps nothing in memory that the records lack.
                Controller::Standby => {}
                Controller::Poolers if cause == Cause::Stall => {
                    for Steered { cluster, policy, poolers, .. } in self.steered.values_mut() {
                        let server = cluster.engine.get().server;
                        poolers.follow(policy, &self.machine.topology, server.as_ref(), true);
                    }
                }
                Controller::Poolers => Poolers::let_go(self.steered.values().map(|it| &it.poolers)),
                Controller::Neighbours => self.neighbours.let_go(cause),
            }
        }
    }

    fn servers(&mut self) -> impl Iterator<Item = &mut Server> {
        self.steered.values_mut().filter_map(|steered| steered.server.as_mut())
    }

    /// A server is let go before another cluster may take it on, so that its originals read true.
    fn follow_clusters(&mut self) {
        let (engines, policies) = (self.clusters.all(), self.clusters.policies());
        let mut earlier = std::mem::take(&mut self.steered);
        for cluster in engines.iter().map(|engine| &engine.cluster) {
            let known =
                earlier.get(&cluster.name).is_some_and(|it| Arc::ptr_eq(&it.cluster, cluster));
            let known = known.then(|| earlier.remove(&cluster.name)).flatten();
            self.steered
                .insert(cluster.name.clone(), known.unwrap_or_else(|| Steered::new(cluster)));
        }
        for (name, steered) in earlier {
            steered.end(!self.steered.contains_key(&name));
        }
        let views: Vec<_> = self.steered.values().map(|it| it.cluster.engine.get()).collect();
        let mut owners = BTreeMap::new();
        for ((name, steered), view) in self.steered.iter_mut().zip(&views) {
            let process = view.server.as_ref().map(|server| server.process);
            if let Some(mut ended) =
                steered.server.take_if(|it| Some(it.postmaster.process) != process)
            {
                ended.let_go();
            }
            owners.extend(steered.server.as_ref().map(|it| (it.postmaster.pid, name.clone())));
        }
        for ((name, steered), view) in self.steered.iter_mut().zip(views) {
            (steered.policy, steered.is_paused) =
                (steered.cluster.policy.get(), self.clusters.why_suspended(Some(name)).is_some());
            steered.judge(view.server.as_ref(), policies.of(name).is_some_and(vouch::by_policy));
            let Steered { cluster, policy, is_paused, poolers, server, trouble, .. } = steered;
            poolers.follow(policy, &self.machine.topology, view.server.as_ref(), *is_paused);
            *trouble = match view.server {
                None if view.status.state == EngineState::Starting => {
                    Some("the engine is still starting".into())
                }
                None => Some("no engine is running".into()),
                Some(postmaster) => match &*owners.entry(postmaster.pid).or_insert(name.clone()) {
                    owner if owner != name => {
                        Some(format!("its server is that of the cluster {owner}"))
                    }
                    _ => {
                        server.get_or_insert_with(|| Server::new(postmaster, &cluster.state_dir));
                        None
                    }
                },
            };
        }
    }

    fn weigh(&mut self) {
        let Self { clusters, watchdog, machine, .. } = self;
        let policies = clusters.policies();
        let mut servers = Vec::new();
        for steered in self.steered.values_mut() {
            let Steered { cluster, classes, poolers, server, is_stranger, .. } = steered;
            servers.extend(server.as_ref().filter(|_| !*is_stranger).map(|it| it.postmaster.pid));
            let mut task = weighing::task(cluster, *is_stranger, clusters, &policies, watchdog);
            // Another cluster may have it.
            task.server.take_if(|_| server.is_none());
            classes.follow(
                cluster,
                task,
                poolers.backends().into_keys().collect(),
                watchdog.pulse(),
            );
        }
        let wishes = weighing::wishes(servers, clusters, &policies, &machine.topology, watchdog);
        self.neighbours.follow(wishes, &clusters.state_dir, &clusters.neighbours, watchdog.pulse());
    }

    fn observe(&mut self) -> Observation {
        let mut running: Vec<&mut Steered> = self.steered.values_mut().collect();
        running.retain_mut(|steered| steered.attempt(Server::find_segment).is_some());
        let servers = running.iter().filter_map(|steered| steered.server.as_ref());
        let backends = servers.clone().enumerate();
        let backends =
            backends.flat_map(|(at, it)| it.observer.backends.pids().map(move |pid| (pid, at)));
        let segments: Vec<_> = servers.filter_map(Server::segment).collect();
        let samples = self.sampling.drain(&segments, &backends.collect());

        let (machine, pace, at) = (&self.machine, self.sampling.pace, self.clock.elapsed());
        let mut clusters = BTreeMap::new();
        for (steered, samples) in running.into_iter().zip(samples) {
            let (policy, pooled) = (&steered.policy.clone(), &steered.poolers.backends());
            let around = server::Surroundings { machine, policy, pooled, pace, at };
            if let Some(mut seen) = steered.attempt(|server| server.observe(samples, &around)) {
                seen.is_paused = steered.is_paused;
                seen.is_stranger = steered.is_stranger;
                seen.is_starting = steered.cluster.is_unprepared();
                clusters.insert(steered.cluster.name.clone(), seen);
            }
        }
        let unix_time = UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
        Observation { at, unix_time, host: machine.observation(), clusters }
    }

    fn pursue(&mut self, desired: &Desired, observation: &Observation) {
        self.move_budget = desired.move_budget;
        self.allowance.set_room(observation.host.room.clone());
        let (allowance, watchdog) = (&mut self.allowance, &mut self.watchdog);
        let has_standby =
            self.steered.values().any(|it| it.cluster.standby.with(|it| it.is_some()));
        let mut means =
            Means { allowance, watchdog, state_dir: &self.clusters.state_dir, has_standby };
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
                server.pursue(desired, seen, &mut means, observation.at);
                server.record(&cluster, desired, seen);
                Ok(server.sampling_for(desired, &self.machine))
            }));
        }
        self.sampling.aim(&sampling);
    }

    fn report(&self, desired: &Desired, observation: &Observation) {
        let around = Surroundings {
            machine: &self.machine,
            sampling: &self.sampling,
            allowance: &self.allowance,
        };
        for (name, steered) in &self.steered {
            let Steered { cluster, policy, poolers, server, trouble, moved, .. } = steered;
            let desired = desired.clusters.get(name).and_then(|desired| desired.as_ref().ok());
            let mut report = match (server, desired, observation.clusters.get(name)) {
                (Some(server), Some(desired), Some(seen)) => {
                    status::with_engine(&around, policy, server, desired, seen)
                }
                _ => status::without_engine(&around, policy, trouble.clone().unwrap_or_default()),
            };
            (report.poolers, report.moved_bytes) = (poolers.statuses(), *moved);
            report.limitations.extend(poolers.limitations());
            report.limitations.extend(cluster.classes.with(|(_, it)| it.warnings.clone()));
            if server.is_some() && self.clusters.why_suspended(Some(name)) == Some(ROLLED_BACK) {
                report.limitations.push(format!("nothing is steered: {ROLLED_BACK}"));
            }
            cluster.pool_sizes.set(poolers.sizes());
            cluster.clients.set(server.as_ref().map(Server::clients).unwrap_or_default());
            publish(cluster, report);
        }
        if self.steered.is_empty() {
            let (policies, why) = (self.clusters.policies(), "no cluster is running".into());
            self.published.host.set(status::without_engine(&around, &policies.defaults, why));
        }
    }
}

impl Steered {
    fn has_newcomer(&mut self) -> bool {
        let ours = self.classes.own_backend();
        self.server.as_mut().is_some_and(|it| it.observer.backends.has_newcomer(ours))
    }

    fn new(cluster: &Arc<Cluster>) -> Self {
        Self {
            cluster: cluster.clone(),
            policy: cluster.policy.get(),
            is_paused: false,
            vouched: None,
            is_stranger: false,
            poolers: Poolers::spawn(&cluster.state_dir),
            classes: Classes::default(),
            server: None,
            trouble: None,
            moved: Bytes::ZERO,
        }
    }

    /// A stranger is judged again in each turn: a unit that is starting can look like anybody's.
    fn judge(&mut self, server: Option<&Postmaster>, is_named: bool) {
        let is_vouched = |it: &&Postmaster| self.vouched == Some(it.process) || vouch::by_host(it);
        self.vouched = server.filter(|_| !is_named).filter(is_vouched).map(|it| it.process);
        self.is_stranger = !is_named && self.vouched.is_none();
    }

    /// Nothing happens to a cluster that has trouble in this turn already.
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
        self.classes.let_go();
        if has_left {
            self.poolers.end();
            let dir = &self.cluster.state_dir;
            // Its poolers and its standby are ended by their own threads, which may take long.
            warn_of(release::cluster(dir, Cause::Start));
            let _kept_unless_empty = std::fs::remove_dir(dir);
        }
    }
}

fn warn_of(outcome: anyhow::Result<()>) {
    outcome.unwrap_or_else(|why| log::warn!("{why}"));
}

fn publish(cluster: &Cluster, report: Report) {
    let limitations = report.limitations.clone();
    let known = cluster.steering.with(|earlier| std::mem::replace(earlier, report).limitations);
    for limitation in limitations.iter().filter(|limitation| !known.contains(limitation)) {
        log::warn!(cluster = cluster.name.as_str(); "{}", cluster.says(limitation));
    }
}
