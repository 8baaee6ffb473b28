//! What the other workers get of a cluster's activity. No call here waits for the server.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::time::Instant;

use numasteer_model::Pid;
use numasteer_model::activity::{Counters, Sample, Session};
use numasteer_model::classes::Catalog;

use crate::threads::Shared;

/// Samples that wait for one subscriber. It misses those that come while this many do.
const QUEUE: usize = 64;

/// Each error says why the activity is unavailable.
pub struct Feed {
    latest: Shared<Result<Arc<Sample>, String>>,
    sessions: Shared<BTreeMap<Pid, Session>>,
    catalog: Shared<Option<Arc<Catalog>>>,
    counters: Shared<Option<Counters>>,
    counters_wanted_at: Shared<Option<Instant>>,
    subscribers: Shared<Vec<SyncSender<Arc<Sample>>>>,
}

impl Default for Feed {
    fn default() -> Self {
        Self {
            latest: Shared::new(Err("the daemon has only just started".into())),
            sessions: Shared::default(),
            catalog: Shared::default(),
            counters: Shared::default(),
            counters_wanted_at: Shared::default(),
            subscribers: Shared::default(),
        }
    }
}

impl Feed {
    /// Every sample from now on, whichever server the cluster has.
    pub fn subscribe(&self) -> Receiver<Arc<Sample>> {
        let (sender, receiver) = mpsc::sync_channel(QUEUE);
        self.subscribers.with(|all| all.push(sender));
        receiver
    }

    pub fn latest(&self) -> Result<Arc<Sample>, String> {
        self.latest.get()
    }

    /// One process, idle or not. It is `None` if it has ended, or is younger than the last sample.
    pub fn session(&self, pid: Pid) -> Result<Option<Session>, String> {
        self.with_sessions(|sessions| sessions.get(&pid).cloned())
    }

    /// Every process at the last sample, idle ones too. Sampling waits for `read`.
    pub fn with_sessions<R>(
        &self,
        read: impl FnOnce(&BTreeMap<Pid, Session>) -> R,
    ) -> Result<R, String> {
        self.latest()?;
        Ok(self.sessions.with(|sessions| read(sessions)))
    }

    /// The server's databases and roles, once it has been asked.
    pub fn catalog(&self) -> Option<Arc<Catalog>> {
        self.catalog.get()
    }

    /// The last reading. They take SQL, so they are renewed only while somebody calls this, the
    /// server is busy, and it has slots to spare.
    pub fn counters(&self) -> Option<Counters> {
        self.counters_wanted_at.set(Some(Instant::now()));
        self.counters.get()
    }
}
