//! Launching, adopting, prewarming, restarting and stopping our own server.

use std::path::PathBuf;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use numasteer_linux::durable;
use numasteer_linux::steering::process::Process;
use numasteer_model::back_off::BackOff;
use numasteer_model::policy::ClusterPolicy;
use numasteer_model::status::EngineState;
use numasteer_postgres::discover::{Phase, Postmaster};
use numasteer_postgres::launch::{self, Launch};
use numasteer_postgres::prewarm;
use numasteer_postgres::service::Started;
use numasteer_postgres::vacancy::Signature;
use serde::{Deserialize, Serialize};

use super::observation::{EngineObservation, refreshed};
use crate::clusters::cluster::Cluster;

const RECORD_VERSION: u32 = 1;
const BACK_OFF: (Duration, Duration) = (Duration::from_secs(1), Duration::from_secs(60));
/// A server that stays up this long has its earlier failures forgiven.
const STABLE: Duration = Duration::from_secs(60);
/// The longest that a start waits for the segment to be spread before data is loaded into it.
const PREPARING: Duration = Duration::from_secs(10);

/// For the next daemon. It can do without: a launched server is known by its command line.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
struct Record {
    /// Where it runs, should the policy name another cluster by then.
    data_dir: Option<PathBuf>,
    prewarmed: Option<Process>,
    /// Tells the lock file that it leaves in a crash from that of a server which we cannot see.
    #[serde(default)]
    signature: Option<Signature>,
}

enum ServerState {
    Down { why: Option<String> },
    Due,
    Launching(Started),
    Up(Box<Up>),
}

struct Up {
    server: Postmaster,
    started: Option<Started>,
    ready_since: Option<Instant>,
    prewarming: Option<JoinHandle<Vec<String>>>,
    running: bool,
    limitations: Vec<String>,
    /// For the policy that it was worked out under.
    pending_restart: Option<(Arc<ClusterPolicy>, Vec<String>)>,
}

pub struct Launched {
    cluster: Arc<Cluster>,
    record: Record,
    life: ServerState,
    wanted: bool,
    /// Whether it is stopped only until something is out of the way.
    is_held_back: bool,
    back_off: BackOff,
    /// The start of the time that `back_off` counts in.
    created: Instant,
    restarts: u32,
}

impl Launched {
    pub fn new(cluster: Arc<Cluster>) -> Self {
        let loaded = durable::load(&cluster.state_dir.join("engine.json"), RECORD_VERSION);
        let record =
            loaded.inspect_err(|why| log::warn!("{why}")).ok().flatten().unwrap_or_default();
        Self {
            cluster,
            record,
            life: ServerState::Due,
            wanted: true,
            is_held_back: false,
            back_off: BackOff::default(),
            created: Instant::now(),
            restarts: 0,
        }
    }

    pub fn want(&mut self, run: bool) {
        (self.wanted, self.back_off) = (run, BackOff::default());
        if matches!(self.life, ServerState::Down { .. }) {
            self.life = ServerState::Due;
        }
    }

    pub fn is_wanted(&self) -> bool {
        self.wanted
    }

    /// Unlike [`want`](Self::want), it may be said again and again.
    pub fn hold_back(&mut self, held: bool) {
        if std::mem::replace(&mut self.is_held_back, held) != held || held && self.wanted {
            self.want(!held);
        }
    }

    /// That of the last server which it started.
    pub fn signature(&self) -> Option<Signature> {
        self.record.signature
    }

