//! Looks at `pg_stat_activity`.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::bail;
use numasteer_linux::steering::{container, process};
use numasteer_linux::tuning::{Root, topology};
use numasteer_model::analysis::waits::{Sighting, WaitProfile};
use numasteer_model::topology::Topology;
use numasteer_model::{NodeId, Pid};
use postgres::{Client, Statement};

use super::target::Target;

/// A session that idles inside a transaction counts: it holds its locks meanwhile.
const BUSY_SESSIONS: &str = "
    SELECT pid, wait_event_type, wait_event FROM pg_stat_activity
     WHERE state <> 'idle' AND pid <> pg_backend_pid()
       AND backend_type IN ('client backend', 'parallel worker')
       AND ($1::text IS NULL OR datname = $1)";

pub struct WaitSampler {
    session: Client,
    query: Statement,
    database: Option<String>,
    topology: Topology,
    /// Set where the server's pids are those of another namespace.
    nested_postmaster: Option<Pid>,
    interval: Duration,
    due: Instant,
}

impl WaitSampler {
    pub fn open(
        target: &Target,
        database: Option<&str>,
        interval: Duration,
    ) -> anyhow::Result<Self> {
        let mut session = target.session()?;
        // Blocked for long, it would also keep Ctrl-C waiting.
        session.batch_execute("SET statement_timeout = '1min'")?;
        let query = session.prepare(BUSY_SESSIONS)?;
        let topology = topology::read(&Root::live())?;
        let database = database.map(String::from);
        let is_nested = |pid: &Pid| container::names(*pid).is_ok_and(|names| names.is_nested);
        let nested_postmaster = Some(target.server.pid).filter(is_nested);
        Ok(Self {
            session,
            query,
            database,
            topology,
            nested_postmaster,
            interval,
            due: Instant::now(),
        })
    }

    /// Without this privilege the server hides other roles' waits, and they would seem idle.
    pub fn require_full_view(&mut self) -> anyhow::Result<()> {
        let allowed = "SELECT pg_has_role('pg_read_all_stats', 'USAGE'),
                              $1::text IS NULL OR EXISTS (SELECT FROM pg_database WHERE datname = $1)";
        let row = self.session.query_one(allowed, &[&self.database])?;
        if !row.try_get::<_, bool>(0)? {
            bail!("this role cannot see other sessions' waits: grant it pg_read_all_stats");
        }
        if let (false, Some(name)) = (row.try_get(1)?, &self.database) {
            bail!(crate::failure::BadInput(format!("there is no database {name:?}")));
        }
        Ok(())
    }

    pub fn sample_if_due(&mut self, profile: &mut WaitProfile) -> anyhow::Result<()> {
        if Instant::now() < self.due {
            return Ok(());
        }
        self.due = Instant::now() + self.interval;
        let mut sightings = Vec::new();
        let ours = self.nested_postmaster.map(children_by_own_pid);
        for row in self.session.query(&self.query, &[&self.database])? {
            let (kind, event): (Option<String>, Option<String>) =
                (row.try_get(1)?, row.try_get(2)?);
            let pid = Pid(row.try_get::<_, i32>(0)? as u32);
            let node =
                self.node_of(ours.as_ref().map_or(Some(pid), |ours| ours.get(&pid).copied()));
            sightings.push(Sighting { wait: kind.zip(event), node });
        }
        profile.add_sample(sightings);
        Ok(())
    }

    fn node_of(&self, backend: Option<Pid>) -> Option<NodeId> {
        match &self.topology.nodes[..] {
            [only] => Some(only.id),
            _ => self.topology.node_of(process::stat(backend?).ok()?.last_cpu),
        }
    }
}

fn children_by_own_pid(postmaster: Pid) -> BTreeMap<Pid, Pid> {
    let children = process::children(postmaster).unwrap_or_default().into_iter();
    children.filter_map(|pid| Some((container::names(pid).ok()?.own_pid, pid))).collect()
}
