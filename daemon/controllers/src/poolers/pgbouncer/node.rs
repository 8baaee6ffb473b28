//! One node's pooler: the PgBouncer processes that share its port.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use numasteer_model::{NodeId, Pid};
use numasteer_postgres::Result;
use numasteer_postgres::account::Account;

use super::config::{Common, Seat};
use super::instance::Instance;
use super::program::PgBouncer;
use super::sharing;

pub struct NodePooler {
    node: NodeId,
    dir: PathBuf,
    /// Never empty.
    pub instances: Vec<Instance>,
    /// The processes among which the kernel was last told to choose.
    shared_among: Vec<Pid>,
    pub backends: Vec<Pid>,
    /// Why it does not run as it should.
    trouble: Option<String>,
}

impl NodePooler {
    pub fn new(dir: &Path, node: NodeId) -> Self {
        let instances = vec![Instance::new(dir, node, 0)];
        Self {
            node,
            dir: dir.into(),
            instances,
            shared_among: vec![],
            backends: vec![],
            trouble: None,
        }
    }

    pub fn adopt_all(dir: &Path) -> BTreeMap<NodeId, Self> {
        let mut poolers = BTreeMap::new();
        for instance in Instance::adopt_all(dir) {
            let (node, index) = (instance.node, instance.index);
            let pooler = poolers.entry(node).or_insert_with(|| Self::new(dir, node));
            pooler.resize(pooler.instances.len().max(instance.one_of()).max(index + 1));
            pooler.instances[index] = instance;
        }
        poolers
    }

    pub fn pid(&self) -> Option<Pid> {
        self.instances.iter().find_map(Instance::pid)
    }

    pub fn trouble(&self) -> Option<String> {
        if self.instances.iter().any(Instance::is_silent) {
            return Some("it does not answer, and is restarted if that lasts".into());
        }
        self.instances.iter().find_map(|it| it.trouble.clone()).or(self.trouble.clone())
    }

    /// While it runs it keeps its number of processes: another number would drop its clients.
    pub fn configure(&mut self, common: &Common, port: u16, cores: usize) -> Result<()> {
        let config = |index, processes, is_running| {
            common.config(Seat { port, cores, index, processes, is_running })
        };
        let present = config(0, self.instances.len(), false)?;
        if self.pid().is_none() || !self.instances[0].can_take(&present) {
            self.resize(common.processes(cores));
        }
        let processes = self.instances.len();
        (self.instances.iter_mut().enumerate()).try_for_each(|(index, instance)| {
            if let Some(dir) = common.private_socket_dir(index) {
                common.engine.account.create_dir(&dir, 0o700)?;
            }
            let is_running =
                instance.pid().is_some() && instance.can_take(&config(index, processes, false)?);
            instance.configure(&config(index, processes, is_running)?)
        })
    }

    /// Starts what is missing if there is a `program`.
    pub fn tend(&mut self, program: Option<&PgBouncer>, account: &Account) {
        for instance in &mut self.instances {
            if let Some(program) = program.filter(|_| instance.is_due_to_start()) {
                instance.start(program, account);
            }
        }
        self.trouble = self.share_port(account).err().map(|error| error.to_string());
        self.backends = self.instances.iter_mut().flat_map(Instance::backends).collect();
    }

    pub fn stop(&mut self) {
        self.instances.iter_mut().for_each(Instance::stop);
        self.backends.clear();
    }

    fn share_port(&mut self, account: &Account) -> Result<()> {
        let running: Vec<Pid> = self.instances.iter().filter_map(Instance::pid).collect();
        if running.len() > 1 && running != self.shared_among {
            sharing::by_client_address(running[0], running.len(), account)?;
        }
        self.shared_among = running;
        Ok(())
    }

    fn resize(&mut self, processes: usize) {
        self.instances.iter_mut().skip(processes).for_each(Instance::stop);
        self.instances.truncate(processes);
        let missing = self.instances.len()..processes;
        self.instances.extend(missing.map(|index| Instance::new(&self.dir, self.node, index)));
    }
}
