//! Commands that only look change nothing.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use nix::sys::signal::Signal;
use numasteer_linux::steering::maps::Segment;
use numasteer_linux::steering::{affinity, process};
use numasteer_model::{CpuSet, Pid};
use numasteer_testkit::{Cluster, PLAIN, Place, Site, complaint};
use serde_json::json;

/// Each file's inode and time of last change. A directory's also shows a file that came and went.
type Files = BTreeMap<PathBuf, (u64, i64, i64)>;

fn files(path: &Path) -> Files {
    let about = fs::symlink_metadata(path).unwrap();
    let mut all = Files::from([(path.into(), (about.ino(), about.ctime(), about.ctime_nsec()))]);
    if about.is_dir() {
        all.extend(fs::read_dir(path).unwrap().flat_map(|entry| files(&entry.unwrap().path())));
    }
    all
}

#[track_caller]
fn assert_untouched(data_dir: &Path, before: &Files, by: &str) {
    let now = files(data_dir);
    let paths = before.keys().chain(now.keys());
    let changed: BTreeSet<_> = paths.filter(|path| before.get(*path) != now.get(*path)).collect();
    assert!(changed.is_empty(), "{by} changed {changed:?}");
}

/// A process's CPUs, and the memory policies of its mappings; a kernel without NUMA has none.
fn placement(pid: Pid) -> (CpuSet, BTreeSet<String>) {
    let mappings = fs::read_to_string(process::path(pid, "numa_maps")).unwrap_or_default();
    let policies = mappings.lines().map(|line| line.split(' ').nth(1).unwrap().into());
    (affinity::get(pid).unwrap(), policies.collect())
}

/// Runs each command that needs no daemon, and `after` it.
fn look(site: &Site, cluster: &Cluster, after: impl Fn(&str)) {
    let data_dir = cluster.data_dir.to_str().unwrap();
    let mut commands = vec![
        vec!["doctor", "--data-dir", data_dir],
        vec!["snapshot", "capture", "--policy", "launch.yaml"],
        vec!["--root", "capture", "plan", "launch.yaml"],
    ];
    for (mode, file) in
        [("attach", "attach.yaml"), ("launch", "launch.yaml"), ("none", "none.yaml")]
    {
        site.write(file, &cluster.policy(mode).to_string());
        commands.extend(["check", "plan", "verify"].map(|command| vec![command, file]));
    }
    for command in commands {
        let output = site.try_ctl(&command);
        after(&command.join(" "));
        // 1 is a finding, such as a host that differs from the policy.
        let expected = if matches!(command[0], "check" | "snapshot") { 0..=0 } else { 0..=1 };
        assert!(expected.contains(&output.status.code().unwrap()), "{}", complaint(&output));
    }
}

pub fn looking_leaves_a_live_server_as_it_was(place: Place) {
    let mut site = Site::new(PLAIN);
    let cluster = Cluster::running(&site, place);
    let postmaster = cluster.pid();
    let is_background = |pid: &Pid| process::title(*pid).is_ok_and(|it| it.contains("writer"));
    let mut pids = process::children(postmaster).unwrap();
    pids.retain(is_background);
    let by_hand: CpuSet = affinity::get(postmaster).unwrap().iter().take(1).collect();
    affinity::set(pids[0], &by_hand).unwrap();
    pids.push(postmaster);
    let state = || {
        let placements: Vec<_> = pids.iter().copied().map(placement).collect();
        (placements, Segment::find(postmaster).unwrap())
    };
    let (files_before, state_before) = (files(&cluster.data_dir), state());
    let assert_as_it_was = |by: &str| {
        assert_untouched(&cluster.data_dir, &files_before, by);
        assert_eq!(state(), state_before, "after {by}");
    };

    look(&site, &cluster, assert_as_it_was);
    let ours = cluster.data_dir.to_str().unwrap();
    let forecast = site.json(&["forecast", "--duration=2s", "--data-dir", ours]);
    assert!(forecast["verdict"] == "unknown" && forecast["move_bytes"].is_null(), "{forecast}");
    assert_as_it_was("forecast");
    let tune = site.json(&["tune", "--duration=1s", "--data-dir", ours]);
    assert!(tune["actions"].as_array().unwrap().iter().any(|it| it["name"] == "fsync"), "{tune}");
    assert_as_it_was("tune");
    assert!(!site.path("state").exists());
    let review = site.json(&["doctor", "--data-dir", cluster.data_dir.to_str().unwrap()]);
    let unavailable = review["unavailable"].as_array().unwrap();
    assert!(unavailable.iter().all(|it| it["check"] != "postgresql"), "{unavailable:?}");

    let engine = json!({"data_dir": cluster.data_dir});
    let policy = json!({"version": 1, "extends": "observe-only", "engine": engine});
    site.write("policy.yaml", &policy.to_string());
    site.start();
    site.wait_for("the server is observed", |status| {
        status["engine"]["pid"] == postmaster.0 && status["segment"].is_object()
    });
    for command in
        ["status", "history", "top --json -n 1", "waits --duration 1", "record --duration 2s -o r"]
    {
        site.ctl(&Vec::from_iter(command.split(' ')));
    }
    assert_as_it_was("observing");
    assert!(site.stop(Signal::SIGTERM).success());
    assert_as_it_was("the daemon's stop");
    assert_eq!(cluster.sql("SELECT 1"), "1");
}

pub fn looking_leaves_a_stopped_cluster_as_it_was() {
    let site = Site::new(PLAIN);
    let cluster = Cluster::create(&site, "theirs", Place::Host, None, &[]);
    cluster.configure(&format!("data_directory = '{}'", cluster.data_dir.display()));
    let before = files(&cluster.data_dir);
    look(&site, &cluster, |command| assert_untouched(&cluster.data_dir, &before, command));
}
