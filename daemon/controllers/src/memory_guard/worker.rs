//! Gives the servers to guard threads, and logs and publishes what those do.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result};
use numasteer_linux::clock::unix_time;
use numasteer_linux::steering::pressure::{self, Trigger};
use numasteer_linux::steering::process::Process;
use numasteer_model::memory_guard::{GuardMode, GuardStatus};
use numasteer_model::{ClusterName, CpuSet};

use super::guard::{GuardThread, Party};
use super::server::{Ward, why_not_ending};
use crate::controller::{Cause, Wake, Worker};
use crate::runtime::context::{ClusterContext, Context};
use crate::threads::{self, Shared};

const PUBLISH_EVERY: Duration = Duration::from_secs(1);
const FEED_STARTS_IN: Duration = Duration::from_secs(5);

struct Running {
    thread: GuardThread,
    started: Instant,
    servers: Vec<(ClusterName, Process)>,
    /// Why no pressure event wakes it.
    no_trigger: Option<String>,
}

/// It outlives a cluster's servers.
#[derive(Default)]
struct Record {
    status: Arc<Shared<GuardStatus>>,
    logged_action: u64,
    logged_shortage: Option<u64>,
}

struct GuardWorker {
    context: Context,
    records: BTreeMap<ClusterName, Record>,
    guards: BTreeMap<Party, Running>,
    /// Why the daemon is not locked in memory, though a guard acts.
    not_resident: Option<String>,
    /// The daemon's, where this thread has fewer.
    all_cpus: Option<CpuSet>,
}

pub fn start(context: Context) -> Box<dyn Worker> {
    Box::new(GuardWorker {
        context,
        records: BTreeMap::new(),
        guards: BTreeMap::new(),
        not_resident: None,
        all_cpus: threads::stay_on_one_node(),
    })
}

impl Worker for GuardWorker {
    fn tick(&mut self, wake: Wake) -> Result<Option<Duration>> {
        let clusters = self.clusters();
        self.records.retain(|name, _| clusters.iter().any(|it| it.cluster.name == *name));
        let mut parties = BTreeMap::<Party, Vec<Ward>>::new();
        for context in &clusters {
            let (cluster, engine) = (&context.cluster, context.cluster.engine.get());
            let status = self.records.entry(cluster.name.clone()).or_default().status.clone();
            let is_guarded = |pid| parties.values().flatten().any(|it| it.postmaster.pid == pid);
            let why_not = match engine.server {
                _ if context.policy().memory.guard == GuardMode::Off => "the guard is off",
                None => "no server runs",
                Some(postmaster) if is_guarded(postmaster.pid) => "its server is another cluster's",
                Some(postmaster) => {
                    let stranger = engine.is_stranger.then(|| cluster.name.clone());
                    let party = Party { acts: why_not_ending(context).is_none(), stranger };
                    parties.entry(party).or_default().push(Ward {
                        context: context.clone(),
                        postmaster,
                        status,
                    });
                    continue;
                }
            };
            status.with(|status| status.stop_watching(unix_time(), why_not));
        }
        let started = self.follow(parties);
        if wake == Wake::Policy {
            self.guards.values_mut().for_each(|guard| guard.thread.wake());
        }
        clusters.iter().for_each(|context| self.publish(context));
        started.map(|()| (!self.guards.is_empty()).then_some(PUBLISH_EVERY))
    }

    /// A pause needs nothing here, since a guard asks before each signal. After a stall it is
    /// needed most.
    fn let_go(&mut self, cause: Cause) -> Result<()> {
        if matches!(cause, Cause::Exit | Cause::Removal) {
            self.guards.clear();
            self.clusters().iter().for_each(|context| self.publish(context));
        }
        Ok(())
    }
}

impl GuardWorker {
    fn clusters(&self) -> Vec<ClusterContext> {
        let all = self.context.clusters.all().into_iter();
        all.map(|it| ClusterContext { host: self.context.clone(), cluster: it.cluster }).collect()
    }

