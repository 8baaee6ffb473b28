//! Watching one cluster, through whichever servers it has.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::sync::mpsc::Receiver;
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use numasteer_linux::steering::load::HostTicks;
use numasteer_linux::steering::process::exit::ExitWatch;
use numasteer_linux::steering::stalls;
use numasteer_model::activity::{Kind, Sample, Session};
use numasteer_model::analysis::throughput::Counted;
use numasteer_model::incident::Culprit;
use numasteer_model::watch::{
    self, Clients, Crash, Detector, Figures, Host, Measured, OtherProcess, Second, Spent,
    WatchStatus,
};
use numasteer_model::{Bytes, CpuSet, Pid};
use numasteer_postgres::discover::Postmaster;

use super::backends::Backends;
use super::surroundings::{Surroundings, is_due};
use crate::clusters::cluster::Cluster;

/// While nothing happens in the server, the host is read only this often.
const AT_REST: Duration = Duration::from_secs(5);
/// With no sample for this long, the figures are withdrawn.
const SILENCE: Duration = Duration::from_secs(5);
const KILLS_COUNTED: Duration = Duration::from_secs(10);
const LARGEST_KEPT: usize = 4;
/// A server that stays down is no longer that incident's business after this many seconds.
const LONGEST_CRASH: f64 = 3600.0;
/// The signs of one crash come within this many seconds of each other.
const SAME_CRASH: f64 = 2.0;

pub struct Watched {
    pub cluster: Arc<Cluster>,
    inbox: Receiver<Arc<Sample>>,
    samples: Vec<Arc<Sample>>,
    server: Option<Server>,
    detector: Detector,
    status: WatchStatus,
    published: Option<WatchStatus>,
    /// Of the last second that was judged.
    last: Second,
    /// The largest backend of each of the last seconds. One that is being killed shrinks first.
    largest: VecDeque<(Culprit, Bytes)>,
    sampled_at: SystemTime,
    /// With the Unix time at which it was noticed.
    crash: Option<(Crash, f64)>,
    restarts: u32,
    kills: Option<u64>,
    kills_counted_at: Option<Instant>,
}

struct Server {
    postmaster: Postmaster,
    exit: Option<ExitWatch>,
    alive_at: SystemTime,
    backends: Backends,
    surroundings: Surroundings,
    read_at: Option<Instant>,
    was_at_rest: bool,
}

/// What was read in one tick, before the host's other processes are.
pub struct Reading {
    measured: BTreeMap<Pid, Measured>,
    clients: Clients,
    pub host: Host,
    pub is_at_rest: bool,
}

fn unix(time: SystemTime) -> f64 {
    time.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs_f64()
}

/// Such as a walsender with nothing to send.
fn rests(session: &Session) -> bool {
    session.kind != Kind::Client && session.wait.as_ref().map(Spent::in_wait) == Some(Spent::Client)
}

impl Reading {
    /// The CPUs that the server is known to have used.
    pub fn cpus(&self) -> f64 {
        self.measured.values().map(|it| it.running).sum::<f64>() + self.host.churn
    }

    pub fn queued(&self) -> f64 {
        self.measured.values().map(|it| it.queued).sum()
    }
}

impl Watched {
    pub fn new(cluster: Arc<Cluster>) -> Self {
        Self {
            inbox: cluster.feed.subscribe(),
            restarts: cluster.engine.with(|engine| engine.status.restarts),
            cluster,
            samples: Vec::new(),
            server: None,
            detector: Detector::default(),
            status: WatchStatus::default(),
            published: None,
            last: Second::default(),
            largest: VecDeque::new(),
            sampled_at: SystemTime::now(),
            crash: None,
            kills: None,
            kills_counted_at: None,
        }
    }

    pub fn is_calm(&self) -> bool {
        self.detector.is_calm() && self.crash.is_none()
    }

    pub fn has_server(&self) -> bool {
        self.server.is_some() || !self.status.incidents.is_empty()
    }

    pub fn owns(&self, pid: Pid) -> bool {
        self.server.as_ref().is_some_and(|it| it.postmaster.pid == pid || it.backends.contains(pid))
    }

