//! A standby of a server that somebody else runs, through every fault that takes no second node.

use std::path::PathBuf;
use std::process::Command;

use nix::sys::signal::Signal;
use numasteer_linux::steering::process;
use numasteer_model::Pid;
use numasteer_testkit::{Cluster, Place, Site, assert_fails, run, send, wait_until};
use serde_json::{Value, json};

const REPLICATING: &str = "wal_level = replica\nmax_wal_senders = 4\nmax_wal_size = 64MB\n\
    min_wal_size = 32MB\nshared_buffers = 16MB";
const PORT: &str = "5433";

struct Pair {
    primary: Cluster,
    site: Site,
    commits: u32,
}

impl Pair {
    fn new() -> Self {
        let site = Site::new("version: 1");
        let mut primary = Cluster::create(&site, "primary", Place::Host, None, &[]);
        primary.configure(REPLICATING);
        primary.start();
        primary.sql("CREATE TABLE ledger (id int PRIMARY KEY); CREATE EXTENSION amcheck");
        let mut pair = Self { primary, site, commits: 0 };
        pair.write_policy(true);
        pair.site.start();
        pair
    }

    fn write_policy(&self, with_standby: bool) {
        let mut clusters = json!({"main": {"engine": {"data_dir": self.primary.data_dir}}});
        if with_standby {
            clusters["reads"] = json!({"engine": {"standby_of": "main", "port": PORT}});
        }
        self.site.write("policy.yaml", &json!({"version": 1, "clusters": clusters}).to_string());
    }

    fn copy(&self) -> PathBuf {
        self.site.path("state/clusters/reads/cluster")
    }

    fn wait_for(&self, what: &str, holds: impl Fn(&Value) -> bool) -> Value {
        self.site.wait_for(what, |status| holds(&status["clusters"][1]))["clusters"][1].take()
    }

    fn wait_for_reason(&self, words: &str) {
        self.wait_for(words, |it| {
            it["standby"]["reason"].as_str().is_some_and(|it| it.contains(words))
        });
    }

    /// Commits a row, and waits until a reader finds every row on the standby.
    fn serving(&mut self) -> Value {
        self.commit();
        wait_until("a reader reaches the standby, which has every commit", || {
            self.read("SELECT pg_is_in_recovery(), count(*) FROM ledger")
                == Some(format!("t|{}", self.commits))
        });
        self.wait_for("readers", |it| it["standby"]["takes_readers"] == true)
    }

    fn commit(&mut self) {
        self.commits += 1;
        self.primary.sql(&format!("INSERT INTO ledger VALUES ({})", self.commits));
    }

    fn read(&self, statement: &str) -> Option<String> {
        let reads = self.site.status()["clusters"][1]["standby"]["reads"].take();
        self.read_through(reads.as_str()?, statement)
    }

    fn read_through(&self, reads: &str, statement: &str) -> Option<String> {
        let mut psql = self.primary.program("psql");
        let output =
            psql.args(["-XAtc", statement, &format!("{reads} dbname=postgres")]).output().unwrap();
        output.status.success().then(|| String::from_utf8_lossy(&output.stdout).trim().into())
    }

    fn slots(&self) -> String {
        self.primary.sql("SELECT count(*) FROM pg_replication_slots")
    }

    fn on_port(&self, program: &str, port: &str) -> Command {
        let mut command = self.primary.program(program);
        command
            .arg("-h")
            .arg(self.primary.data_dir.parent().unwrap())
            .args(["-p", port, "-d", "postgres"]);
        command
    }
}

fn pid_of(cluster: &Value) -> Pid {
    Pid(cluster["engine"]["pid"].as_u64().unwrap() as u32)
}

fn signal_family(postmaster: Pid, signal: Signal) {
    let children = process::children(postmaster).unwrap();
    for pid in [postmaster].into_iter().chain(children) {
        send(pid.0.into(), signal);
    }
}

