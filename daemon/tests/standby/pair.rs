//! A primary that somebody else runs, and a daemon that gives it a standby.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use nix::sys::signal::Signal;
use numasteer_controllers::standby::server::guard;
use numasteer_linux::steering::process::{self, Process};
use numasteer_model::Pid;
use numasteer_postgres::discover::Postmaster;
use numasteer_testkit::{Cluster, Place, Site, run, send, wait_until};
use serde_json::{Value, json};

use crate::small_disk::SmallDisk;

const REPLICATING: &str = "wal_level = replica\nmax_wal_senders = 4\nmax_wal_size = 64MB\n\
    min_wal_size = 32MB\nshared_buffers = 16MB";
pub const PORT: &str = "5433";

pub struct Pair {
    pub primary: Cluster,
    pub site: Site,
    pub copy: PathBuf,
    pub commits: u32,
    _disk: Option<SmallDisk>,
}

impl Pair {
    pub fn new() -> Self {
        Self::prepare(None, "").start()
    }

    /// The primary runs, and the daemon does not yet. With a `disk`, of so many MB, both are on it.
    pub fn prepare(disk: Option<u64>, settings: &str) -> Self {
        let site = Site::new("version: 1");
        let disk = disk.map(|size| SmallDisk::over(&site.path(""), size));
        let bin_dir = std::env::var_os("NUMASTEER_TEST_STANDBY_BIN").map(PathBuf::from);
        let mut primary = Cluster::create(&site, "primary", Place::Host, bin_dir, &[]);
        primary.configure(REPLICATING);
        primary.configure(settings);
        primary.start();
        primary.sql("CREATE TABLE ledger (id int PRIMARY KEY); CREATE EXTENSION amcheck");
        let copy = site.path("state/clusters/reads/cluster");
        let pair = Self { primary, site, copy, commits: 0, _disk: disk };
        pair.write_policy(true);
        pair
    }

    pub fn start(mut self) -> Self {
        self.site.start();
        self
    }

    pub fn write_policy(&self, with_standby: bool) {
        let mut clusters = json!({"main": {"engine": {"data_dir": self.primary.data_dir}}});
        if with_standby {
            clusters["reads"] = json!({"engine": {"standby_of": "main", "port": PORT}});
        }
        self.site.write("policy.yaml", &json!({"version": 1, "clusters": clusters}).to_string());
    }

    pub fn set_standby(&self, is_wanted: bool) {
        self.write_policy(is_wanted);
        self.site.ctl(&["reload"]);
    }

    #[track_caller]
    pub fn wait_for(&self, what: &str, holds: impl Fn(&Value) -> bool) -> Value {
        self.site.wait_for(what, |status| holds(&status["clusters"][1]))["clusters"][1].take()
    }

    #[track_caller]
    pub fn wait_for_reason(&self, words: &str) {
        self.wait_for(words, |it| {
            it["standby"]["reason"].as_str().is_some_and(|it| it.contains(words))
        });
    }

    /// Waits for `status` to give this reason, and checks meanwhile that `file` stays.
    #[track_caller]
    pub fn expect_kept(&self, file: &Path, words: &str) {
        let made = || fs::metadata(file).and_then(|about| about.created()).ok();
        let first = made();
        self.wait_for(words, |it| {
            assert!(first.is_some() && made() == first, "{} was deleted", file.display());
            it["standby"]["reason"].as_str().is_some_and(|it| it.contains(words))
        });
    }

    /// Commits a row, and waits until a reader finds every row on the standby.
    #[track_caller]
    pub fn serving(&mut self) -> Value {
        self.commit();
        wait_until("a reader reaches the standby, which has every commit", || {
            self.read("SELECT pg_is_in_recovery(), count(*) FROM ledger")
                == Some(format!("t|{}", self.commits))
        });
        self.wait_for("readers", |it| it["standby"]["takes_readers"] == true)
    }

    pub fn commit(&mut self) {
        self.commits += 1;
        self.primary.sql(&format!("INSERT INTO ledger VALUES ({})", self.commits));
    }

    /// Leaves the primary none of its present WAL, unless a slot holds it.
    pub fn recycle_wal(&self) {
        for _ in 0..3 {
            self.primary.sql("SELECT pg_logical_emit_message(true, '', ''), pg_switch_wal()");
            self.primary.sql("CHECKPOINT");
        }
    }

    pub fn read(&self, statement: &str) -> Option<String> {
        let reads = self.site.status()["clusters"][1]["standby"]["reads"].take();
        self.read_through(reads.as_str()?, statement)
    }

    pub fn read_through(&self, reads: &str, statement: &str) -> Option<String> {
        let mut psql = self.primary.program("psql");
        let output =
            psql.args(["-XAtc", statement, &format!("dbname=postgres {reads}")]).output().unwrap();
        output.status.success().then(|| String::from_utf8_lossy(&output.stdout).trim().into())
    }

    /// A connection string for the standby's own port.
    pub fn direct(&self) -> String {
        format!("host={} port={PORT}", self.home().display())
    }

    pub fn slots(&self) -> String {
        self.primary.sql("SELECT count(*) FROM pg_replication_slots")
    }

    /// The primary's socket directory, which its owner can write.
    pub fn home(&self) -> &Path {
        self.primary.data_dir.parent().unwrap()
    }

    pub fn on_port(&self, program: &str, port: &str) -> Command {
        let mut command = self.primary.program(program);
        command.arg("-h").arg(self.home()).args(["-p", port, "-d", "postgres"]);
        command
    }

    /// Runs a script in [`home`](Self::home) as the owner, with `$COPY` and PostgreSQL's `$BIN`.
    #[track_caller]
    pub fn shell(&self, script: &str) -> String {
        let mut shell = self.primary.owner.command("sh");
        shell.current_dir(self.home()).env("COPY", &self.copy).env("BIN", &self.primary.bin_dir);
        run(shell.args(["-ec", script]))
    }

    pub fn standby(&self) -> Option<Process> {
        Some(Postmaster::of(&self.copy).ok()??.process)
    }

    pub fn guard(&self) -> Option<Process> {
        Some(guard::connect(self.copy.parent().unwrap())?.0)
    }

    pub fn stop_standby(&self) {
        if let Some(server) = self.standby() {
            server.signal(Signal::SIGINT).unwrap();
            wait_until("the standby has stopped", || !server.is_alive());
        }
    }

    pub fn back_up_primary(&mut self) {
        self.primary.stop();
        self.shell("rm -rf backup; cp -a data backup");
        self.primary.start();
    }

    pub fn restore_primary(&mut self) {
        self.primary.stop();
        self.shell("rm -rf data; cp -a backup data");
        self.primary.start();
    }
}

pub fn pid_of(cluster: &Value) -> Pid {
    Pid(cluster["engine"]["pid"].as_u64().unwrap() as u32)
}

pub fn signal_family(postmaster: Pid, signal: Signal) {
    let children = process::children(postmaster).unwrap_or_default();
    for pid in [postmaster].into_iter().chain(children) {
        send(pid.0.into(), signal);
    }
}
