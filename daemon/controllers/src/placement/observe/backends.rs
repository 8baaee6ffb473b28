//! The postmaster's children: what each is, and how much CPU it uses and waits for.
//!
//! A child is not looked at until it has lasted a second, and idle ones are read in turns. So a
//! storm of connections, or thousands of idle ones, costs little more than the list of pids.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use numasteer_linux::steering::process::{self, CpuTimes};
use numasteer_model::activity::Session;
use numasteer_model::placement::{Backend, Identity, Load};
use numasteer_model::{CpuId, CpuSet, NodeId, Pid};
use numasteer_postgres::sql;
use numasteer_postgres::title::{self, Kind};

use super::host::Machine;

/// Moving between cgroups takes a lock that forks wait on, so the short-lived are left alone.
const INFANCY: Duration = Duration::from_millis(950);
/// How long a backend waits for its names before it is placed without them.
const NAMING: Duration = Duration::from_secs(5);
const BUSY_READS: usize = 1000;
/// The second is for while something works and no samples say what.
const IDLE_READS: (usize, usize) = (64, 256);

struct Child {
    first_seen: Instant,
    kind: Option<Kind>,
    follows_the_wal: bool,
    /// What the server calls it, which in a pid namespace is not what we do.
    own_pid: Pid,
    identity: Option<Identity>,
    /// Or not yet logged in.
    is_ours: bool,
    born_on: Option<NodeId>,
    last_cpu: Option<CpuId>,
    times: Option<(CpuTimes, Instant)>,
    load: Load,
    sampled: bool,
}

pub struct Backends {
    postmaster: Pid,
    in_namespace: bool,
    children: BTreeMap<Pid, Child>,
    has_infant: bool,
    reaped: Option<(Duration, Instant)>,
    /// CPUs' worth of time used by children that were never measured.
    pub transient_load: f64,
    pub counts_waiting: bool,
}

impl Child {
    fn serves_client(&self) -> bool {
        self.kind.is_some_and(|kind| kind != Kind::Helper) && !self.is_ours
    }

    fn is_busy(&self) -> bool {
        self.sampled || self.times.is_none() || self.load.demand() > 0.0
    }
}

impl Backends {
    pub fn new(postmaster: Pid) -> Self {
        Self {
            postmaster,
            in_namespace: process::own_pid(postmaster).is_ok_and(|own| own != postmaster),
            children: BTreeMap::new(),
            has_infant: false,
            reaped: None,
            transient_load: 0.0,
            counts_waiting: true,
        }
    }

    pub fn pids(&self) -> impl Iterator<Item = Pid> {
        self.children.keys().copied()
    }

    pub fn contains(&self, pid: Pid) -> bool {
        self.children.contains_key(&pid)
    }

    /// Whether some process was too new to be told apart at the last refresh.
    pub fn has_infant(&self) -> bool {
        self.has_infant
    }

    pub fn note_sampled(&mut self, pid: Pid, cpu: CpuId) {
        if let Some(child) = self.children.get_mut(&pid) {
            (child.sampled, child.last_cpu) = (true, Some(cpu));
        }
    }

    pub fn last_cpu(&self, pid: Pid) -> Option<CpuId> {
        self.children.get(&pid)?.last_cpu
    }

    pub fn wal_helpers(&self) -> Vec<Pid> {
        self.children.iter().filter(|(_, it)| it.follows_the_wal).map(|(&pid, _)| pid).collect()
    }

    /// Where those that work were last seen.
    pub fn busy_cpus(&self) -> CpuSet {
        let busy = self.children.values().filter(|child| child.load.running > 0.0);
        busy.filter_map(|child| child.last_cpu).collect()
    }

    /// In CPUs.
    pub fn running(&self) -> f64 {
        let clients = self.children.values().filter(|child| child.serves_client());
        clients.map(|child| child.load.running).sum()
    }

    pub fn refresh(
        &mut self,
        machine: &Machine,
        searching: bool,
        now: Instant,
    ) -> numasteer_linux::Result<()> {
        let alive: BTreeSet<Pid> = process::children(self.postmaster)?.into_iter().collect();
        // The kernel's list can skip a child while another exits, so an absence is checked.
        let still_ours =
            |pid: Pid| process::stat(pid).is_ok_and(|stat| stat.parent == self.postmaster);
        let mut measured = Duration::ZERO;
        self.children.retain(|&pid, child| {
            let stays = alive.contains(&pid) || child.kind.is_some() && still_ours(pid);
            measured +=
                child.times.filter(|_| !stays).map_or(Duration::ZERO, |(times, _)| times.ran);
            stays
        });
        self.count_transients(measured, now)?;
        for pid in alive {
            let child = self.children.entry(pid).or_insert(Child {
                first_seen: now,
                kind: None,
                follows_the_wal: false,
                own_pid: pid,
                identity: None,
                is_ours: false,
                born_on: None,
                last_cpu: None,
                times: None,
                load: Load::default(),
                sampled: false,
            });
            if child.kind.is_none() && now >= child.first_seen + INFANCY {
                let title = process::title(pid).unwrap_or_default();
                child.kind = title::kind_of(&title);
                child.follows_the_wal =
                    child.kind == Some(Kind::Helper) && title::follows_the_wal(&title);
                child.last_cpu = process::stat(pid).ok().map(|stat| stat.last_cpu);
                child.born_on = child.last_cpu.and_then(|cpu| machine.node_of(cpu));
                if self.in_namespace {
                    child.own_pid = process::own_pid(pid).unwrap_or(pid);
                }
            }
        }
        self.has_infant = self.children.values().any(|child| child.kind.is_none());
        self.read_times(if searching { IDLE_READS.1 } else { IDLE_READS.0 }, now);
        Ok(())
    }

