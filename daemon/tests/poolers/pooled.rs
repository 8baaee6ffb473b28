//! A server with a daemon and a pooler. They listen only on sockets, so tests share no port.

use std::fs;
use std::io::{BufRead, BufReader, PipeReader, Write};
use std::process::{Child, Command, Stdio};

use nix::sys::signal::Signal;
use numasteer_controllers::poolers::pgbouncer::{PoolerSet, keeper};
use numasteer_linux::steering::process::Process;
use numasteer_model::Pid;
use numasteer_testkit::{Cluster, Place, Site, wait_for, wait_until};
use serde_json::{Value, json};

pub const DIRECT: u16 = 5432;
pub const POOLER: u16 = 6432;
pub const AS_A: &str = "user=a password=right";
pub const AS_B: &str = "user=b password=right";

pub struct Pooled {
    pub cluster: Cluster,
    pub site: Site,
}

impl Pooled {
    /// A running server with the roles `a` and `b`, and no daemon yet.
    pub fn new(settings: &str) -> Self {
        let site = Site::new("");
        let mut cluster = Cluster::create(&site, "theirs", Place::Host, None, &[]);
        cluster.configure(&format!("shared_buffers = 8MB\n{settings}"));
        cluster.start();
        cluster.sql("CREATE ROLE a LOGIN PASSWORD 'right'; CREATE ROLE b LOGIN PASSWORD 'right'");
        let pooled = Self { cluster, site };
        pooled.put_first_in_hba("");
        pooled.write_policy(json!({"port": POOLER}));
        pooled
    }

    pub fn running() -> Self {
        let mut pooled = Self::new("");
        pooled.start();
        pooled
    }

    pub fn write_policy(&self, pooler: Value) {
        let engine = json!({"mode": "attach", "data_dir": self.cluster.data_dir});
        let policy = json!({
            "version": 1,
            "engine": engine,
            "pools": {"nodes": 0, "pooler": pooler},
        });
        self.site.write("policy.yaml", &policy.to_string());
    }

    pub fn start(&mut self) -> Process {
        self.site.start();
        self.pooler()
    }

    /// Waits until it lets clients in.
    #[track_caller]
    pub fn pooler(&self) -> Process {
        wait_for("the pooler runs", || {
            let status = &self.site.status()["poolers"][0];
            let pid = status["pid"].as_u64().filter(|_| status["reason"].is_null())?;
            Process::find(Pid(pid as u32)).ok().filter(Process::is_alive)
        })
    }

    pub fn keeper(&self) -> Process {
        wait_for("a keeper runs", || keeper::find(&self.site.path("state")))
    }

    pub fn stop_daemon(&mut self, signal: Signal) {
        self.site.stop(signal);
    }

    pub fn put_first_in_hba(&self, line: &str) {
        let owner = &self.cluster.owner.name;
        let rules = format!("{line}\nlocal all {owner} peer\nlocal all all scram-sha-256\n");
        fs::write(self.cluster.data_dir.join("pg_hba.conf"), rules).unwrap();
        self.cluster.alter(&[]);
    }

    pub fn psql(&self, port: u16, login: &str) -> Command {
        let host = self.site.path("theirs");
        let target = format!("host={} port={port} dbname=postgres {login}", host.display());
        let mut psql = self.cluster.program("psql");
        psql.env("PGCONNECT_TIMEOUT", "20").args(["-XAtqw", &target]);
        psql
    }

    /// The answer, or the complaint.
    pub fn ask(&self, port: u16, login: &str, query: &str) -> Result<String, String> {
        let output = self.psql(port, login).args(["-c", query]).output().unwrap();
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).trim().to_owned();
        if output.status.success() { Ok(text(&output.stdout)) } else { Err(text(&output.stderr)) }
    }

    pub fn lets_in(&self, login: &str) -> bool {
        self.ask(POOLER, login, "SELECT 1").is_ok()
    }

    /// At the login, and not by some later failure.
    #[track_caller]
    pub fn wait_until_refused(&self, login: &str) {
        // As PgBouncer 1.18 and 1.24 put it.
        let refusals = ["login rejected", "no authentication method is found"];
        wait_until("the login is refused", || {
            self.ask(POOLER, login, "").is_err_and(|why| refusals.iter().any(|it| why.contains(it)))
        });
    }

    pub fn connect(&self, port: u16, login: &str) -> Client {
        let (replies, output) = std::io::pipe().unwrap();
        let mut psql = self.psql(port, login);
        psql.stdin(Stdio::piped()).stdout(output.try_clone().unwrap()).stderr(output);
        Client { psql: psql.spawn().unwrap(), replies: BufReader::new(replies) }
    }
}

impl Drop for Pooled {
    fn drop(&mut self) {
        if std::thread::panicking() {
            for log in ["state/poolers/keeper.log", "state/poolers/node0.log", "theirs/log"] {
                eprintln!("{}", fs::read_to_string(self.site.path(log)).unwrap_or_default());
            }
        }
        // A daemon would start them again.
        if self.site.try_ctl(&["status"]).status.success() {
            self.site.stop(Signal::SIGKILL);
        }
        let _ = PoolerSet::adopt(&self.site.path("state")).remove();
    }
}

/// A session that stays open.
pub struct Client {
    psql: Child,
    replies: BufReader<PipeReader>,
}

impl Client {
    pub fn send(&mut self, statements: &str) {
        let _fails_if_refused = writeln!(self.psql.stdin.as_ref().unwrap(), "{statements}");
    }

    /// All that psql prints, errors too.
    pub fn ask(&mut self, statements: &str) -> String {
        self.send(&format!("{statements};\n\\echo done"));
        let lines = (&mut self.replies).lines().map(Result::unwrap);
        Vec::from_iter(lines.take_while(|line| line != "done")).join("\n")
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        let _ = self.psql.kill().and_then(|()| self.psql.wait());
    }
}