    /// A party whose servers have changed gets a new thread.
    fn follow(&mut self, parties: BTreeMap<Party, Vec<Ward>>) -> Result<()> {
        let servers = |wards: &[Ward]| {
            Vec::from_iter(
                wards.iter().map(|it| (it.context.cluster.name.clone(), it.postmaster.process)),
            )
        };
        let acted = self.guards.keys().any(|party| party.acts);
        self.guards
            .retain(|party, it| parties.get(party).is_some_and(|now| servers(now) == it.servers));
        for (party, wards) in parties {
            if self.guards.contains_key(&party) {
                continue;
            }
            // The shortage, if it lasts, is the new thread's to report.
            wards.iter().for_each(|it| it.status.with(|status| status.end_shortage(unix_time())));
            let trigger = party.acts.then(Trigger::new).transpose();
            let no_trigger = trigger.as_ref().err().map(ToString::to_string);
            let (servers, trigger) = (servers(&wards), trigger.ok().flatten());
            let thread = GuardThread::start(&party, wards, self.all_cpus.as_ref(), trigger);
            let thread = thread.context("starting the guard's thread")?;
            if party.acts {
                self.not_resident = pressure::stay_resident().err().map(|why| why.to_string());
            }
            self.guards
                .insert(party, Running { thread, started: Instant::now(), servers, no_trigger });
        }
        if acted && self.guards.keys().all(|party| !party.acts) {
            pressure::stop_staying_resident()?;
        }
        Ok(())
    }

    fn publish(&mut self, context: &ClusterContext) {
        let (cluster, policy) = (&context.cluster, context.policy());
        let Some(record) = self.records.get_mut(&cluster.name) else { return };
        let status = record.status.with(|status| {
            status.mode = policy.memory.guard;
            status.reason = why_not_ending(context).map(Into::into);
            status.drop_old_actions(unix_time());
            status.clone()
        });
        context.publish(&status);

        let name = cluster.name.as_str();
        for action in status.actions.iter().filter(|it| it.number > record.logged_action) {
            let why_not = action.not_sent.iter().map(|why| format!("; {why}"));
            let text = action.text() + &String::from_iter(why_not);
            log::warn!(event = "memory_guard", cluster = name; "{}", cluster.says(&text));
        }
        record.logged_action = status.actions.last().map_or(record.logged_action, |it| it.number);
        if let Some(shortage) = &status.shortage
            && record.logged_shortage.replace(shortage.unix_time) != Some(shortage.unix_time)
        {
            log::warn!(event = "memory_guard", cluster = name; "{}", cluster.says(&shortage.text()));
        }

        let is_its = |guard: &Running| guard.servers.iter().any(|(name, _)| *name == cluster.name);
        let guard = self.guards.iter().find(|(_, guard)| is_its(guard));
        let mut limitations = Vec::new();
        if policy.classes.iter().any(|class| class.memory.is_some()) {
            let why = match guard {
                _ if status.mode == GuardMode::Off => status.reason,
                Some((_, it)) if it.started.elapsed() > FEED_STARTS_IN => {
                    cluster.feed.latest().err()
                }
                _ => None,
            };
            limitations.extend(why.map(|why| format!("no class's memory limit holds: {why}")));
        }
        if let Some((_, guard)) = guard.filter(|(party, _)| party.acts) {
            let polls =
                |why| format!("the memory guard gets no pressure events, and only polls: {why}");
            limitations.extend(guard.no_trigger.as_ref().map(polls));
            let late = |why| format!("the memory guard may be late while the host thrashes: {why}");
            limitations.extend(self.not_resident.as_ref().map(late));
            let waits =
                |why| format!("the memory guard may be late while the CPUs are full: {why}");
            limitations.extend(guard.thread.not_first.get().map(waits));
        }
        context.set_limitations(limitations);
    }
}
