use std::ffi::OsStr;
use std::fs;
use std::net::TcpListener;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::{AtomicU16, Ordering};
use std::time::{Duration, Instant};

use numasteer_linux::steering::affinity;
use numasteer_model::layout::{Layout, Pool};
use numasteer_model::policy::{EnginePolicy, PoolerPolicy};
use numasteer_model::poolers::PoolerStatus;
use numasteer_model::topology::Topology;
use numasteer_model::{CpuSet, NodeId, Pid};
use numasteer_postgres::account::Account;
use numasteer_postgres::install::Installation;
use numasteer_postgres::pooler::{PoolerContext, PoolerSet};
use numasteer_postgres::sql::Endpoint;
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
    pub context: PoolerContext,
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
        let context = PoolerContext {
            policy: PoolerPolicy { port: port + 1, pool_size: None, max_clients: None },
            layout: layout(),
            topology: Topology::default(),
            engine: Some(engine.clone()),
            pinned: true,
        };
        let programs = Installation::find(bin_dir, None).unwrap();
        let site = Self { poolers: PoolerSet::adopt(dir.path()), dir, programs, engine, context };
        succeed(site.program("initdb").args([
            "--no-sync",
            "--auth=peer",
            "--locale=C",
            "-E",
            "UTF8",
        ]));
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
        succeed(
            self.program("pg_ctl").args([action, "-o", &options, "-l"]).arg(socket_dir.join("log")),
        );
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
        self.context.policy.port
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
            self.poolers.tend(&self.context);
            holds(self)
        });
    }

    #[track_caller]
    pub fn start_poolers(&mut self) -> Vec<Pid> {
        let runs = |pooler: &PoolerStatus| pooler.pid.is_some() && pooler.reason.is_none();
        self.tend_until("the poolers run", |site| site.poolers.statuses().iter().all(runs));
        self.pids()
    }

    #[track_caller]
    pub fn tend_until_reason(&mut self, words: &str) {
        let says =
            |pooler: &PoolerStatus| pooler.reason.as_ref().is_some_and(|it| it.contains(words));
        self.tend_until(words, |site| site.poolers.statuses().iter().any(says));
    }

    pub fn pids(&self) -> Vec<Pid> {
        self.poolers.statuses().iter().filter_map(|pooler| pooler.pid).collect()
    }
}

impl Drop for Site {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("{:#?}", self.poolers.statuses());
            for file in ["poolers/hba.conf", "poolers/node0.log", "pg/log"] {
                eprintln!("{}", fs::read_to_string(self.dir.path().join(file)).unwrap_or_default());
            }
        }
        let _ = self.poolers.remove();
        let _ = self.program("pg_ctl").args(["stop", "--mode=immediate"]).output();
    }
}

/// The first and the last CPU that we may use, as two nodes.
fn layout() -> Layout {
    let ours = affinity::get(Pid(std::process::id())).unwrap();
    let cpus = [ours.first(), ours.last()].map(|cpu| CpuSet::single(cpu.unwrap()));
    let pools =
        NODES.into_iter().zip(cpus).map(|(node, cpus)| Pool { node, cpus, memory_node: node });
    Layout { pools: pools.collect(), engine_cpus: ours, ..Layout::default() }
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

#[track_caller]
pub fn succeed(command: &mut Command) {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
}

#[track_caller]
pub fn wait_until(what: &str, mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(60);
    while !holds() {
        assert!(Instant::now() < deadline, "waited in vain until: {what}");
        std::thread::sleep(Duration::from_millis(200));
    }
}
