//! Samples what busy sessions wait for.

use std::time::{Duration, Instant};

use anyhow::{Context, bail};
use numasteer_linux::steering::process;
use numasteer_linux::tuning::{Root, topology};
use numasteer_model::activity::{Kind, Session};
use numasteer_model::analysis::waits::{Sighting, WaitProfile};
use numasteer_model::topology::Topology;
use numasteer_model::{NodeId, Pid};
use numasteer_postgres::activity::{Caller, Watcher};

use super::target::Target;
use crate::failure::BadInput;

pub struct WaitSampler {
    watcher: Watcher,
    database: Option<String>,
    topology: Topology,
    interval: Duration,
    due: Instant,
}

impl WaitSampler {
    pub fn open(
        target: &Target,
        database: Option<&str>,
        interval: Duration,
    ) -> anyhow::Result<Self> {
        let watcher = Watcher::open(target.endpoint.clone(), target.server.pid, Caller::Command)
            .with_context(|| target.connecting())?;
        if let Some(name) = database.filter(|name| !watcher.catalog().databases.contains(*name)) {
            bail!(BadInput(format!("there is no database {name:?}")));
        }
        Ok(Self {
            watcher,
            database: database.map(String::from),
            topology: topology::read(&Root::live())?,
            interval,
            due: Instant::now(),
        })
    }

    /// A session that idles inside a transaction counts: it holds its locks meanwhile.
    pub fn sample_if_due(&mut self, profile: &mut WaitProfile) -> anyhow::Result<()> {
        if Instant::now() < self.due {
            return Ok(());
        }
        self.due = Instant::now() + self.interval;
        let sessions = self.watcher.read()?.sample.sessions;
        let is_meant = |session: &Session| {
            matches!(session.kind, Kind::Client | Kind::ParallelWorker)
                && (self.database.is_none()
                    || self.database.as_deref() == session.identity.database.as_deref())
        };
        profile.add_sample(sessions.into_iter().filter(is_meant).map(|session| Sighting {
            wait: session.wait.map(|wait| (wait.kind.name().into(), wait.event.into())),
            node: self.node_of(session.pid),
        }));
        Ok(())
    }

    fn node_of(&self, backend: Pid) -> Option<NodeId> {
        match &self.topology.nodes[..] {
            [only] => Some(only.id),
            _ => self.topology.node_of(process::stat(backend).ok()?.last_cpu),
        }
    }
}