    pub fn cpus(&self) -> Option<&CpuSet> {
        Some(&self.server.as_ref()?.surroundings.cpus)
    }

    pub fn waits_for_disk(&self) -> bool {
        self.last.late[Spent::Disk] >= 0.5
    }

    /// How it looks to a cluster that runs on these CPUs.
    pub fn as_neighbour(&self, cpus: &CpuSet) -> Option<OtherProcess> {
        let Server { postmaster, surroundings, .. } = self.server.as_ref()?;
        let shared = surroundings.cpus.intersection(cpus).len() as f64;
        let running = self.last.time[Spent::Running] + self.last.host.churn;
        (running >= 0.05).then(|| OtherProcess {
            who: Culprit {
                pid: Some(postmaster.pid),
                command: Some(format!("postgres ({})", self.cluster.name)),
                unit: surroundings.unit(),
                ..Culprit::default()
            },
            processes: 1,
            cpus: running * shared / surroundings.cpus.len().max(1) as f64,
            memory_bytes: self.last.clients.memory_bytes.unwrap_or_default(),
            io: self.last.most_io.as_ref().map_or(0.0, |(_, io)| *io),
        })
    }

    /// Takes the new samples, and returns true if the host has to be read for them.
    pub fn collect(&mut self) -> bool {
        self.samples = self.inbox.try_iter().collect();
        self.follow_server();
        self.sampled_at = self.samples.last().map_or(self.sampled_at, |it| it.at);
        let Some(server) = self.server.as_mut().filter(|_| !self.samples.is_empty()) else {
            return false;
        };
        let is_quiet = |it: &Arc<Sample>| {
            it.sessions.iter().all(rests) && it.stirred.is_empty() && it.ended.is_empty()
        };
        let is_at_rest = self.samples.iter().all(is_quiet) && !self.last.clients.is_full();
        if !(std::mem::replace(&mut server.was_at_rest, is_at_rest) && is_at_rest) {
            server.read_at = None;
        }
        is_due(&mut server.read_at, AT_REST)
    }

    pub fn read(&mut self, ticks: &HostTicks, descriptors: usize) -> Option<Reading> {
        let (server, feed) = (self.server.as_mut()?, &self.cluster.feed);
        let samples: Vec<&Sample> = self.samples.iter().map(Arc::as_ref).collect();
        let measured = server.backends.measure(&samples, feed, descriptors);
        let mut clients = server.backends.clients(samples.last()?, feed);
        let counted = self.cluster.transactions();
        (clients.transactions_per_second, clients.mean_transactions) =
            match samples.iter().all(|it| it.stirred.is_empty()) {
                // They are counted seldom, but no session has so much as ended a statement.
                true => (Some(0.0), Some(0.0)),
                false => (counted.and_then(Counted::as_present), counted.map(|it| it.tps)),
            };
        let host =
            server.surroundings.read(&server.postmaster, server.backends.some_pids(), ticks)?;
        if is_due(&mut self.kills_counted_at, KILLS_COUNTED) {
            self.kills = stalls::out_of_memory_kills();
        }
        Some(Reading { measured, clients, host, is_at_rest: server.was_at_rest })
    }

    pub fn judge(&mut self, Reading { measured, clients, host, .. }: Reading) {
        let samples: Vec<&Sample> = self.samples.iter().map(Arc::as_ref).collect();
        let find = |pid| self.cluster.feed.session(pid).ok().flatten();
        self.last = Second::of(&samples, &measured, clients, host, &find);
        log::trace!("{}", self.cluster.says(&serde_json::json!(self.last).to_string()));
        self.detector.add(&self.last);
        self.largest.extend(self.last.clients.largest.clone());
        self.largest.drain(..self.largest.len().saturating_sub(LARGEST_KEPT));
        self.status.seconds += self.last.time.scaled(self.last.until - self.last.since);
        self.status.now = Some(Figures::of(&self.last));
    }

