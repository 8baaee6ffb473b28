//! What the other workers get of a cluster's activity.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::mpsc::{self, Receiver, SyncSender, TrySendError};
use std::sync::{Arc, Mutex};

use numasteer_model::Pid;
use numasteer_model::activity::{Sample, Session, Source};
use numasteer_model::classes::Catalog;
use numasteer_postgres::activity::Watcher;

use crate::threads::{Shared, lock};

/// Samples that wait for one subscriber. It misses those that come while this many do.
const QUEUE: usize = 64;
const NOT_YET: &str = "the server has yet to answer";

/// Each error says why the activity is unavailable. Only [`Self::glance`] may wait for the server.
pub struct Feed {
    watcher: Mutex<Option<Watcher>>,
    /// What glances have found since the last sample, which the next one reports.
    unreported: Shared<Changes>,
    latest: Shared<Result<Arc<Sample>, String>>,
    sessions: Shared<BTreeMap<Pid, Session>>,
    /// Whether the last attempt to bring them up to date succeeded.
    are_sessions_current: Shared<bool>,
    turnover: Shared<u64>,
    catalog: Shared<Option<Arc<Catalog>>>,
    subscribers: Shared<Vec<SyncSender<Arc<Sample>>>>,
}

#[derive(Default)]
struct Changes {
    stirred: BTreeSet<Pid>,
    altered: BTreeSet<Pid>,
    ended: BTreeSet<Pid>,
    follows_crash: bool,
}

impl Default for Feed {
    fn default() -> Self {
        Self {
            watcher: Mutex::default(),
            unreported: Shared::default(),
            latest: Shared::new(Err(NOT_YET.into())),
            sessions: Shared::default(),
            are_sessions_current: Shared::default(),
            turnover: Shared::default(),
            catalog: Shared::default(),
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

    /// One process, idle or not: from the segment as it is now, and by SQL as of the last sample.
    pub fn session(&self, pid: Pid) -> Result<Option<Session>, String> {
        let last = self.with_sessions(|sessions| sessions.get(&pid).cloned())?;
        if self.latest()?.source == Source::Sql {
            return Ok(last);
        }
        if last.is_none() {
            self.glance()?;
        }
        let now = self.with_watcher(|watcher| watcher.read_one(pid).ok());
        Ok(now.flatten().unwrap_or(last))
    }

    /// A sample out of turn, which covers no time and goes to nobody else.
    pub fn glance(&self) -> Result<Sample, String> {
        let sample = self.with_watcher(|watcher| {
            let reading = watcher.read().map_err(|why| why.to_string());
            let reading = reading.inspect_err(|_| self.are_sessions_current.set(false))?;
            let come_or_gone = self.sessions.with(|sessions| {
                let new = reading.changed.iter().filter(|it| !sessions.contains_key(&it.pid));
                let count = new.count() + reading.sample.ended.len();
                reading.apply_to(sessions);
                count as u64
            });
            self.turnover.with(|turnover| *turnover += come_or_gone);
            self.are_sessions_current.set(true);
            self.catalog.set(Some(watcher.catalog().clone()));
            self.unreported.with(|changes| {
                changes.stirred.extend(&reading.sample.stirred);
                changes.altered.extend(&reading.sample.altered);
                changes.ended.extend(&reading.sample.ended);
                changes.follows_crash |= reading.sample.follows_crash;
            });
            watcher.why_only_names().map_or(Ok(reading.sample), |why| Err(why.into()))
        });
        sample.unwrap_or_else(|| Err(NOT_YET.into()))
    }

    /// Every process at the last sample, idle ones too. Sampling waits for `read`.
    pub fn with_sessions<R>(
        &self,
        read: impl FnOnce(&BTreeMap<Pid, Session>) -> R,
    ) -> Result<R, String> {
        self.latest()?;
        Ok(self.sessions.with(|sessions| read(sessions)))
    }

    /// The same for one who needs only their names, which a server has without `track_activities` too.
    pub fn with_names<R>(&self, read: impl FnOnce(Option<&BTreeMap<Pid, Session>>) -> R) -> R {
        let are_current = self.are_sessions_current.get();
        self.sessions.with(|sessions| read(are_current.then_some(&*sessions)))
    }

    /// How many processes have come or gone so far, without the sessions through which we watch.
    pub fn turnover(&self) -> u64 {
        self.turnover.get()
    }

    /// The server's databases and roles, once it has been asked.
    pub fn catalog(&self) -> Option<Arc<Catalog>> {
        self.catalog.get()
    }
}

/// For the worker that takes the samples.
impl Feed {
    pub(super) fn set_watcher(&self, watcher: Option<Watcher>) {
        self.set_unavailable(NOT_YET.into());
        let mut held = lock(&self.watcher);
        *held = watcher;
        self.unreported.set(Changes::default());
        self.sessions.set(BTreeMap::new());
        self.are_sessions_current.set(false);
        self.catalog.set(None);
    }

    pub(super) fn with_watcher<R>(&self, work: impl FnOnce(&mut Watcher) -> R) -> Option<R> {
        lock(&self.watcher).as_mut().map(work)
    }

    pub(super) fn next_sample(&self) -> Result<Sample, String> {
        let sample = self.glance()?;
        let Changes { stirred, altered, ended, follows_crash } =
            self.unreported.with(std::mem::take);
        let [stirred, altered, ended] = [stirred, altered, ended].map(Vec::from_iter);
        Ok(Sample { stirred, altered, ended, follows_crash, ..sample })
    }

    /// The helpers of an idle server wake now and then too, so they do not count.
    pub(super) fn has_work(&self, sample: &Sample) -> bool {
        let is_work = |session: &Session| !session.kind.is_helper();
        sample.sessions.iter().any(is_work)
            || (self.sessions)
                .with(|all| sample.stirred.iter().any(|pid| all.get(pid).is_none_or(is_work)))
    }

    pub(super) fn publish(&self, sample: Sample) {
        let sample = Arc::new(sample);
        self.latest.set(Ok(sample.clone()));
        let listens = |subscriber: &SyncSender<_>| {
            !matches!(subscriber.try_send(sample.clone()), Err(TrySendError::Disconnected(_)))
        };
        // Sending may wake a thread, so the list is not locked meanwhile.
        let mut subscribers = self.subscribers.with(std::mem::take);
        subscribers.retain(listens);
        self.subscribers.with(|all| all.append(&mut subscribers));
    }

    pub(super) fn set_unavailable(&self, why: String) {
        self.latest.set(Err(why));
    }
}
