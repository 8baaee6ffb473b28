//! Which cluster is attached when the policy names none. An enclosure hides the machine's own.

use nix::sys::signal::Signal;
use numasteer_testkit::{Cluster, Enclosure, Place, Site};
use serde_json::{Value, json};

const POLICY: &str = "version: 1\nengine: {mode: attach}\nhost: {hugepages: auto}\n";

fn engine_once(site: &Site, state: &str) -> Value {
    let status = site.wait_for(state, |status| {
        assert_ne!(status["engine"]["state"], "failed", "{}", status["engine"]);
        status["engine"]["state"] == state
    });
    status["engine"].clone()
}

pub fn a_second_cluster_does_not_displace_the_first() {
    let mut site = Site::new(POLICY);
    let enclosure = Enclosure::start();
    let [mut first, mut second] =
        ["first", "second"].map(|name| Cluster::create(&site, name, Place::Host, None, &[]));
    let restart_daemon = |site: &mut Site| {
        enclosure.kill("TERM", &site.status()["daemon_pid"]);
        // nsenter ends when the daemon does.
        site.stop(Signal::SIGCONT);
        site.start_with(enclosure.around(&site.daemon_command()));
    };
    first.start_through(enclosure.enter());
    site.start_with(enclosure.around(&site.daemon_command()));
    let data_dir = json!(first.data_dir);
    assert_eq!(engine_once(&site, "running")["data_dir"], data_dir);

    second.start_through(enclosure.enter());
    let plan = enclosure.around(site.ctl_command().args(["plan", "policy.yaml"])).output().unwrap();
    let plan = String::from_utf8(plan.stdout).unwrap();
    assert!(plan.contains("hugepages") && !plan.contains("several"), "{plan}");
    restart_daemon(&mut site);
    assert_eq!(engine_once(&site, "running")["data_dir"], data_dir);

    first.stop();
    restart_daemon(&mut site);
    let waiting = engine_once(&site, "stopped");
    assert!(waiting["detail"].as_str().unwrap().contains("first/data"), "{waiting}");
    first.start_through(enclosure.enter());
    assert_eq!(engine_once(&site, "running")["data_dir"], data_dir);
}

pub fn a_container_is_found_by_its_volume() {
    let mut site = Site::new(POLICY);
    let enclosure = Enclosure::start();
    let mut cluster = Cluster::create(&site, "theirs", Place::Container, None, &[]);
    cluster.start_through(enclosure.enter());
    site.start_with(enclosure.around(&site.daemon_command()));
    let engine = engine_once(&site, "running");
    assert_eq!(engine["data_dir"], json!(cluster.data_dir));
    assert_eq!(engine["socket_dir"], format!("/proc/{}/root/run/sockets", engine["pid"]));
    assert_eq!((&engine["user"], &engine["bin_dir"]), (&json!("postgres"), &Value::Null));
}
