//! From one server's samples: who is in which class, and which weight each has.

use std::sync::Arc;
use std::time::{Duration, Instant};

use numasteer_linux::Result;
use numasteer_linux::steering::priority;
use numasteer_linux::steering::process::Process;
use numasteer_linux::steering::weights::Weights;
use numasteer_model::Pid;
use numasteer_model::activity::{Kind, Sample, Source};
use numasteer_model::classes::{
    Catalog, Class, ClassStatus, NO_CLASS, Names, Weigher, Weighing, Weight, WeightsStatus,
};
use numasteer_postgres::vouch;

use super::family::Family;
use super::usage::{Usage, row_of};
use crate::runtime::context::ClusterContext;

/// A parallel worker may live, and a lock be held, for less time than lies between two samples.
/// While either is expected, the server is looked at this often, and later by the second for each slot.
const GLANCES: (Duration, Duration) = (Duration::from_millis(10), Duration::from_micros(100));
const GLANCES_BY_SQL: (Duration, Duration) =
    (Duration::from_millis(50), Duration::from_micros(500));
const EXPECTED_FOR: Duration = Duration::from_secs(30);
/// In case a sample was missed, all processes are gone through this often, and later by the second
/// for each.
const ROLL_CALLS: (Duration, Duration) = (Duration::from_secs(2), Duration::from_millis(10));
/// The same for counting them.
const REPORTS: (Duration, Duration) = (Duration::from_millis(950), Duration::from_millis(1));

#[derive(PartialEq)]
pub struct Task {
    pub classes: Vec<Class>,
    /// Why they are only to be counted.
    pub withheld: Option<String>,
    /// A stranger's classes can lower a priority, but not raise it.
    pub is_stranger: bool,
}

pub struct Keeper {
    context: ClusterContext,
    postmaster: Process,
    /// With a stranger's cut down to weight 100.
    classes: Vec<Class>,
    is_cut_down: bool,
    names: Names,
    catalog: Option<Arc<Catalog>>,
    name_warnings: Vec<String>,
    withheld: Option<String>,
    has_ended: bool,
    family: Family,
    weigher: Weigher,
    weights: Option<Weights>,
    usage: Usage,
    next_roll_call: Instant,
    /// Why the server's activity is unavailable.
    blindness: Option<String>,
    weighing: std::result::Result<Weighing, String>,
    /// Why the last change failed.
    failure: Option<String>,
    clock: Instant,
    reported_at: Instant,
    /// Until when the server is looked at between samples, and how often.
    glances: Option<(Instant, Duration)>,
}

impl Keeper {
    pub fn new(context: ClusterContext, postmaster: Process, task: &Task) -> Self {
        let now = Instant::now();
        let mut keeper = Self {
            context,
            postmaster,
            classes: Vec::new(),
            is_cut_down: false,
            names: Names::default(),
            catalog: None,
            name_warnings: Vec::new(),
            withheld: None,
            has_ended: false,
            family: Family::new(postmaster.pid),
            weigher: Weigher::default(),
            weights: None,
            usage: Usage::new(now),
            next_roll_call: now,
            blindness: Some("the server has yet to answer".into()),
            weighing: priority::weighing_for(postmaster.pid),
            failure: None,
            clock: now,
            reported_at: now,
            glances: None,
        };
        // Before any sample is learnt from, since every backend must have a row.
        keeper.take_on(task);
        keeper
    }

    pub fn publish_without_server(context: &ClusterContext, classes: &[Class]) {
        let reason = (!classes.is_empty()).then(|| "no engine is running".into());
        publish(context, rows(classes), WeightsStatus { reason, ..WeightsStatus::default() });
    }

    pub fn take_on(&mut self, task: &Task) {
        let ceiling = if task.is_stranger { Weight::PLAIN } else { Weight::MOST };
        self.is_cut_down = task.classes.iter().any(|class| class.weight > ceiling);
        let mut classes = task.classes.clone();
        classes.iter_mut().for_each(|class| class.weight = class.weight.min(ceiling));
        if self.classes != classes {
            self.weigher = Weigher::new(&classes);
            self.classes = classes;
            self.renew_warnings();
            self.classify(&self.everybody());
        }
        self.withheld = task.withheld.clone();
        self.give(self.everybody());
        self.report();
    }

    pub fn end(&mut self) {
        self.release();
        self.has_ended = true;
    }

    /// Nobody would notice a lock that a light backend holds.
    pub fn lose_sight(&mut self, why: String) {
        self.blindness = Some(why);
        self.glances = None;
        self.release();
        self.report();
    }

    /// Returns whether a second look is needed, for [`Self::learn_again`].
    pub fn learn(&mut self, sample: &Sample) -> bool {
        self.weigh(sample, |_, _, _| ());
        let (members, now) = (&self.family.members, self.clock.elapsed());
        self.obstacle().is_none() && self.weigher.note_light_waits(members, &sample.sessions, now)
    }

