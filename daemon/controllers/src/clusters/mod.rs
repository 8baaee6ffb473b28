//! The clusters of the running policy. Each has threads of its own, so one that hangs delays no other.

pub mod cluster;
mod decisions;
pub mod engine;
pub mod known_names;
pub mod report;
mod search;

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use numasteer_linux::tuning::{Root, topology};
use numasteer_model::analysis::throughput::Readers;
use numasteer_model::packets::{SteeringRequest, SteeringState};
use numasteer_model::placement::SharedBudget;
use numasteer_model::policy::Policy;
use numasteer_model::status::Status;
use numasteer_model::topology::Topology;
use numasteer_model::{ClusterName, Pid};
use numasteer_postgres::lineup::{self, Known, Member, Presence};
use numasteer_postgres::vouch;
use serde::{Deserialize, Serialize};

use self::cluster::Cluster;
use self::engine::{Engine, Wake};
use self::search::Search;
use crate::placement::recorder::Recorder;
use crate::threads::{self, Shared, lock};

pub const ROLLED_BACK: &str = "rolled back until `numasteerctl reload` or `apply`";

const SEARCH_EVERY: Duration = Duration::from_secs(5);
/// How long a change waits for a thread that may be busy launching, or stuck on a directory.
const PATIENCE: Duration = Duration::from_secs(2);

pub struct Clusters {
    pub state_dir: PathBuf,
    pub pause: Shared<Pause>,
    pub switches: Shared<Switches>,
    /// What the host's workers have published.
    pub status: Shared<Status>,
    /// For `numasteerctl record`.
    pub observations: Shared<Recorder>,
    /// For all that copies pages, on the clock of [`Self::uptime`].
    pub budget: Shared<SharedBudget>,
    /// What placement wants of the network cards, and what has come of it.
    pub packet_request: Shared<Option<SteeringRequest>>,
    pub packet_steering: Shared<SteeringState>,
    readers: Shared<Readers>,
    started: Instant,
    topology: Shared<Option<Arc<Topology>>>,
    claims: Shared<BTreeMap<Pid, Weak<Claim>>>,
    policy: Shared<Arc<Policy>>,
    known: Shared<Known>,
    engines: Shared<Vec<Engine>>,
    lining_up: Mutex<()>,
    searches: Sender<Sender<()>>,
    wake: Wake,
}

/// A cluster's right to a server that two clusters name. It ends with the last copy.
pub struct Claim(Arc<Cluster>);

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Pause {
    pub paused: bool,
    /// The clusters of which the opposite holds.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub except: BTreeSet<ClusterName>,
}

/// What decides whether anything may be changed, beside the policy and the pause.
#[derive(Clone, Copy, Default)]
pub struct Switches {
    /// `--no-host`, which covers other units.
    pub has_no_host: bool,
    /// From `rollback` until `reload` or `apply`. It frees all that a pause does.
    pub is_rolled_back: bool,
    /// A comparison measures its policies in full, also after a rollback.
    pub is_on_trial: bool,
}

impl Pause {
    pub fn holds_for(&self, cluster: &ClusterName) -> bool {
        self.paused != self.except.contains(cluster)
    }

    /// Without a cluster it is for all, those that come later too.
    pub fn set(&mut self, cluster: Option<&ClusterName>, paused: bool) {
        match cluster {
            None => *self = Self { paused, ..Self::default() },
            Some(cluster) if paused == self.paused => drop(self.except.remove(cluster)),
            Some(cluster) => drop(self.except.insert(cluster.clone())),
        }
    }
}

impl Clusters {
    pub fn start(
        state_dir: &Path,
        policy: Policy,
        pause: Pause,
        switches: Switches,
        wake: Wake,
    ) -> Arc<Self> {
        let (searches, asked) = mpsc::channel();
        let clusters = Arc::new(Self {
            state_dir: state_dir.into(),
            pause: Shared::new(pause),
            switches: Shared::new(switches),
            status: Shared::default(),
            observations: Shared::default(),
            budget: Shared::default(),
            packet_request: Shared::default(),
            packet_steering: Shared::default(),
            readers: Shared::default(),
            started: Instant::now(),
            topology: Shared::default(),
            claims: Shared::default(),
            policy: Shared::default(),
            known: Shared::default(),
            engines: Shared::default(),
            lining_up: Mutex::default(),
            searches,
            wake,
        });
        let (its, search) = (Arc::downgrade(&clusters), Search::new(state_dir));
        threads::spawn("search", move || keep_searching(&its, search, &asked));
        clusters.set_policy(policy);
        clusters
    }

    pub fn uptime(&self) -> Duration {
        self.started.elapsed()
    }

    /// Somebody has asked for the status or the metrics.
    pub fn note_reader(&self) {
        let now = self.uptime();
        self.readers.with(|readers| readers.note(now));
    }

    pub fn is_status_read(&self) -> bool {
        self.readers.get().are_expected(self.uptime())
    }

    pub fn policy(&self) -> Arc<Policy> {
        self.policy.get()
    }

