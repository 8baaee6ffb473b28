//! A server is launched only where no other can be running.

use std::fs;
use std::process::{Command, Stdio};

use nix::sys::signal::Signal;
use numasteer_linux::steering::container;
use numasteer_testkit::{
    Cluster, Enclosure, PLAIN, Place, Site, assert_fails, programs_of, run, wait_until,
};
use serde_json::{Value, json};

fn write_policy(site: &Site, cluster: &Cluster) {
    let policy = json!({"version": 1, "engine": cluster.policy("launch")["engine"]});
    site.write("policy.yaml", &policy.to_string());
}

/// The engine's status once it runs or has failed.
fn outcome(site: &Site) -> Value {
    let is_decided =
        |status: &Value| matches!(status["engine"]["state"].as_str(), Some("running" | "failed"));
    site.wait_for("the launch is decided", is_decided)["engine"].take()
}

#[track_caller]
fn assert_refused(site: &Site, words: &str) {
    let engine = outcome(site);
    assert!(engine["detail"].as_str().is_some_and(|why| why.contains(words)), "{engine}");
    assert!(!site.path("state/engine.log").exists(), "a server was started");
}

pub fn anothers_server_is_not_launched_over(place: Place) {
    let mut site = Site::new(PLAIN);
    let cluster = Cluster::running(&site, place);
    let lock_file = || fs::read(cluster.data_dir.join("postmaster.pid")).unwrap();
    let before = lock_file();
    write_policy(&site, &cluster);
    site.start();
    assert_refused(&site, &format!("process {} already runs", cluster.pid()));
    assert_fails(&site.try_ctl(&["engine", "start"]), 1, "already runs");
    assert_eq!((lock_file(), cluster.sql("SELECT 1")), (before, "1".into()));
    site.stop(Signal::SIGTERM);
}

pub fn a_server_without_its_lock_file_is_not_launched_over() {
    let mut site = Site::new(PLAIN);
    let cluster = Cluster::running(&site, Place::Host);
    // Frozen, it cannot notice the loss and shut down.
    let signal = |signal| numasteer_testkit::send(cluster.pid().0.into(), signal);
    signal(Signal::SIGSTOP);
    let (path, aside) = (cluster.data_dir.join("postmaster.pid"), site.path("aside"));
    fs::rename(&path, &aside).unwrap();
    write_policy(&site, &cluster);
    site.start();
    let engine = outcome(&site);
    site.stop(Signal::SIGTERM);
    fs::rename(&aside, &path).unwrap();
    signal(Signal::SIGCONT);
    assert!(engine["detail"].as_str().is_some_and(|why| why.contains("still using")), "{engine}");
}

pub fn a_single_user_server_is_waited_for() {
    let mut site = Site::new(PLAIN);
    let cluster = Cluster::create(&site, "theirs", Place::Host, None, &[]);
    let mut command = cluster.program("postgres");
    command.args(["--single", "-D"]).arg(&cluster.data_dir).arg("postgres");
    command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
    let mut single = command.spawn().unwrap();
    wait_until("it has the lock", || cluster.data_dir.join("postmaster.pid").exists());
    write_policy(&site, &cluster);
    site.start();
    assert_refused(&site, &format!("process {} is still using", single.id()));

    // Its lock file stays behind. Only a daemon that sees every process can show it to be stale.
    single.kill().unwrap();
    single.wait().unwrap();
    if let Some(blind_spot) = container::blind_spot() {
        let refuses = |status: &Value| status["engine"]["detail"].to_string().contains(blind_spot);
        site.wait_for("the lock file is not judged", refuses);
        fs::remove_file(cluster.data_dir.join("postmaster.pid")).unwrap();
    }
    site.wait_for("the engine runs", |status| status["engine"]["state"] == "running");
}

pub fn a_server_out_of_sight_counts_as_live() {
    let mut site = Site::new(PLAIN);
    let cluster = Cluster::running(&site, Place::Namespace);
    write_policy(&site, &cluster);
    let enclosure = Enclosure::start();
    site.start_with(enclosure.around(&site.daemon_command()));
    assert_refused(&site, "may belong to a live server");
    assert_eq!(cluster.sql("SELECT 1"), "1");
}

pub fn our_own_crashed_server_is_restarted_with_little_in_sight() {
    let mut site = Site::new(PLAIN);
    let cluster = Cluster::create(&site, "theirs", Place::Host, None, &[]);
    write_policy(&site, &cluster);
    let enclosure = Enclosure::start();
    site.start_with(enclosure.around(&site.daemon_command()));
    let first = outcome(&site)["pid"].take();
    enclosure.kill("KILL", &first);
    site.wait_for("the engine runs again", |status| {
        status["engine"]["state"] == "running" && status["engine"]["pid"] != first
    });

    // As in a power cut, everything ends at once.
    drop(enclosure);
    site.stop(Signal::SIGKILL);
    assert!(cluster.data_dir.join("postmaster.pid").exists());
    let enclosure = Enclosure::start();
    site.start_with(enclosure.around(&site.daemon_command()));
    site.wait_for("the engine runs", |status| status["engine"]["state"] == "running");
}

pub fn a_restart_is_rehearsed_with_the_clusters_own_files() {
    let mut site = Site::new(PLAIN);
    let cluster = Cluster::create(&site, "theirs", Place::Host, None, &[]);
    let mut openssl = cluster.owner.command("openssl");
    openssl.current_dir(&cluster.data_dir).args(["req", "-x509", "-nodes", "-subj", "/CN=db"]);
    run(openssl.args(["-keyout", "server.key", "-out", "server.crt"]));
    cluster.configure("ssl = on");
    write_policy(&site, &cluster);
    site.start();
    assert_eq!(outcome(&site)["state"], "running");
    site.ctl(&["engine", "restart"]);

    let pid = site.status()["engine"]["pid"].take();
    site.ctl(&["set", "engine.settings.ssl_cert_file", "absent.crt"]);
    assert_fails(&site.try_ctl(&["engine", "restart"]), 1, "absent.crt");
    site.ctl(&["reset"]);
    cluster.configure("huge_pages = on\nshared_memory_type = sysv");
    assert_fails(&site.try_ctl(&["engine", "restart"]), 1, "shared_memory_type = sysv");
    assert_eq!(site.status()["engine"]["pid"], pid);
}

pub fn io_uring_gets_its_descriptors() {
    let mut site = Site::new(PLAIN);
    let cluster = Cluster::create(&site, "theirs", Place::Host, programs_of(18), &[]);
    cluster.configure("io_method = io_uring\nio_max_concurrency = 1\nmax_connections = 300");
    write_policy(&site, &cluster);
    let daemon = site.daemon_command();
    let mut limited = Command::new("prlimit");
    limited.current_dir(site.path("")).arg("--nofile=256:");
    limited.arg(daemon.get_program()).args(daemon.get_args());
    site.start_with(limited);
    let engine = outcome(&site);
    assert_eq!(engine["state"], "running", "{engine}");
    assert_eq!(cluster.sql("SHOW io_method"), "io_uring");
}

pub fn version_14_is_refused_by_name() {
    let mut site = Site::new(PLAIN);
    let cluster = Cluster::create(&site, "theirs", Place::Host, programs_of(14), &[]);
    write_policy(&site, &cluster);
    site.start();
    assert_refused(&site, "launching needs PostgreSQL 15 or later");
}