    pub fn learn_again(&mut self, sample: &Sample) {
        self.weigh(sample, |weigher, family, now| {
            weigher.lift_suspects(&family.members, &sample.sessions, now);
        });
    }

    /// The time between looks, while the feed's own samples are too far apart.
    pub fn glance_interval(&self) -> Option<Duration> {
        let (until, interval) = self.glances?;
        (Instant::now() < until && self.obstacle().is_none()).then_some(interval)
    }

    fn weigh(&mut self, sample: &Sample, lift_more: impl FnOnce(&mut Weigher, &Family, Duration)) {
        let was_blind = self.blindness.is_some();
        let Some(mut changed) = self.follow(sample) else { return };
        let now = self.clock.elapsed();
        self.weigher.note_long_transactions(sample, now);
        self.weigher.lift_holders(&self.family.members, &sample.sessions, &sample.locks, now);
        let has_lifted_pool = self.weigher.lift_pools(&self.family.members, sample, now);
        lift_more(&mut self.weigher, &self.family, now);
        // A weight changes only with what its process does, or with a lift.
        changed.extend(self.weigher.ever_lifted());
        let is_up_to_date = self.failure.is_none()
            && self.weights.as_ref().is_some_and(|weights| weights.unrecorded().is_none());
        self.give(if is_up_to_date && !has_lifted_pool { changed } else { self.everybody() });
        self.plan_glances(sample, now);
        self.usage.measure(&self.family, &self.classes);
        let report_after = REPORTS.0 + REPORTS.1 * self.family.members.len() as u32;
        if was_blind || self.reported_at.elapsed() >= report_after {
            self.weighing = priority::weighing_for(self.postmaster.pid);
            self.change(Weights::check_some);
            self.report();
        }
    }

    /// Brings the members up to date, and returns those whose weight may have changed. `None` if
    /// the feed has failed since the sample.
    fn follow(&mut self, sample: &Sample) -> Option<Vec<Pid>> {
        let cluster = self.context.cluster.clone();
        let catalog = cluster.feed.catalog();
        let has_new_catalog = catalog != self.catalog;
        let is_roll_call =
            has_new_catalog || self.blindness.is_some() || Instant::now() >= self.next_roll_call;
        let working = sample.sessions.iter().map(|session| session.pid);
        let has_lift = self.weigher.has_recent_pool_lift(self.clock.elapsed());
        let others = if has_lift { &sample.stirred } else { &sample.altered };
        let mut pids: Vec<Pid> = working.collect();
        self.usage.expect(&pids);
        self.usage.expect(&sample.stirred);
        pids.extend(others.iter().chain(&sample.ended));
        if is_roll_call {
            pids.extend(self.family.members.keys());
        }
        let members = &self.family.members;
        let news = cluster.feed.with_sessions(|all| {
            pids.extend(all.keys().filter(|pid| is_roll_call && !members.contains_key(*pid)));
            pids.sort_unstable();
            pids.dedup();
            let is_new = |pid: &&Pid| {
                all.get(*pid) != members.get(*pid).map(|member| &member.session)
                    || sample.ended.contains(*pid)
            };
            Vec::from_iter(pids.iter().filter(is_new).map(|pid| (*pid, all.get(pid).cloned())))
        });
        let mut has_new_name = has_new_catalog;
        for (pid, session) in news.ok()? {
            // A pid that has ended may already be another process's.
            if session.is_none() || sample.ended.contains(&pid) {
                self.family.remove(pid);
            }
            let Some(session) = session else { continue };
            let application = session.identity.application.as_deref();
            has_new_name |= application.is_some_and(|name| self.names.note_application(name));
            self.family.take_in(session);
        }
        (self.catalog, self.blindness) = (catalog, None);
        if has_new_name {
            self.renew_warnings();
        }
        if is_roll_call {
            self.next_roll_call = Instant::now() + ROLL_CALLS.0 + ROLL_CALLS.1 * pids.len() as u32;
        }
        self.classify(&pids);
        Some(pids)
    }

    /// A light client at work may come to hold a lock at any moment. `LOCK` writes nothing.
    fn plan_glances(&mut self, sample: &Sample, now: Duration) {
        let members = &self.family.members;
        let is_light = |pid| self.weigher.weight_of(members, pid, now) < Weight::PLAIN;
        let needs_glances = sample.sessions.iter().any(|session| match session.kind {
            Kind::ParallelWorker => Weigher::class_of(members, session.pid).is_some(),
            Kind::Client if sample.source == Source::Segment => {
                !session.is_maintenance && is_light(session.pid)
            }
            _ => false,
        });
        if needs_glances {
            let (least, each) =
                if sample.source == Source::Segment { GLANCES } else { GLANCES_BY_SQL };
            self.glances =
                Some((Instant::now() + EXPECTED_FOR, least + each * sample.connections.most));
        }
    }