#[test]
fn no_kill_or_restart_loses_a_commit_and_removal_leaves_no_slot() {
    let mut pair = Pair::new();
    let first = pair.serving();
    let reads = first["standby"]["reads"].as_str().unwrap();
    assert_eq!((pair.slots(), &first["standby"]["lag_seconds"]), ("1".into(), &json!(0.0)));
    assert!(pair.site.ctl(&["status"]).contains("stale"));

    pair.site.stop(Signal::SIGKILL);
    wait_until("readers go to the primary", || {
        pair.read_through(reads, "SELECT pg_is_in_recovery()").as_deref() == Some("f")
    });
    pair.commit();
    pair.site.start();
    assert_eq!(pid_of(&pair.serving()), pid_of(&first));

    signal_family(pid_of(&first), Signal::SIGKILL);
    pair.commit();
    assert_ne!(pid_of(&pair.serving()), pid_of(&first));

    pair.primary.kill();
    pair.wait_for_reason("not streaming");
    pair.primary.start();
    pair.serving();

    pair.primary.sql("ALTER SYSTEM SET max_connections = 150");
    pair.primary.stop();
    pair.primary.start();
    pair.serving();
    assert_eq!(pair.read("SHOW max_connections").unwrap(), "150");
    assert_eq!(pair.primary.sql("SELECT count(*) FROM ledger"), pair.commits.to_string());
    for port in ["5432", PORT] {
        run(pair.on_port("pg_amcheck", port).arg("--heapallindexed"));
    }

    let copy = pair.copy();
    pair.write_policy(false);
    pair.site.ctl(&["reload"]);
    wait_until("the standby has ended", || {
        !copy.join("postmaster.pid").exists() && pair.slots() == "0"
    });
    assert_eq!(pair.read_through(reads, "SELECT pg_is_in_recovery()").unwrap(), "f");
}

#[test]
fn one_that_lags_or_hangs_takes_no_readers_and_one_left_behind_is_copied_again() {
    let mut pair = Pair::new();
    pair.serving();
    run(pair.on_port("psql", PORT).args(["-Xc", "SELECT pg_wal_replay_pause()"]));
    pair.commit();
    pair.wait_for_reason("behind");
    assert_eq!(pair.read("SELECT pg_is_in_recovery()").unwrap(), "f");
    run(pair.on_port("psql", PORT).args(["-Xc", "SELECT pg_wal_replay_resume()"]));

    let standby = pid_of(&pair.serving());
    signal_family(standby, Signal::SIGSTOP);
    pair.commit();
    pair.wait_for_reason("does not answer");
    assert_eq!(pair.read("SELECT pg_is_in_recovery()").unwrap(), "f");
    signal_family(standby, Signal::SIGCONT);
    pair.serving();

    pair.site.ctl(&["engine", "stop", "--cluster", "reads"]);
    wait_until("its slot is gone", || pair.slots() == "0");
    for _ in 0..3 {
        pair.commit();
        pair.primary.sql("SELECT pg_switch_wal()");
        pair.primary.sql("CHECKPOINT");
    }
    pair.site.ctl(&["engine", "start", "--cluster", "reads"]);
    pair.serving();
}

#[test]
fn it_gives_way_where_it_could_harm_the_primary() {
    let mut pair = Pair::new();
    pair.serving();
    pair.primary.alter(&[("synchronous_standby_names", "*")]);
    pair.wait_for_reason("synchronous_standby_names");
    wait_until("its slot is gone", || pair.slots() == "0");
    pair.primary.alter(&[("synchronous_standby_names", "")]);
    pair.serving();

    let (space, copy) = (pair.primary.data_dir.with_file_name("space"), pair.copy());
    pair.primary.owner.create_dir(&space, 0o700).unwrap();
    pair.primary.sql(&format!("CREATE TABLESPACE space LOCATION '{}'", space.display()));
    pair.wait_for_reason("tablespaces");
    assert_eq!(std::fs::read_dir(copy.join("pg_tblspc")).into_iter().flatten().count(), 0);
    assert!(pair.site.log().contains("it cannot replay CREATE TABLESPACE"));
    pair.primary.sql("DROP TABLESPACE space");
    pair.serving();
}

#[test]
fn a_directory_that_is_not_its_own_is_left_alone() {
    let mut pair = Pair::new();
    pair.serving();
    run(pair.on_port("psql", PORT).args(["-Xc", "SELECT pg_promote()"]));
    pair.wait_for_reason("promoted");
    assert_eq!(pair.read("SHOW port").unwrap(), "5432");
    assert_fails(&pair.site.try_ctl(&["engine", "start", "--cluster", "reads"]), 1, "left alone");
    pair.write_policy(false);
    pair.site.ctl(&["reload"]);
    let rows = run(pair.on_port("psql", PORT).args(["-XAtc", "SELECT count(*) FROM ledger"]));
    assert_eq!(rows, "1");
}
