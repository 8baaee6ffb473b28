use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use nix::sys::signal::Signal;
use numasteer_controllers::poolers::pgbouncer::{Orders, PoolerNode, PoolerSet};
use numasteer_linux::steering::affinity;
use numasteer_model::policy::PoolerPolicy;
use numasteer_model::poolers::PoolerStatus;
use numasteer_model::{CpuSet, NodeId, Pid};
use numasteer_postgres::sql::Endpoint;
use numasteer_testkit::{Cluster, Place, free_port, send, wait_until};
use postgres::{Client, Config, NoTls};
use tempfile::TempDir;

pub const NODES: [NodeId; 2] = [NodeId(0), NodeId(8)];
pub const PASSWORDS_OVER_TCP: &str =
    "local all all peer\nhost all all 127.0.0.1/32 scram-sha-256\n";

/// A server, and poolers for two imaginary nodes. Dropping it ends them all.
pub struct Site {
    pub cluster: Cluster,
    pub engine: Endpoint,
    pub orders: Orders,
    /// The server as the poolers are told of it.
    pub found: Option<Endpoint>,
    pub poolers: PoolerSet,
    dir: TempDir,
}

impl Site {
    /// `OWNER` in `hba` stands for the server's system user.
    pub fn new(hba: &str, setup: &[&str]) -> Self {
        Self::of_version(None, hba, setup)
    }

    pub fn of_version(bin_dir: Option<&Path>, hba: &str, setup: &[&str]) -> Self {
        let dir = tempfile::tempdir().unwrap();
        fs::set_permissions(dir.path(), fs::Permissions::from_mode(0o755)).unwrap();
        let (socket_dir, port) = (dir.path().join("pg"), free_port());
        let bin_dir = bin_dir.map(PathBuf::from);
        let mut cluster = Cluster::create_in(socket_dir.clone(), Place::Host, bin_dir, &[]);
        cluster.listen_on(port);
        cluster.configure("shared_buffers = 8MB\nwal_level = replica\nmax_wal_senders = 10");
        let account = cluster.owner.clone();
        let engine = Endpoint { socket_dir, port, role: account.name.clone(), account };
        let orders = Orders {
            policy: PoolerPolicy { port: port + 1, ..PoolerPolicy::default() },
            nodes: two_nodes(),
            data_dir: None,
            sql_user: None,
            search_path: std::env::split_paths(&std::env::var_os("PATH").unwrap()).collect(),
            is_paused: false,
        };
        let (poolers, found) = (PoolerSet::adopt(dir.path()), Some(engine.clone()));
        let mut site = Self { cluster, engine, orders, found, poolers, dir };
        fs::create_dir(site.state_dir().join("poolers")).unwrap();
        site.write_hba(hba);
        site.cluster.start_without_a_session();
        setup.iter().for_each(|statement| site.sql(statement));
        site
    }

    pub fn state_dir(&self) -> PathBuf {
        self.dir.path().into()
    }

    pub fn data_dir(&self) -> PathBuf {
        self.cluster.data_dir.clone()
    }

    pub fn write_hba(&self, text: &str) {
        let text = text.replace("OWNER", &self.engine.role);
        fs::write(self.data_dir().join("pg_hba.conf"), text).unwrap();
    }

    /// Returns once new sessions see the reload.
    pub fn reload(&self) {
        let loaded = || {
            let mut session = self.engine.connect_anywhere().unwrap();
            session.query_one("SELECT pg_conf_load_time()::text", &[]).unwrap().get::<_, String>(0)
        };
        let before = loaded();
        send(self.cluster.pid().0.into(), Signal::SIGHUP);
        wait_until("the server has reloaded", || loaded() != before);
    }

    pub fn sql(&self, statement: &str) {
        self.engine.connect_anywhere().unwrap().batch_execute(statement).unwrap();
    }

    /// psql passes these bytes on unconverted.
    pub fn psql(&self, target: &[u8], statement: &[u8]) -> Command {
        let mut psql = self.cluster.program("psql");
        psql.env("PGHOST", &self.engine.socket_dir).env("PGPORT", self.engine.port.to_string());
        psql.env("PGCLIENTENCODING", "SQL_ASCII")
            .arg("-Xwc")
            .args([statement, target].map(OsStr::from_bytes));
        psql
    }

    pub fn pooler_port(&self) -> u16 {
        self.orders.policy.port
    }

    /// Whether psql gets an answer with these connection keywords, over TCP unless they say not.
    pub fn admits(&self, port: u16, keywords: &str) -> bool {
        let keywords = keywords.replace("SOCKET", self.engine.socket_dir.to_str().unwrap());
        let target = format!("host=127.0.0.1 port={port} dbname=postgres {keywords}");
        let mut psql = self.engine.account.command("timeout");
        psql.arg("10")
            .arg(self.cluster.bin_dir.join("psql"))
            .args(["-Xw", "-c", "SELECT 1", &target]);
        psql.output().unwrap().status.success()
    }

    pub fn login(&self, port: u16, role: &str, password: &str) -> Result<Client, postgres::Error> {
        let mut config = Config::new();
        config.host("127.0.0.1").port(port).dbname("postgres").user(role).password(password);
        config.connect(NoTls)
    }

    #[track_caller]
    pub fn tend_until(&mut self, what: &str, mut holds: impl FnMut(&Self) -> bool) {
        wait_until(what, || {
            self.poolers.tend(&self.orders, self.found.as_ref());
            holds(self)
        });
    }

    #[track_caller]
    pub fn start_poolers(&mut self) -> Vec<Pid> {
        let runs = |pooler: &PoolerStatus| pooler.pid.is_some() && pooler.reason.is_none();
        self.tend_until("the poolers run", |site| site.statuses().iter().all(runs));
        self.pids()
    }

    #[track_caller]
    pub fn tend_until_reason(&mut self, words: &str) {
        let says =
            |pooler: &PoolerStatus| pooler.reason.as_ref().is_some_and(|it| it.contains(words));
        self.tend_until(words, |site| site.statuses().iter().any(says));
    }

    pub fn statuses(&self) -> Vec<PoolerStatus> {
        self.poolers.report().poolers.into_iter().map(|pooler| pooler.status).collect()
    }

    /// The node of the pooler that this backend serves.
    pub fn node_of(&self, backend: Pid) -> Option<NodeId> {
        let mut poolers = self.poolers.report().poolers.into_iter();
        poolers.find(|pooler| pooler.backends.contains(&backend)).map(|pooler| pooler.status.node)
    }

    pub fn pids(&self) -> Vec<Pid> {
        self.statuses().iter().filter_map(|pooler| pooler.pid).collect()
    }
}

impl Drop for Site {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("{:#?}", self.statuses());
            for file in ["poolers/hba.conf", "poolers/node0.log", "pg/log"] {
                eprintln!("{}", fs::read_to_string(self.dir.path().join(file)).unwrap_or_default());
            }
        }
        self.poolers.stop();
    }
}

/// The first and the last CPU that we may use, as two nodes.
fn two_nodes() -> Vec<PoolerNode> {
    let ours = affinity::get(Pid(std::process::id())).unwrap();
    let cpus = [ours.first(), ours.last()].map(|cpu| CpuSet::single(cpu.unwrap()));
    NODES.into_iter().zip(cpus).map(|(node, cpus)| PoolerNode { node, cpus, cores: 1 }).collect()
}
