//! The poolers of all nodes, kept in step with the policy and with the engine's rules.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use numasteer_model::layout::Layout;
use numasteer_model::policy::PoolerPolicy;
use numasteer_model::status::PoolerStatus;
use numasteer_model::topology::Topology;
use numasteer_model::{NodeId, Pid};
use postgres::error::SqlState;

use super::admission::Admission;
use super::config::Common;
use super::facts::{Facts, Stamp};
use super::files::{self, Readers};
use super::hba;
use super::instance::Instance;
use super::loaded_rules::{self, LoadedRules};
use super::program::PgBouncer;
use crate::sql::Endpoint;
use crate::{Error, Result};

/// How often the server is asked whether its roles or rules have changed.
const LOOK_EVERY: Duration = Duration::from_secs(2);

#[derive(Clone, Debug, PartialEq)]
pub struct PoolerContext {
    pub policy: PoolerPolicy,
    pub layout: Layout,
    pub topology: Topology,
    /// `None` while the engine is down: poolers that run go on, and none starts.
    pub engine: Option<Endpoint>,
    /// Whether each pooler is held on its node's CPUs.
    pub pinned: bool,
}

pub struct PoolerSet {
    dir: PathBuf,
    instances: BTreeMap<NodeId, Instance>,
    context: Option<PoolerContext>,
    next_look: Instant,
    /// What the files were written from; `None` while no pooler may start.
    written: Option<(Stamp, PgBouncer)>,
    /// The server's rules at the last look, if that succeeded.
    rules_before: Option<String>,
    /// What stands in the way of every pooler.
    obstacle: Option<String>,
    backends: BTreeMap<NodeId, Vec<Pid>>,
}

impl PoolerSet {
    /// Takes over the poolers that run from `state_dir`, and changes nothing.
    pub fn adopt(state_dir: &Path) -> Self {
        let dir = files::dir(state_dir);
        Self {
            instances: Instance::adopt_all(&dir),
            dir,
            context: None,
            next_look: Instant::now(),
            written: None,
            rules_before: None,
            obstacle: None,
            backends: BTreeMap::new(),
        }
    }

    /// One round of care; call it about once a second.
    pub fn tend(&mut self, context: &PoolerContext) {
        if self.context.as_ref() != Some(context) {
            self.take_on(context);
        }
        self.instances.values_mut().for_each(Instance::notice_death);
        let Some(engine) = &context.engine else {
            self.rules_before = None;
            self.backends.clear();
            self.obstacle = Some("the engine is not running".into());
            return;
        };
        if Instant::now() >= self.next_look {
            self.look(context, engine);
            self.next_look = Instant::now() + LOOK_EVERY;
        }
        for (index, pool) in context.layout.pools.iter().enumerate() {
            let Some(instance) = self.instances.get_mut(&pool.node) else { continue };
            let own = Endpoint { port: context.port(index), ..engine.clone() };
            if let Some((_, program)) = self.written.as_ref().filter(|_| instance.is_due_to_start())
            {
                instance.start(program, &own);
            }
            if instance.pid().is_none() {
                self.backends.remove(&pool.node);
                continue;
            }
            let pinned = instance.pin(context.pinned.then_some(&pool.cpus));
            instance.trouble = pinned.err().map(|error| error.to_string());
            self.backends.extend(instance.backends(&own).map(|pids| (pool.node, pids)));
        }
    }

    /// Stops every pooler and removes its files.
    pub fn remove(&mut self) -> Result<()> {
        self.instances.values_mut().for_each(Instance::stop);
        self.instances.clear();
        self.backends.clear();
        (self.context, self.written, self.rules_before) = (None, None, None);
        files::remove(&self.dir)
    }

    /// Leaves the poolers running, free to use any CPU.
    pub fn unpin(&self) -> Result<()> {
        self.instances.values().try_for_each(|instance| instance.pin(None))
    }

    pub fn statuses(&self) -> Vec<PoolerStatus> {
        let Some(context) = &self.context else { return vec![] };
        let status = |(index, (&node, instance)): (usize, (&NodeId, &Instance))| PoolerStatus {
            node,
            port: context.port(index),
            pid: instance.pid(),
            reason: self.obstacle.clone().or_else(|| instance.trouble.clone()),
            restarts: instance.restarts,
        };
        self.instances.iter().enumerate().map(status).collect()
    }

    /// The node of the pooler that each pooled backend serves.
    pub fn backends(&self) -> BTreeMap<Pid, NodeId> {
        let by_node = self.backends.iter();
        by_node.flat_map(|(&node, pids)| pids.iter().map(move |&pid| (pid, node))).collect()
    }

