//! The poolers of all nodes, kept in step with the policy and with the engine's rules.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use numasteer_linux::Context;
use numasteer_model::layout::{Layout, Pool};
use numasteer_model::policy::PoolerPolicy;
use numasteer_model::poolers::PoolerStatus;
use numasteer_model::text::printable;
use numasteer_model::topology::Topology;
use numasteer_model::{NodeId, Pid};
use postgres::error::SqlState;

use super::admission::Admission;
use super::config::Common;
use super::facts::{self, Facts, Stamp};
use super::files::{self, Readers};
use super::hba::{Interface, Rules};
use super::instance::Instance;
use super::loaded_rules::LoadedRules;
use super::node::NodePooler;
use super::program::PgBouncer;
use crate::account::Account;
use crate::sql::{Endpoint, Session, Verbatim, listeners};
use crate::{Error, Result};

/// How often the server is asked whether its roles or rules have changed.
const LOOK_EVERY: Duration = Duration::from_secs(2);
/// A daemon that has just started needs a moment to find the engine.
const ABSENCE_BORNE: Duration = Duration::from_secs(5);
/// With no daemon, only a new server connection makes the engine check a role again.
const UNATTENDED_LIFETIME_SECONDS: u32 = 10;

#[derive(Clone, Debug, PartialEq)]
pub struct PoolerContext {
    pub policy: PoolerPolicy,
    pub layout: Layout,
    pub topology: Topology,
    /// `None` while the engine is down: poolers that run keep their clients, and none starts.
    pub engine: Option<Endpoint>,
    /// Whether each pooler is held on its node's CPUs.
    pub pinned: bool,
}

pub struct PoolerSet {
    dir: PathBuf,
    poolers: BTreeMap<NodeId, NodePooler>,
    context: Option<PoolerContext>,
    next_look: Instant,
    /// `None` while the files may be out of date, and so no pooler may start.
    written: Option<Written>,
    rules: Option<LoadedRules>,
    /// Whether `rules` held at the last look.
    are_rules_fresh: bool,
    unenforced: Vec<String>,
    engine_absent_since: Option<Instant>,
    /// What stands in the way of every pooler.
    obstacle: Option<String>,
    is_shut: bool,
}

/// What the files were written from.
struct Written {
    stamp: Stamp,
    interfaces: Vec<Interface>,
    program: PgBouncer,
}

impl PoolerSet {
    /// Takes over the poolers that run from `state_dir`, and changes nothing.
    pub fn adopt(state_dir: &Path) -> Self {
        let dir = files::dir(state_dir);
        Self {
            poolers: NodePooler::adopt_all(&dir),
            dir,
            context: None,
            next_look: Instant::now(),
            written: None,
            rules: None,
            are_rules_fresh: false,
            unenforced: Vec::new(),
            engine_absent_since: None,
            obstacle: None,
            is_shut: false,
        }
    }

    /// One round of care; call it about once a second.
    pub fn tend(&mut self, context: &PoolerContext) {
        if self.context.as_ref() != Some(context) {
            self.take_on(context);
        }
        let running = |set: &Self| set.poolers.values().filter_map(NodePooler::pid).count();
        let ran = running(self);
        self.instances().for_each(Instance::notice_death);
        if running(self) < ran {
            // It has no clients to lose now, so it can start with the right number of processes.
            (self.written, self.next_look) = (None, Instant::now());
        }
        let Some(engine) = &context.engine else {
            self.are_rules_fresh = false;
            self.poolers.values_mut().for_each(|pooler| pooler.backends.clear());
            self.obstacle = Some("the engine is not running".into());
            // It may come back with other rules.
            if self.engine_absent_since.get_or_insert_with(Instant::now).elapsed() > ABSENCE_BORNE {
                self.shut();
            }
            return;
        };
        self.engine_absent_since = None;
        if Instant::now() >= self.next_look {
            self.look(context, engine);
            self.next_look = Instant::now() + LOOK_EVERY;
        }
        let program = self.written.as_ref().map(|written| &written.program);
        for pool in &context.layout.pools {
            if let Some(pooler) = self.poolers.get_mut(&pool.node) {
                pooler.tend(program, &engine.account, context.pinned.then_some(&pool.cpus));
            }
        }
    }