    pub fn publish(&mut self) {
        self.samples.clear();
        self.detector.pass_time(unix(SystemTime::now()));
        let is_silent = self.sampled_at.elapsed().is_ok_and(|it| it > SILENCE);
        let reason = match (self.cluster.feed.latest(), &self.status.now) {
            (Err(why), _) => Some(why),
            _ if is_silent || self.server.is_none() => Some("no sample has come lately".into()),
            (_, None) => Some("the first second is not over".into()),
            _ => None,
        };
        self.status.now.take_if(|_| reason.is_some());
        self.status.reason = reason;
        self.status.incidents = self.detector.incidents();
        self.status.ongoing = self.detector.ongoing();
        if self.published.as_ref() != Some(&self.status) {
            self.cluster.status.with(|it| it.sections.set(watch::NAME, &self.status));
            self.published = Some(self.status.clone());
        }
    }

    /// Notes a crash, its end, and a new server.
    fn follow_server(&mut self) {
        let (postmaster, restarts) =
            self.cluster.engine.with(|engine| (engine.server.clone(), engine.status.restarts));
        let was_restarted = std::mem::replace(&mut self.restarts, restarts) < restarts;
        let is_same = |it: &Server| {
            postmaster.as_ref().is_some_and(|now| now.process == it.postmaster.process)
        };
        let gone = self.server.take_if(|it| !is_same(it));
        let has_died = was_restarted || gone.as_ref().is_some_and(Server::has_died);
        let killed = self.server.as_ref().map(|it| it.backends.killed()).unwrap_or_default();
        let restart = self.samples.iter().position(|sample| sample.follows_crash);
        let now = unix(SystemTime::now());

        if has_died || !killed.is_empty() || restart.is_some() {
            let before = self.samples[..restart.unwrap_or(0)].last();
            let at = unix(before.map_or(self.sampled_at, |sample| sample.at));
            if self.crash.is_none() {
                let crash = Crash {
                    at,
                    victim: (killed.first().filter(|_| killed.len() == 1))
                        .map(|(who, signal)| (who.clone(), signal.to_string())),
                    is_out_of_memory: self.kills.is_some()
                        && stalls::out_of_memory_kills() > self.kills,
                    largest: self.largest.drain(..).max_by_key(|(_, size)| *size),
                    is_postmaster: has_died,
                    clients: self.last.clients.connected,
                };
                self.crash = Some((crash, now));
                self.status.crashes += 1;
                self.kills_counted_at = None;
            }
            self.server.iter_mut().for_each(|it| it.backends = Backends::default());
        }
        if let Some((crash, noticed)) = &self.crash {
            self.detector.note_crash(crash, now);
            let is_back = self.samples.last().is_some_and(|sample| {
                let recovers = sample.sessions.iter().any(|it| it.kind == Kind::Startup);
                (restart.is_some() || unix(sample.at) > noticed + SAME_CRASH)
                    && (!recovers || sample.connections.clients > 0)
            });
            if is_back || now > noticed + LONGEST_CRASH {
                self.crash = None;
            }
        }
        match (&mut self.server, postmaster) {
            (Some(server), _) if server.postmaster.process.is_alive() => {
                server.alive_at = SystemTime::now();
            }
            (None, Some(postmaster)) => self.server = Some(Server::new(postmaster)),
            _ => {}
        }
    }
}

impl Server {
    fn new(postmaster: Postmaster) -> Self {
        Self {
            exit: ExitWatch::of(postmaster.pid),
            postmaster,
            alive_at: SystemTime::now(),
            backends: Backends::default(),
            surroundings: Surroundings::default(),
            read_at: None,
            was_at_rest: false,
        }
    }

    /// A server that shuts down, even at once, removes its lock file.
    fn has_died(&self) -> bool {
        let lock_file = std::fs::symlink_metadata(self.postmaster.data_dir.join("postmaster.pid"));
        let is_left = lock_file.and_then(|it| it.modified()).is_ok_and(|at| at <= self.alive_at);
        self.exit.as_ref().is_some_and(|it| it.killed_by().is_some())
            || (is_left && !self.postmaster.process.is_alive())
    }
}
