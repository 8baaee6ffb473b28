//! Between looks at one server: who is in which class, and which weight each has.

use std::time::{Duration, Instant, SystemTime};

use numasteer_linux::Result;
use numasteer_linux::steering::priority;
use numasteer_linux::steering::process::Process;
use numasteer_linux::steering::weights::Weights;
use numasteer_model::Pid;
use numasteer_model::activity::{Kind, Session};
use numasteer_model::classes::crowding::Look;
use numasteer_model::classes::{
    self, BackendKind, Catalog, Class, ClassStatus, Contest, NO_CLASS, Names, State, Weigher,
    Weighing, Weight, WeightsStatus,
};
use numasteer_postgres::{sql, vouch};

use super::family::Family;
use super::usage::{Usage, row_of};
use crate::runtime::context::ClusterContext;

/// Between looks while a process that has a weight works, and the most: a new connection has its
/// class within a second. A look costs the server more with each process, so each adds the third.
const LOOKS: (Duration, Duration, Duration) =
    (Duration::from_millis(250), Duration::from_millis(800), Duration::from_micros(250));
/// A parallel worker may live for less than that. While there are some, the list of processes is read
/// this often, and later by the second for each process.
const FOR_WORKERS: (Duration, Duration) = (Duration::from_millis(10), Duration::from_micros(100));
/// Going through all of the processes is put off by this much for each, unless a look shows a new one.
const ROLL_CALL_EACH: Duration = Duration::from_millis(1);
const WORKERS_EXPECTED: Duration = Duration::from_secs(30);
/// Between readings of the roles and databases: after a new role has logged in, and otherwise.
const CATALOG_EVERY: (Duration, Duration) = (Duration::from_secs(2), Duration::from_secs(30));
const REPORT_EVERY: Duration = Duration::from_millis(950);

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
    /// With the members of their group roles, and a stranger's cut down to weight 100.
    classes: Vec<Class>,
    is_cut_down: bool,
    names: Names,
    catalog: Option<Catalog>,
    catalog_read_at: Option<Instant>,
    name_warnings: Vec<String>,
    withheld: Option<String>,
    has_ended: bool,
    family: Family,
    weigher: Weigher,
    weights: Option<Weights>,
    usage: Usage,
    /// Those that the last look showed.
    stirring: Vec<Pid>,
    /// Those that it or the one before showed, or `None` where all are to be weighed.
    changed: Option<Vec<Pid>>,
    roll_called_at: Instant,
    /// Why the server cannot be asked.
    blindness: Option<String>,
    weighing: std::result::Result<Weighing, String>,
    /// Why the last change failed.
    failure: Option<String>,
    clock: Instant,
    reported_at: Instant,
    worker_seen_at: Option<Instant>,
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
            catalog_read_at: None,
            name_warnings: Vec::new(),
            withheld: None,
            has_ended: false,
            family: Family::new(postmaster.pid),
            weigher: Weigher::default(),
            weights: None,
            usage: Usage::new(now),
            stirring: Vec::new(),
            changed: None,
            roll_called_at: now,
            blindness: Some("it has yet to answer".into()),
            weighing: priority::weighing_for(postmaster.pid),
            failure: None,
            clock: now,
            reported_at: now,
            worker_seen_at: None,
        };
        // Before any look is learnt from, since every backend must have a row.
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
            self.catalog_read_at = None;
            self.set_classes(classes);
        }
        self.withheld = task.withheld.clone();
        self.give_all();
        self.report();
    }

    /// Whether to read the server's roles and databases before learning from `look`.
    pub fn needs_catalog(&self, look: &Look) -> bool {
        let names_any =
            self.classes.iter().any(|it| !(it.roles.is_empty() && it.databases.is_empty()));
        let Some((catalog, read_at)) = self.catalog.as_ref().zip(self.catalog_read_at) else {
            return names_any;
        };
        let mut roles = look.values().filter_map(|it| it.identity.role.as_deref());
        let has_new_role =
            roles.any(|role| !role.is_empty() && !catalog.login_roles.contains(role));
        names_any
            && read_at.elapsed() > if has_new_role { CATALOG_EVERY.0 } else { CATALOG_EVERY.1 }
    }

    pub fn learn_catalog(&mut self, catalog: Catalog) {
        self.catalog_read_at = Some(Instant::now());
        if self.catalog.as_ref() != Some(&catalog) {
            self.catalog = Some(catalog);
            self.set_classes(self.classes.clone());
            self.give_all();
        }
    }

    fn set_classes(&mut self, classes: Vec<Class>) {
        self.name_warnings = self.names.warnings(&classes, self.catalog.as_ref());
        self.classes = classes;
        self.classify(&self.family.members.keys().copied().collect::<Vec<_>>());
    }

    pub fn end(&mut self) {
        self.release();
        self.has_ended = true;
    }

    /// Nobody would notice a lock that a light backend holds.
    pub fn lose_sight(&mut self, why: String) {
        self.blindness = Some(why);
        self.release();
        self.report();
    }

    /// Returns whether it matters who holds which lock.
    pub fn learn(&mut self, look: Look) -> Result<bool> {
        let members = &self.family.members;
        let is_roll_call = self.roll_called_at.elapsed() >= ROLL_CALL_EACH * members.len() as u32
            || look.keys().any(|pid| !members.contains_key(pid));
        if is_roll_call {
            self.refresh()?;
            self.roll_called_at = Instant::now();
        }
        let own = look.iter().find(|(_, it)| {
            it.is_vital && it.identity.application.as_deref() == Some(sql::APPLICATION)
        });
        let own = own.and_then(|(pid, _)| Some(self.family.processes.get(pid)?.pid));
        self.context.cluster.own_backend.set(own);
        let seen: Vec<Pid> = look.keys().copied().collect();
        let mut changed = std::mem::replace(&mut self.stirring, seen);
        for pid in &changed {
            if let Some(member) = self.family.members.get_mut(pid) {
                (member.activity.state, member.activity.wait) = (State::Idle, None);
            }
        }
        let mut has_new_name = false;
        for (pid, mut activity) in look {
            if let Some(name) =
                activity.identity.application.as_ref().filter(|_| !activity.is_vital)
            {
                has_new_name |= self.names.note_application(name);
            }
            let Some(member) = self.family.members.get_mut(&pid) else { continue };
            // A worker's title names its leader before its row does.
            activity.leader = activity.leader.or(member.activity.leader);
            member.activity = activity;
        }
        if has_new_name {
            self.name_warnings = self.names.warnings(&self.classes, self.catalog.as_ref());
        }
        changed.retain(|pid| self.stirring.binary_search(pid).is_err());
        changed.extend(&self.stirring);
        self.classify(&changed);
        self.usage.expect(&changed);
        self.changed = Some(changed).filter(|_| !is_roll_call);
        if self.blindness.take().is_some() {
            self.reported_at -= REPORT_EVERY;
        }
        Ok(self.obstacle().is_none()
            && self.weigher.needs_locks(&self.family.members, self.clock.elapsed()))
    }

    /// Returns whether a second look is needed.
    pub fn weigh(&mut self, contests: &[Contest]) -> bool {
        let now = self.clock.elapsed();
        self.weigher.lift_holders(&self.family.members, contests, now);
        self.give_changed();
        self.usage.measure(&self.family, &self.classes);
        if self.reported_at.elapsed() >= REPORT_EVERY {
            self.weighing = priority::weighing_for(self.postmaster.pid);
            self.change(Weights::check_some);
            self.report();
        }
        self.obstacle().is_none() && self.weigher.note_light_waits(&self.family.members, now)
    }

    pub fn weigh_again(&mut self, look: Look) -> Result<()> {
        self.learn(look)?;
        self.weigher.lift_suspects(&self.family.members, self.clock.elapsed());
        self.give_changed();
        Ok(())
    }

    pub fn meet_workers(&mut self) {
        let workers = self.refresh().unwrap_or_default();
        if !workers.is_empty() {
            self.give(workers);
        }
        self.usage.measure(&self.family, &self.classes);
    }

    /// Until the next look, and between readings of the list of processes meanwhile.
    pub fn intervals(&self) -> (Duration, Option<Duration>) {
        let ((shortest, longest, each), count) = (LOOKS, self.family.members.len() as u32);
        let is_weighed = |pid: &Pid| Weigher::class_of(&self.family.members, *pid).is_some();
        let is_urgent = self.obstacle().is_none() && self.stirring.iter().any(is_weighed);
        let interval = if is_urgent { (each * count).clamp(shortest, longest) } else { longest };
        let expects_workers =
            is_urgent && self.worker_seen_at.is_some_and(|at| at.elapsed() < WORKERS_EXPECTED);
        (interval, expects_workers.then(|| FOR_WORKERS.0 + FOR_WORKERS.1 * count))
    }

    fn refresh(&mut self) -> Result<Vec<Pid>> {
        let workers = self.family.refresh()?;
        if workers.iter().any(|&pid| Weigher::class_of(&self.family.members, pid).is_some()) {
            self.worker_seen_at = Some(Instant::now());
        }
        self.usage.expect(&workers);
        Ok(workers)
    }

    fn classify(&mut self, pids: &[Pid]) {
        let pooled = self.context.cluster.pooled.get();
        for pid in pids {
            if let Some(member) = self.family.members.get_mut(pid) {
                let mut session = Session::new(
                    *pid,
                    match member.activity.backend {
                        Some(BackendKind::Autovacuum) => Kind::Autovacuum,
                        Some(BackendKind::Walsender) => Kind::Walsender,
                        Some(BackendKind::Background) => Kind::Background,
                        Some(_) => Kind::Client,
                        None => Kind::OtherHelper,
                    },
                );
                session.identity = member.activity.identity.clone();
                if pooled.contains_key(pid) && member.activity.state == State::Idle {
                    session.identity.application = None;
                }
                member.class = classes::classify(
                    &self.classes,
                    &session,
                    self.catalog.as_ref(),
                    SystemTime::now(),
                );
            }
        }
    }

    fn obstacle(&self) -> Option<String> {
        let blindness =
            self.blindness.as_ref().map(|why| format!("the server cannot be asked: {why}"));
        let stall =
            self.context.host.watchdog.has_timed_out().then(|| "the daemon has stalled".into());
        self.withheld.clone().or(stall).or_else(|| self.weighing.clone().err()).or(blindness)
    }

    fn give_all(&mut self) {
        self.give(self.family.members.keys().copied().collect());
    }

    /// A weight changes only with what its process does, or with a lift.
    fn give_changed(&mut self) {
        let is_up_to_date = self.failure.is_none()
            && self.weights.as_ref().is_some_and(|weights| weights.unrecorded().is_none());
        let Some(mut pids) = self.changed.take().filter(|_| is_up_to_date) else {
            return self.give_all();
        };
        pids.extend(self.weigher.ever_lifted());
        pids.retain(|pid| self.family.members.contains_key(pid));
        self.give(pids);
    }

    fn give(&mut self, pids: Vec<Pid>) {
        if self.obstacle().is_some() {
            return self.release();
        }
        let (Family { members, processes, .. }, now) = (&self.family, self.clock.elapsed());
        let wanted =
            pids.iter().map(|pid| (processes[pid], self.weigher.weight_of(members, *pid, now)));
        let wanted: Vec<(Process, Weight)> = wanted.collect();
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
                weights.keep(|pid| self.family.has(pid));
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