    /// Sizes each pooler by its load; call it after each [`tend`](Self::tend). Returns the server
    /// connections that each has for one database, unless the policy gives that.
    pub fn follow_knee(&mut self, is_paused: bool) -> BTreeMap<NodeId, u32> {
        let pools = self.context.iter().flat_map(|context| &context.layout.pools);
        let size = |pool: &Pool| {
            let instances = self.poolers.get_mut(&pool.node)?.instances.iter_mut();
            let sizes: Vec<_> =
                instances.map(|it| it.size_for((!is_paused).then_some(&pool.cpus))).collect();
            Some((pool.node, sizes.into_iter().sum::<Option<u32>>()?))
        };
        pools.filter_map(size).collect()
    }

    /// Stops every pooler and removes its files.
    pub fn remove(&mut self) -> Result<()> {
        self.poolers.values_mut().for_each(NodePooler::stop);
        self.poolers.clear();
        self.unenforced.clear();
        (self.context, self.written, self.rules) = (None, None, None);
        files::remove(&self.dir)
    }

    /// Leaves the poolers running, free to use any CPU.
    pub fn unpin(&self) -> Result<()> {
        self.poolers.values().flat_map(|it| &it.instances).try_for_each(|it| it.pin(None))
    }

    /// Unpins the poolers, and has the engine check their roles often until a daemon is back.
    pub fn leave(&mut self) -> Result<()> {
        let unpinned = self.unpin();
        self.written = None;
        let shorten = |it: &mut Instance| {
            it.set("server_lifetime", UNATTENDED_LIFETIME_SECONDS).and_then(|()| it.restore_size())
        };
        self.instances().map(shorten).fold(unpinned, Result::and)
    }

    pub fn statuses(&self) -> Vec<PoolerStatus> {
        let Some(context) = &self.context else { return vec![] };
        let status = |(index, (&node, pooler)): (usize, (&NodeId, &NodePooler))| {
            let is_shut = self.is_shut && pooler.pid().is_some();
            let effect = if is_shut { "no new client is let in: " } else { "" };
            let obstacle = self.obstacle.as_ref().map(|why| format!("{effect}{why}"));
            PoolerStatus {
                node,
                port: context.port(index),
                pid: pooler.pid(),
                reason: obstacle.or_else(|| pooler.trouble()),
                restarts: pooler.instances.iter().map(|instance| instance.restarts).sum(),
            }
        };
        self.poolers.iter().enumerate().map(status).collect()
    }

    /// The lines of pg_hba.conf whose clients are refused because PgBouncer cannot enforce them.
    pub fn unenforced(&self) -> &[String] {
        &self.unenforced
    }

    /// The node of the pooler that each pooled backend serves.
    pub fn backends(&self) -> BTreeMap<Pid, NodeId> {
        let by_node = self.poolers.iter();
        by_node.flat_map(|(&node, it)| it.backends.iter().map(move |&pid| (pid, node))).collect()
    }

    fn instances(&mut self) -> impl Iterator<Item = &mut Instance> {
        self.poolers.values_mut().flat_map(|pooler| &mut pooler.instances)
    }

    fn take_on(&mut self, context: &PoolerContext) {
        let mut earlier = std::mem::take(&mut self.poolers);
        for pool in &context.layout.pools {
            let kept = earlier.remove(&pool.node);
            let pooler = kept.unwrap_or_else(|| NodePooler::new(&self.dir, pool.node));
            self.poolers.insert(pool.node, pooler);
        }
        earlier.values_mut().for_each(NodePooler::stop);
        (self.context, self.written, self.next_look) =
            (Some(context.clone()), None, Instant::now());
    }

