//! Incidents that show however busy this machine is. It may have others of its own meanwhile.

use std::io::Write;
use std::process::{Child, Command, Stdio};

use nix::sys::signal::Signal;
use numasteer_linux::steering::{affinity, process};
use numasteer_model::Pid;
use numasteer_testkit::{Cluster, Place, Site, send, wait_for, wait_until};
use serde_json::{Value, json};

/// Killed when it is dropped.
struct Running(Child);

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

/// It stays connected.
fn session(cluster: &Cluster, application: &str, statements: &str) -> Running {
    let mut psql = cluster.psql();
    let psql = psql.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).spawn();
    let psql = Running(psql.unwrap());
    let mut input = psql.0.stdin.as_ref().unwrap();
    writeln!(input, "SET application_name = '{application}'; {statements};").unwrap();
    psql
}

/// Of the incidents in the store, the first cause or further cause of this name.
fn finding(site: &Site, cause: &str) -> Option<Value> {
    let answer: Value = serde_json::from_slice(&site.try_ctl(&["why", "--json"]).stdout).ok()?;
    let incidents = answer["incidents"].as_array()?.iter();
    let mut findings =
        incidents.flat_map(|it| [it].into_iter().chain(it["also"].as_array().unwrap()));
    findings.find(|it| it["cause"] == cause).cloned()
}

fn a_stall_with_no_slot_free_and_a_crash_are_explained(place: Place) {
    let mut site = Site::new("");
    let mut cluster = Cluster::create(&site, "theirs", place, None, &[]);
    cluster.configure("max_connections = 6\nsuperuser_reserved_connections = 0");
    cluster.start();
    cluster.sql("CREATE TABLE t AS SELECT 1 AS n");
    let engine = json!({"mode": "attach", "data_dir": cluster.data_dir});
    site.write(
        "policy.yaml",
        &json!({"version": 1, "extends": "observe-only", "engine": engine}).to_string(),
    );
    site.start();
    let watch = |status: &Value| status["clusters"][0]["watch"].clone();
    site.wait_for("it watches", |status| watch(status)["now"].is_object());

    let _holder = session(&cluster, "holder", "BEGIN; LOCK t");
    let own_pid = wait_for("the lock is held", || {
        cluster.sql("SELECT pid FROM pg_locks WHERE relation = 't'::regclass").parse().ok().map(Pid)
    });
    let children = process::children(cluster.pid()).unwrap();
    let holder =
        children.into_iter().find(|pid| process::own_pid(*pid).ok() == Some(own_pid)).unwrap();
    // One may be refused while the daemon or the last query still has a slot.
    let mut waiters: Vec<Running> = Vec::new();
    let mut fill = || {
        waiters.retain_mut(|psql| psql.0.try_wait().unwrap().is_none());
        waiters.extend((waiters.len() < 5).then(|| session(&cluster, "waiter", "TABLE t")));
    };
    wait_until("every slot is taken", || {
        fill();
        watch(&site.status())["now"]["lock_holder"]["blocked"] == 5
    });
    assert!(!cluster.psql().args(["-c", ""]).output().unwrap().status.success());
    wait_until("both are stored", || {
        ["lock", "connections"].iter().all(|it| finding(&site, it).is_some())
    });
    let status = site.ctl(&["status"]);
    assert!(status.contains("Incident ") && !status.contains("server is idle"), "{status}");

    send(holder.0.into(), Signal::SIGKILL);
    wait_until("the crash is stored", || finding(&site, "crash").is_some());
    assert_eq!(watch(&site.status())["crashes"], 1);
    if place == Place::Host {
        site.wait_for("it has recovered", |status| {
            let watch = watch(status);
            watch["ongoing"].is_null() && watch["now"]["connections"] == 0
        });
        cluster.kill();
        site.wait_for("the postmaster's death is a crash too", |it| watch(it)["crashes"] == 2);
    }

    site.stop(Signal::SIGKILL);
    let (lock, slots) = (finding(&site, "lock").unwrap(), finding(&site, "connections").unwrap());
    assert_eq!(
        (&lock["culprit"]["pid"], &lock["culprit"]["application"]),
        (&json!(holder), &json!("holder"))
    );
    assert_eq!(lock["culprit"]["database"], "postgres");
    assert_eq!(slots["culprit"]["application"], "waiter");
    let text = site.ctl(&["why", "--since", "1h"]);
    assert!(
        text.contains("holder was idle in a transaction") && text.contains("crash: "),
        "{text}"
    );
    site.ctl(&["report", "--html", "page.html"]);
    let page = std::fs::read_to_string(site.path("page.html")).unwrap();
    let [incident, plot] = ["idle in a transaction", "<polygon"].map(|it| page.find(it).unwrap());
    assert!(incident < plot);
}

#[test]
fn on_the_host() {
    a_stall_with_no_slot_free_and_a_crash_are_explained(Place::Host);
}

#[test]
fn in_a_container() {
    let unshare = Command::new("unshare").args(["-pfmi", "--mount-proc", "true"]).output();
    if unshare.is_ok_and(|it| it.status.success()) {
        a_stall_with_no_slot_free_and_a_crash_are_explained(Place::Container);
    }
}

#[test]
fn waits_names_four_gzips_and_does_not_blame_the_client() {
    let site = Site::new("");
    let cpu = affinity::get(Pid(std::process::id())).unwrap().first().unwrap().to_string();
    let on_one_cpu = || {
        let mut taskset = Command::new("taskset");
        taskset.args(["-c", &cpu]);
        taskset
    };
    let mut cluster = Cluster::create(&site, "theirs", Place::Host, None, &[]);
    cluster.start_through(on_one_cpu());
    let _client = session(&cluster, "slow", "BEGIN");
    let gzip = |_| {
        let zeros = std::fs::File::open("/dev/zero").unwrap();
        Running(on_one_cpu().arg("gzip").stdin(zeros).stdout(Stdio::null()).spawn().unwrap())
    };
    let _gzips: Vec<Running> = (0..4).map(gzip).collect();
    let data_dir = cluster.data_dir.to_str().unwrap();
    let text = wait_for("they are named beside the client's wait", || {
        let text = site.ctl(&["waits", "--duration", "1s", "--data-dir", data_dir]);
        (text.contains("\ngzip ") && text.contains("\nclient: ")).then_some(text)
    });
    assert!(text.contains("client: Other processes fill the CPUs"), "{text}");
}
