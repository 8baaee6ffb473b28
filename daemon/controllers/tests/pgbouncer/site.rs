use std::ffi::OsStr;
use std::fs;
use std::net::TcpListener;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::{AtomicU16, Ordering};

use numasteer_controllers::poolers::pgbouncer::{Orders, PoolerNode, PoolerSet};
use numasteer_linux::steering::affinity;
use numasteer_model::policy::{EnginePolicy, PoolerPolicy};
use numasteer_model::poolers::PoolerStatus;
use numasteer_model::{CpuSet, NodeId, Pid};
use numasteer_postgres::account::Account;
use numasteer_postgres::install::Installation;
use numasteer_postgres::sql::Endpoint;
use numasteer_testkit::{run, wait_until};
use postgres::{Client, Config, NoTls};
use tempfile::TempDir;

pub const NODES: [NodeId; 2] = [NodeId(0), NodeId(8)];
pub const PASSWORDS_OVER_TCP: &str =
    "local all all peer\nhost all all 127.0.0.1/32 scram-sha-256\n";

/// A server, and poolers for two imaginary nodes. Dropping it ends them all.
pub struct Site {
    dir: TempDir,
    programs: Installation,
    pub engine: Endpoint,
    pub orders: Orders,
    /// The server as the poolers are told of it.
    pub found: Option<Endpoint>,
    pub poolers: PoolerSet,
}

impl Site {
    /// `OWNER` in `hba` stands for the server's system user.
    pub fn new(hba: &str, setup: &[&str]) -> Self {
        Self::of_version(None, hba, setup)
    }

    pub fn of_version(bin_dir: Option<&Path>, hba: &str, setup: &[&str]) -> Self {
        let dir = tempfile::tempdir().unwrap();
        fs::set_permissions(dir.path(), fs::Permissions::from_mode(0o755)).unwrap();
        let account = Account::for_engine(&EnginePolicy::default()).unwrap();
        let socket_dir = dir.path().join("pg");
        account.create_dir(&socket_dir, 0o755).unwrap();
        let port = three_free_ports();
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
        let programs = Installation::find(bin_dir, None).unwrap();
        let site = Self { poolers, dir, programs, engine, orders, found };
        run(site.program("initdb").args(["--no-sync", "--auth=peer", "--locale=C", "-E", "UTF8"]));
        fs::create_dir(site.state_dir().join("poolers")).unwrap();
        site.write_hba(hba);
        site.pg_ctl("start");
        setup.iter().for_each(|statement| site.sql(statement));
        site
    }

    pub fn state_dir(&self) -> PathBuf {
        self.dir.path().into()
    }

    pub fn data_dir(&self) -> PathBuf {
        self.engine.socket_dir.join("data")
    }

    pub fn program(&self, name: &str) -> Command {
        let mut command = self.engine.account.command(self.programs.program(name));
        command.env("PGDATA", self.data_dir());
        command
    }

    pub fn pg_ctl(&self, action: &str) {
        let Endpoint { socket_dir, port, .. } = &self.engine;
        let options =
            format!("-p {port} -k {} -h 127.0.0.1 -F -c shared_buffers=8MB", socket_dir.display());
        run(self
            .program("pg_ctl")
            .args([action, "-o", &options, "-l"])
            .arg(socket_dir.join("log")));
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
        self.pg_ctl("reload");
        wait_until("the server has reloaded", || loaded() != before);
    }

    pub fn sql(&self, statement: &str) {
        self.engine.connect_anywhere().unwrap().batch_execute(statement).unwrap();
    }

    /// psql passes these bytes on unconverted.
    pub fn psql(&self, target: &[u8], statement: &[u8]) -> Command {
        let mut psql = self.program("psql");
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
        psql.arg("10").arg(self.programs.program("psql")).args(["-Xw", "-c", "SELECT 1", &target]);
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
        let _ = self.program("pg_ctl").args(["stop", "--mode=immediate"]).output();
    }
}

/// The first and the last CPU that we may use, as two nodes.
fn two_nodes() -> Vec<PoolerNode> {
    let ours = affinity::get(Pid(std::process::id())).unwrap();
    let cpus = [ours.first(), ours.last()].map(|cpu| CpuSet::single(cpu.unwrap()));
    NODES.into_iter().zip(cpus).map(|(node, cpus)| PoolerNode { node, cpus, cores: 1 }).collect()
}

/// Below the range that the kernel gives to outgoing connections.
fn three_free_ports() -> u16 {
    static TAKEN: AtomicU16 = AtomicU16::new(0);
    let start = 20_000 + (std::process::id() % 100) as u16 * 100;
    let is_free = |port| TcpListener::bind(("127.0.0.1", port)).is_ok();
    std::iter::repeat_with(|| start + TAKEN.fetch_add(3, Ordering::Relaxed))
        .find(|&first| (first..first + 3).all(is_free))
        .unwrap()
}