    fn look(&mut self, context: &PoolerContext, engine: &Endpoint) {
        // Whether the policy is at fault, so that waiting cannot help.
        let failure = match context.check_ports(engine).map(|()| self.refresh(context, engine)) {
            Ok(Ok(())) => None,
            Err(error) => Some((error.to_string(), true)),
            Ok(Err(error)) if error.sql_state() == Some(&SqlState::INSUFFICIENT_PRIVILEGE) => {
                Some((format!("poolers need an SQL superuser: {error}"), true))
            }
            Ok(Err(error @ Error::Sql(_))) => Some((cannot_ask(error).to_string(), false)),
            Ok(Err(error)) => Some((error.to_string(), false)),
        };
        self.are_rules_fresh = failure.is_none();
        if let Some((why, is_policy_wrong)) = &failure {
            if self.obstacle.as_ref() != Some(why) {
                log::warn!("poolers: {}", printable(why));
            }
            self.written = None;
            self.shut();
            if *is_policy_wrong {
                self.poolers.values_mut().for_each(NodePooler::stop);
            }
        }
        self.obstacle = failure.map(|(why, _)| why);
    }

    /// Lets no new client in until the files are next brought up to date. Those who are in stay.
    fn shut(&mut self) {
        if std::mem::replace(&mut self.is_shut, true)
            || self.instances().all(|it| it.pid().is_none())
        {
            return;
        }
        let path = self.dir.join(files::HBA);
        let owner = fs::metadata(&path).at(&path).map_err(Error::from);
        let emptied = (owner.and_then(|about| Account::with_uid(about.uid().into())))
            .and_then(|owner| files::write(&path, b"", Readers::Only(&owner)));
        for instance in self.instances() {
            let shut = if emptied.is_ok() {
                instance.reload()
            } else {
                instance.set("max_client_conn", 0)
            };
            if let Err(error) = shut {
                log::error!("a pooler cannot be closed to new clients, so it is stopped: {error}");
                instance.stop();
            }
        }
    }

    /// Brings the files up to date.
    fn refresh(&mut self, context: &PoolerContext, engine: &Endpoint) -> Result<()> {
        let Session { mut client, server, .. } = engine.ask(None).map_err(cannot_ask)?;
        let mut view = Verbatim::begin(&mut client)?;
        let stamp = Stamp::read(&mut view)?;
        if let (Some(written), Some(rules)) = (&self.written, &self.rules)
            && written.stamp == stamp
            && written.interfaces == facts::interfaces_for(&rules.text)?
        {
            return Ok(());
        }
        // Its rules are about the clients of that network, and a pooler would open it to ours.
        let server = server.filter(|&pid| listeners::shares_our_network(pid)).ok_or_else(|| {
            Error::Refused("the server has a network of its own, where no pooler can run".into())
        })?;
        files::create(&self.dir)?;
        let (last, is_fresh) = (self.rules.as_ref(), self.are_rules_fresh);
        let loaded = LoadedRules::read(&mut view, server, &stamp, &self.dir, last, is_fresh)?;
        let loaded = self.rules.insert(loaded);
        let facts = Facts::read(&mut view, &loaded.text)?;
        drop(view);
        drop(client);
        if let Err(error) = loaded.keep(&self.dir) {
            log::warn!("poolers: {error}");
        }
        let Rules { rules, unenforced } = Rules::parse(&loaded.text, &facts);
        self.unenforced = unenforced;

        let has_socket = engine.named_process().is_none();
        if !has_socket && facts.tcp_address().is_none() {
            return Err(Error::Refused(
                "the server has no socket or address that PgBouncer can reach".into(),
            ));
        }
        let program = PgBouncer::find(&engine.account)?;
        let admission = Admission::plan(&rules, &facts, &engine.account.name, has_socket);
        let common = Common {
            facts: &facts,
            admission: &admission,
            engine,
            policy: &context.policy,
            dir: &self.dir,
            loaded_at: stamp.loaded_at,
            keeps_prepared_statements: program.keeps_prepared_statements(),
            poolers: self.poolers.len(),
        };
        let secret = Readers::Only(&engine.account);
        files::write(&self.dir.join(files::USERS), &admission.users, secret)?;
        self.is_shut = false;
        files::write(&self.dir.join(files::HBA), &admission.hba, secret)?;
        for (index, pooler) in self.poolers.values_mut().enumerate() {
            pooler.configure(&common, context.port(index), context.cores(index))?;
        }
        self.written = Some(Written { stamp, interfaces: facts.interfaces, program });
        Ok(())
    }
}

fn cannot_ask(error: Error) -> Error {
    Error::Refused(format!("the engine cannot be asked: {error}"))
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