    fn renew_warnings(&mut self) {
        self.name_warnings = self.names.warnings(&self.classes, self.catalog.as_deref());
    }

    fn everybody(&self) -> Vec<Pid> {
        self.family.members.keys().copied().collect()
    }

    fn classify(&mut self, pids: &[Pid]) {
        let (family, catalog) = (&mut self.family, self.catalog.as_deref());
        self.context.cluster.pooled.with(|it| family.classify(pids, &self.classes, catalog, it));
    }

    fn obstacle(&self) -> Option<String> {
        let blindness = self
            .blindness
            .as_ref()
            .map(|why| format!("the server's activity is unavailable: {why}"));
        let stall =
            self.context.host.watchdog.has_timed_out().then(|| "the daemon has stalled".into());
        self.withheld.clone().or(stall).or_else(|| self.weighing.clone().err()).or(blindness)
    }

    fn give(&mut self, pids: Vec<Pid>) {
        if self.obstacle().is_some() {
            return self.release();
        }
        let (Family { members, processes, .. }, now) = (&self.family, self.clock.elapsed());
        let due = |&pid: &Pid| {
            let (weight, slice) = self.weigher.weight_and_slice(members, pid, now);
            Some((*processes.get(&pid)?, weight, slice))
        };
        let wanted = Vec::from_iter(pids.iter().filter_map(due));
        self.failure = None;
        let lifts: Vec<Weight> = self.classes.iter().map(|class| class.weight).collect();
        self.change(|weights| weights.give(&wanted, &lifts));
    }

    fn change(&mut self, change: impl FnOnce(&mut Weights) -> Result<()>) {
        if self.has_ended || self.obstacle().is_some() {
            return;
        }
        let open = || Weights::open(self.context.state_dir(), self.postmaster.pid);
        let outcome = self.weights.take().map_or_else(open, Ok).and_then(|weights| {
            let weights = self.weights.insert(weights);
            if std::mem::take(&mut self.family.has_shrunk) {
                weights.keep(|pid| self.family.members.contains_key(&pid));
            }
            change(weights)
        });
        self.failure = outcome.err().map(|why| why.to_string()).or(self.failure.take());
    }

    fn release(&mut self) {
        if let Some(Err(why)) = self.weights.take().map(|mut weights| weights.release()) {
            log::error!("could not take a weight back: {why}");
        }
    }

    fn report(&mut self) {
        let mut rows = rows(&self.classes);
        if self.blindness.is_none() {
            self.count(&mut rows);
        }
        self.usage.describe(&mut rows, self.blindness.is_none());
        let reason = self.obstacle().or(self.failure.clone());
        let by = self.weighing.clone().ok().filter(|_| reason.is_none());
        let by_hand = self.weights.as_ref().map_or(0, Weights::by_hand);
        if !self.has_ended {
            let warnings = self.warnings();
            publish(&self.context, rows, WeightsStatus { by, reason, by_hand, warnings });
        }
        self.reported_at = Instant::now();
    }

    fn warnings(&self) -> Vec<String> {
        let cut_down = (self.is_cut_down)
            .then(|| format!("no class weighs more than 100, since this {}", vouch::WHY_STRANGER));
        let unrecorded = self.weights.as_ref().and_then(Weights::unrecorded);
        let unrecorded = unrecorded.map(|why| {
            format!("new processes keep weight 100, since no other can be recorded: {why}")
        });
        self.name_warnings.iter().cloned().chain(cut_down).chain(unrecorded).collect()
    }

    fn count(&self, rows: &mut [ClassStatus]) {
        rows.iter_mut().for_each(|row| row.backends = Some(0));
        let Family { members, processes, .. } = &self.family;
        for ((&pid, member), process) in members.iter().zip(processes.values()) {
            let Some(at) = row_of(&self.family, member, self.classes.len()) else { continue };
            let has = self.weights.as_ref().map(|weights| weights.of(process.pid));
            let is_meant =
                || self.weigher.weight_of(members, pid, self.clock.elapsed()) > rows[at].weight;
            rows[at].lifted += usize::from(has > Some(rows[at].weight) && is_meant());
            rows[at].backends = rows[at].backends.map(|count| count + 1);
        }
    }
}

/// Each class, and then the clients that are in none.
fn publish(context: &ClusterContext, classes: Vec<ClassStatus>, weights: WeightsStatus) {
    context.set_limitations(weights.warnings.clone());
    context.cluster.status.with(|status| (status.classes, status.weights) = (classes, weights));
}

fn rows(classes: &[Class]) -> Vec<ClassStatus> {
    let rest = classes.first().map(|_| (NO_CLASS, Weight::PLAIN));
    let all = classes.iter().map(|class| (&*class.name, class.weight)).chain(rest);
    all.map(|(name, weight)| ClassStatus { name: name.into(), weight, ..ClassStatus::default() })
        .collect()
}