    pub fn look(&mut self, policy: &Arc<ClusterPolicy>) -> EngineObservation {
        self.life = match std::mem::replace(&mut self.life, ServerState::Due) {
            ServerState::Down { .. }
                if self.wanted && self.back_off.allows(self.created.elapsed()) =>
            {
                ServerState::Due
            }
            ServerState::Due => self.adopt_or_launch(policy).unwrap_or_else(|why| self.failed(why)),
            ServerState::Launching(started) => self.await_lock_file(started),
            ServerState::Up(up) => self.tend(up, policy),
            down => down,
        };
        let observed = match &self.life {
            ServerState::Down { why } if !self.wanted => EngineObservation {
                state: EngineState::Stopped,
                detail: why.clone(),
                ..EngineObservation::default()
            },
            ServerState::Down { why } => EngineObservation {
                state: EngineState::Failed,
                detail: why.clone(),
                ..EngineObservation::default()
            },
            ServerState::Due | ServerState::Launching(_) => {
                EngineObservation { state: EngineState::Starting, ..EngineObservation::default() }
            }
            ServerState::Up(up) => up.observed(self.wanted),
        };
        EngineObservation { restarts: self.restarts, ..observed }
    }

    fn adopt_or_launch(&mut self, policy: &ClusterPolicy) -> Result<ServerState, String> {
        let data_dir = launch::data_dir(policy, &self.cluster.state_dir);
        let recorded =
            self.record.data_dir.as_deref().and_then(|dir| Postmaster::of(dir).ok().flatten());
        let running = match recorded.filter(launch::is_ours) {
            None => Postmaster::of(&data_dir).map_err(|why| why.to_string())?,
            ours => ours,
        };
        match running {
            Some(server) if launch::is_ours(&server) => {
                log::info!(
                    "{}",
                    self.cluster
                        .says(&format!("adopted the running engine, process {}", server.pid))
                );
                if self.record.signature.is_none_or(|known| known.pid != server.pid) {
                    self.sign(server.data_dir.clone(), server.process);
                }
                Ok(ServerState::Up(Up::new(server, None)))
            }
            Some(server) => Err(format!(
                "process {} already runs {} and numasteer did not launch it; use engine.mode: attach",
                server.pid,
                data_dir.display()
            )),
            None if !self.wanted => Ok(ServerState::Down { why: None }),
            None => {
                self.cluster.engine.with(|view| view.status.state = EngineState::Starting);
                let launch =
                    Launch::plan(policy, &self.cluster.state_dir).map_err(|why| why.to_string())?;
                let signature = self.record.signature;
                self.store(Record { data_dir: Some(data_dir), prewarmed: None, signature });
                launch
                    .start_after(signature)
                    .map(ServerState::Launching)
                    .map_err(|why| why.to_string())
            }
        }
    }

    fn sign(&mut self, data_dir: PathBuf, process: Process) {
        let signature = Some(Signature::of(process));
        self.store(Record { data_dir: Some(data_dir), signature, ..self.record.clone() });
    }

    fn await_lock_file(&mut self, started: Started) -> ServerState {
        let server =
            self.record.data_dir.as_deref().and_then(|dir| Postmaster::of(dir).ok().flatten());
        match server.filter(launch::is_ours) {
            Some(server) => {
                self.sign(server.data_dir.clone(), server.process);
                self.cluster.launched.set(Some(server.process));
                ServerState::Up(Up::new(server, Some(started)))
            }
            None if started.is_alive() => ServerState::Launching(started),
            None => self.failed(format!("PostgreSQL did not start: {}", started.last_words())),
        }
    }

    fn tend(&mut self, mut up: Box<Up>, policy: &Arc<ClusterPolicy>) -> ServerState {
        let Some(server) = refreshed(up.server.clone()) else { return self.ended(&up) };
        up.server = server;
        if !self.wanted {
            // A fast shutdown; asking again changes nothing.
            if let Err(why) = up.server.process.signal(Signal::SIGINT) {
                log::warn!("{why}");
            }
        } else if up.server.phase == Phase::Ready {
            let ready_for = up.ready_since.get_or_insert_with(Instant::now).elapsed();
            if ready_for >= STABLE {
                self.back_off = BackOff::default();
            }
            if !up.running
                && (self.cluster.prepared.get() == Some(up.server.process)
                    || ready_for >= PREPARING)
            {
                self.prewarm(&mut up, policy);
            }
        }
        if !up.pending_restart.as_ref().is_some_and(|(under, _)| Arc::ptr_eq(under, policy)) {
            let keys = match Launch::plan(policy, &self.cluster.state_dir) {
                Ok(launch) => launch.pending_restart(&up.server),
                Err(why) => vec![format!("engine (a restart would fail: {why})")],
            };
            up.pending_restart = Some((policy.clone(), keys));
        }
        ServerState::Up(up)
    }