    /// From the feed, which leaves out the sessions through which we watch.
    pub fn learn(&mut self, sessions: Option<&BTreeMap<Pid, Session>>) {
        let clients = self.children.iter_mut().filter(|(_, it)| it.kind == Some(Kind::Client));
        for (pid, child) in clients {
            let names = sessions.and_then(|all| all.get(pid)).map(|it| &it.identity);
            let names = names.filter(|it| it.role.is_some());
            if names.is_some() && child.identity.as_ref() != names {
                child.identity = names.cloned();
            }
            let is_ours = |it: &Identity| it.application.as_deref() == Some(sql::APPLICATION);
            child.is_ours = child.identity.as_ref().map_or(sessions.is_some(), is_ours);
        }
    }

    /// In pid order.
    pub fn snapshot(
        &self,
        pooled: &BTreeMap<Pid, NodeId>,
        names_coming: bool,
        now: Instant,
    ) -> Vec<Backend> {
        let backend = |(&pid, child): (&Pid, &Child)| {
            let leader = match child.kind? {
                Kind::ParallelWorker { leader } => Some(self.known_to_us(leader)?),
                _ => None,
            };
            let waits = names_coming
                && leader.is_none()
                && child.identity.is_none()
                && now < child.first_seen + NAMING;
            (child.serves_client() && !waits).then(|| Backend {
                pid,
                identity: child.identity.clone().unwrap_or_default(),
                leader,
                pooler: pooled.get(&pid).copied(),
                born_on: child.born_on,
                load: child.load,
            })
        };
        self.children.iter().filter_map(backend).collect()
    }

    fn known_to_us(&self, own_pid: Pid) -> Option<Pid> {
        if !self.in_namespace {
            return Some(own_pid);
        }
        let mut clients = self.children.iter().filter(|(_, it)| it.kind == Some(Kind::Client));
        clients.find(|(_, child)| child.own_pid == own_pid).map(|(&pid, _)| pid)
    }

    fn count_transients(
        &mut self,
        measured: Duration,
        now: Instant,
    ) -> numasteer_linux::Result<()> {
        let reaped = process::stat(self.postmaster)?.children_cpu_time;
        if let Some((before, then)) = self.reaped.replace((reaped, now)) {
            let unmeasured = reaped.saturating_sub(before).saturating_sub(measured);
            self.transient_load = unmeasured.as_secs_f64() / (now - then).as_secs_f64().max(0.1);
        }
        Ok(())
    }

    fn read_times(&mut self, idle_reads: usize, now: Instant) {
        let mut due: Vec<(&Pid, &mut Child)> =
            self.children.iter_mut().filter(|(_, child)| child.serves_client()).collect();
        due.sort_by_key(|(_, child)| child.times.map(|(_, read)| read));
        let mut lookups = 0..IDLE_READS.0;
        let (busy, idle): (Vec<_>, Vec<_>) =
            due.into_iter().partition(|(_, child)| child.is_busy());
        for (&pid, child) in
            busy.into_iter().take(BUSY_READS).chain(idle.into_iter().take(idle_reads))
        {
            let Ok(times) = process::cpu_times(pid) else { continue };
            // A first reading gives no load, so it is followed by another at once.
            let (before, then) =
                child.times.replace((times, now)).unwrap_or((times, child.first_seen));
            let share = |time: Duration| {
                (time.as_secs_f64() / (now - then).as_secs_f64().max(0.1)).min(1.0)
            };
            let waited =
                times.waited.zip(before.waited).map(|(now, before)| now.saturating_sub(before));
            child.load = Load {
                running: share(times.ran.saturating_sub(before.ran)),
                waiting: waited.map_or(0.0, share),
            };
            // It has worked where no sampler looks, or while none ran.
            if child.load.running > 0.0 && !child.sampled && lookups.next().is_some() {
                child.last_cpu = process::stat(pid).ok().map(|stat| stat.last_cpu);
            }
            (child.sampled, self.counts_waiting) =
                (then == child.first_seen, times.waited.is_some());
        }
    }
}