    fn take_on(&mut self, context: &PoolerContext) {
        let mut earlier = std::mem::take(&mut self.instances);
        for pool in &context.layout.pools {
            let kept = earlier.remove(&pool.node);
            let instance = kept.unwrap_or_else(|| Instance::new(&self.dir, pool.node));
            self.instances.insert(pool.node, instance);
        }
        earlier.values_mut().for_each(Instance::stop);
        self.backends.retain(|node, _| !earlier.contains_key(node));
        (self.context, self.written, self.next_look) =
            (Some(context.clone()), None, Instant::now());
    }

    fn look(&mut self, context: &PoolerContext, engine: &Endpoint) {
        let obstacle = match self.refresh(context, engine) {
            Ok(obstacle) => obstacle,
            Err(Error::Sql(error)) if !is_lasting(&error) => {
                Some(format!("the engine cannot be asked: {}", Error::Sql(error)))
            }
            Err(error) => {
                self.instances.values_mut().for_each(Instance::stop);
                Some(match error {
                    Error::Sql(_) => format!("poolers need an SQL superuser: {error}"),
                    _ => error.to_string(),
                })
            }
        };
        if obstacle.is_some() {
            (self.written, self.rules_before) = (None, None);
        }
        self.set_obstacle(obstacle);
    }

    /// Brings the files up to date. `Ok(Some(why))` means that only clients that are in stay.
    fn refresh(&mut self, context: &PoolerContext, engine: &Endpoint) -> Result<Option<String>> {
        context.check_ports(engine)?;
        let mut session = engine.connect_anywhere()?;
        let stamp = Stamp::read(&mut session)?;
        if self.written.as_ref().is_some_and(|(written, _)| *written == stamp) {
            return Ok(None);
        }
        files::create(&self.dir)?;
        let secret = Readers::Only(&engine.account);
        let before = self.rules_before.as_deref();
        let text = match loaded_rules::read(&mut session, &stamp, &self.dir, before)? {
            LoadedRules::Known(text) => text,
            LoadedRules::Unknown(why) if self.obstacle.as_ref() == Some(&why) => {
                return Ok(Some(why));
            }
            LoadedRules::Unknown(why) => {
                files::write(&self.dir.join(files::HBA), "", secret)?;
                self.instances.values().try_for_each(Instance::reload)?;
                return Ok(Some(why));
            }
        };
        let rules = hba::parse(&text)
            .map_err(|line| Error::Refused(format!("{} {line}", stamp.hba_file.display())))?;
        let facts = Facts::read(&mut session)?;
        drop(session);

        let program = PgBouncer::find(&engine.account)?;
        let admission = Admission::plan(&rules, &facts, &engine.account.name);
        let common = Common {
            facts: &facts,
            admission: &admission,
            engine,
            policy: &context.policy,
            dir: &self.dir,
            loaded_at: stamp.loaded_at,
            keeps_prepared_statements: program.keeps_prepared_statements(),
            poolers: self.instances.len(),
        };
        loaded_rules::keep(&self.dir, &stamp, &text)?;
        files::write(&self.dir.join(files::HBA), &admission.hba, secret)?;
        files::write(&self.dir.join(files::USERS), &admission.users, secret)?;
        for (index, instance) in self.instances.values_mut().enumerate() {
            instance.configure(&common.config(context.port(index), context.cores(index))?)?;
        }
        (self.written, self.rules_before) = (Some((stamp, program)), Some(text));
        Ok(None)
    }

    fn set_obstacle(&mut self, obstacle: Option<String>) {
        if let Some(why) = obstacle.as_ref().filter(|_| obstacle != self.obstacle) {
            log::warn!("poolers: {why}");
        }
        self.obstacle = obstacle;
    }
}

/// Whether the server has refused us, as opposed to being busy, full or on its way up or down.
fn is_lasting(error: &postgres::Error) -> bool {
    let refusals =
        [SqlState::INSUFFICIENT_PRIVILEGE, SqlState::INVALID_AUTHORIZATION_SPECIFICATION];
    error.code().is_some_and(|code| refusals.contains(code))
}

impl PoolerContext {
    fn port(&self, index: usize) -> u16 {
        self.policy.port.saturating_add(index as u16)
    }

    /// The physical cores of a pool.
    fn cores(&self, index: usize) -> usize {
        let pool = &self.layout.pools[index];
        self.topology.node(pool.node).map_or(pool.cpus.len(), |node| {
            node.cores.iter().filter(|core| !core.intersection(&pool.cpus).is_empty()).count()
        })
    }

    fn check_ports(&self, engine: &Endpoint) -> Result<()> {
        let first = usize::from(self.policy.port);
        let last = first + self.layout.pools.len().saturating_sub(1);
        let problem = match (first..=last).contains(&usize::from(engine.port)) {
            true => "include the engine's own",
            false if last > usize::from(u16::MAX) => "run past 65535",
            false => return Ok(()),
        };
        Err(Error::Refused(format!("pools.pooler.port: ports {first} to {last} {problem}")))
    }
}