    fn prewarm(&mut self, up: &mut Up, policy: &ClusterPolicy) {
        let process = up.server.process;
        match up.prewarming.take() {
            None if policy.engine.prewarm.is_empty() || self.record.prewarmed == Some(process) => {
                up.running = true
            }
            None => {
                // Only a superuser may define the function, so this is the owner, not `sql_user`.
                let (endpoint, databases) = (up.server.endpoint(), policy.engine.prewarm.clone());
                let load = move || prewarm::load(&endpoint, &databases, &|| process.is_alive());
                up.prewarming = Some(std::thread::spawn(load));
            }
            Some(loading) if !loading.is_finished() => up.prewarming = Some(loading),
            Some(loaded) => {
                (up.limitations, up.running) = (loaded.join().unwrap_or_default(), true)
            }
        }
        if up.running && self.record.prewarmed != Some(process) {
            self.store(Record {
                data_dir: Some(up.server.data_dir.clone()),
                prewarmed: Some(process),
                signature: self.record.signature,
            });
        }
    }

    fn ended(&mut self, up: &Up) -> ServerState {
        if !self.wanted {
            return ServerState::Down { why: None };
        }
        let last_words = up.started.as_ref().map(Started::last_words).unwrap_or_default();
        if up.ready_since.is_none() {
            return self.failed(format!("PostgreSQL did not start: {last_words}"));
        }
        // Somebody meant that, be it a person with pg_ctl or systemd at power-off.
        if launch::was_shut_down(&up.server) {
            self.wanted = false;
            return ServerState::Down {
                why: Some("it was shut down from outside; `engine start` starts it".into()),
            };
        }
        self.restarts += 1;
        self.failed(format!("PostgreSQL died. {last_words}").trim_end().into())
    }

    fn failed(&mut self, why: String) -> ServerState {
        self.back_off.fail(self.created.elapsed(), BACK_OFF);
        ServerState::Down { why: Some(why) }
    }

    /// A full disk must not keep the database down.
    fn store(&mut self, record: Record) {
        if let Err(why) =
            durable::store(&self.cluster.state_dir.join("engine.json"), RECORD_VERSION, &record)
        {
            log::warn!("{why}");
        }
        self.record = record;
    }
}

impl Up {
    fn new(server: Postmaster, started: Option<Started>) -> Box<Self> {
        Box::new(Self {
            server,
            started,
            ready_since: None,
            prewarming: None,
            running: false,
            limitations: Vec::new(),
            pending_restart: None,
        })
    }

    fn observed(&self, wanted: bool) -> EngineObservation {
        let seen = EngineObservation::of(self.server.clone());
        let state = match seen.state {
            _ if !wanted => EngineState::Stopping,
            EngineState::Running if self.prewarming.is_some() => EngineState::Prewarming,
            EngineState::Running if !self.running => EngineState::Starting,
            state => state,
        };
        let pending_restart =
            self.pending_restart.as_ref().map(|(_, keys)| keys.clone()).unwrap_or_default();
        EngineObservation { state, pending_restart, limitations: self.limitations.clone(), ..seen }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_record_of_format_1_opens() {
        let path = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/engine-v1.json");
        let record: Record = durable::load(path.as_ref(), RECORD_VERSION).unwrap().unwrap();
        let prewarmed = Some(Process { pid: 812.into(), start_ticks: 4096 });
        let data_dir = Some("/srv/pg/main".into());
        assert_eq!(record, Record { data_dir, prewarmed, signature: None });
    }
}