    /// Why the operator wants nothing held of a cluster, or without one of the host. Every
    /// controller asks here, so that `pause` and `rollback` free the same things.
    pub fn why_suspended(&self, cluster: Option<&ClusterName>) -> Option<&'static str> {
        let switches = self.switches.get();
        if self.pause.with(|pause| cluster.map_or(pause.paused, |name| pause.holds_for(name))) {
            Some("paused")
        } else {
            (switches.is_rolled_back && !switches.is_on_trial).then_some(ROLLED_BACK)
        }
    }

    /// Hold it for as long as anything of ours is on the server, so that the next cluster to take
    /// it on finds its original values.
    pub fn claim(&self, cluster: &Arc<Cluster>, server: Pid) -> Result<Arc<Claim>, String> {
        self.claims.with(|claims| {
            claims.retain(|_, claim| claim.strong_count() > 0);
            let held = claims.get(&server).and_then(Weak::upgrade);
            let claim = held.unwrap_or_else(|| Arc::new(Claim(cluster.clone())));
            if !Arc::ptr_eq(&claim.0, cluster) {
                return Err(format!("its server is that of the cluster {}", claim.0.name));
            }
            claims.insert(server, Arc::downgrade(&claim));
            Ok(claim)
        })
    }

    pub fn topology(&self) -> numasteer_linux::Result<Arc<Topology>> {
        let read = || Ok(topology::read(&Root::live())?.without_our_limits().into());
        self.topology.get().map_or_else(read, Ok)
    }

    /// For whoever finds that CPUs have come or gone.
    pub fn set_topology(&self, topology: Arc<Topology>) {
        self.topology.set(Some(topology));
        (self.wake)(None);
    }

    /// In the policy's order, or under `clusters: all` by name.
    pub fn all(&self) -> Vec<Engine> {
        self.engines.get()
    }

    pub fn count(&self) -> usize {
        self.engines.with(|engines| engines.len())
    }

    /// A `status` right after this shows the clusters, and the restarts that they need.
    pub fn set_policy(&self, policy: Policy) {
        if lineup::needs_search(&policy) {
            let (done, searched) = mpsc::channel();
            let _ = self.searches.send(done);
            let _ = searched.recv_timeout(PATIENCE);
        }
        self.policy.set(Arc::new(policy));
        self.line_up();
        let looks: Vec<_> = self.all().iter().map(Engine::look_now).collect();
        let deadline = Instant::now() + PATIENCE;
        for looked in looks {
            let _ = looked.recv_timeout(deadline.saturating_duration_since(Instant::now()));
        }
    }

    fn line_up(&self) {
        let _turn = lock(&self.lining_up);
        let (policies, mut earlier) = (self.policy(), self.all());
        let mut engines = Vec::new();
        for member in lineup::members(&policies, &self.known.get(), &self.state_dir) {
            let Member { name, policy, state_dir, presence, .. } = member;
            if presence == Presence::Gone {
                continue;
            }
            let known = earlier.iter().position(|engine| engine.cluster.name == name);
            let known = known.map(|at| earlier.swap_remove(at));
            let cluster = known.as_ref().map_or_else(
                || Arc::new(Cluster::new(name.clone(), state_dir, policy.clone())),
                |engine| engine.cluster.clone(),
            );
            if *cluster.policy.get() != policy {
                cluster.policy.set(Arc::new(policy));
            }
            cluster.presence.set(presence);
            cluster.is_named.set(policies.of(&name).is_some_and(vouch::by_policy));
            cluster.label.set(policies.has_clusters.then_some(name));
            engines.push(known.unwrap_or_else(|| {
                create(&cluster.state_dir)
                    .unwrap_or_else(|why| log::warn!("{}", cluster.says(&why.to_string())));
                Engine::supervise(cluster, self.wake.clone())
            }));
        }
        for Engine { cluster, .. } in &engines {
            let named = cluster.policy.get().engine.standby_of.clone();
            let primary = engines.iter().find(|it| Some(&it.cluster.name) == named.as_ref());
            cluster.primary.set(primary.map(|it| Arc::downgrade(&it.cluster)).unwrap_or_default());
        }
        self.engines.set(engines);
        earlier.iter().for_each(Engine::dismiss);
    }
}

/// Whatever our umask, a private cluster's user has to get through.
fn create(dir: &Path) -> std::io::Result<()> {
    if !dir.exists() {
        dir.parent().map_or(Ok(()), create)?;
        fs::create_dir(dir)?;
        fs::set_permissions(dir, Permissions::from_mode(0o755))?;
    }
    Ok(())
}

fn keep_searching(clusters: &Weak<Clusters>, mut search: Search, asked: &Receiver<Sender<()>>) {
    loop {
        let asker = match asked.recv_timeout(SEARCH_EVERY) {
            Err(RecvTimeoutError::Disconnected) => return,
            received => received.ok(),
        };
        let Some(clusters) = clusters.upgrade() else { return };
        if asker.is_some() || lineup::needs_search(&clusters.policy()) {
            search.look(&clusters.state_dir);
            clusters.known.set(search.known.clone());
            match asker {
                Some(asker) => drop(asker.send(())),
                None => clusters.line_up(),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_cluster_is_paused_or_resumed_without_the_others() {
        let ([a, b], mut pause) = (["a", "b"].map(ClusterName::like), Pause::default());
        let mut after = |cluster, paused| {
            pause.set(cluster, paused);
            [&a, &b].map(|cluster| pause.holds_for(cluster))
        };
        assert_eq!(after(Some(&a), true), [true, false]);
        assert_eq!(after(None, true), [true, true]);
        assert_eq!(after(Some(&b), false), [true, false]);
        assert_eq!(after(None, false), [false, false]);
    }
}
