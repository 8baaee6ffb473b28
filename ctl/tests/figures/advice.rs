//! `doctor` and `set`.

use std::process::Command;

use nix::sys::signal::Signal;
use numasteer_linux::steering::affinity;
use numasteer_model::Pid;
use numasteer_testkit::{Cluster, Site, program, run, wait_for, wait_until};
use serde_json::Value;

use crate::{observed, pgbench};

fn finding(site: &Site, check: &str) -> Option<Value> {
    let data_dir = ["theirs/data", "state/cluster"].into_iter().find(|dir| site.path(dir).exists());
    let review = site.json(&["doctor", "--data-dir", data_dir.unwrap()]);
    review["findings"].as_array().unwrap().iter().find(|it| it["check"] == check).cloned()
}

/// Types the remedy's lines into a shell, or into psql.
fn follow(site: &Site, cluster: Option<&Cluster>, finding: &Value) {
    let lines: Vec<&str> = finding["remedy"].as_str().unwrap().lines().skip(1).collect();
    assert!(!lines.is_empty(), "there is nothing to type in {finding}");
    for line in lines {
        if let Some(arguments) = line.strip_prefix("numasteerctl ") {
            let mut shell = Command::new("sh");
            shell.arg("-c").arg(format!("\"$0\" --state-dir state --socket socket {arguments}"));
            run(shell.arg(program("numasteerctl")).current_dir(site.path("")));
        } else {
            cluster.unwrap().sql(line);
        }
    }
}

#[test]
fn checkpoints_that_wal_did_not_force_are_no_finding() {
    let (site, cluster) = observed("max_wal_size = 64GB", Command::new("env"));
    for _ in 0..6 {
        cluster.sql("CHECKPOINT");
    }
    let requested = || cluster.sql("SELECT checkpoints_req >= 6 FROM pg_stat_bgwriter");
    let is_counted_there = cluster.sql("SELECT to_regclass('pg_stat_checkpointer')").is_empty();
    wait_until("they are counted", || !is_counted_there || requested() == "t");
    assert_eq!(finding(&site, "checkpoints"), None);
    assert_eq!(finding(&site, "wal_buffers"), None, "PostgreSQL's own default is sound");
}

#[test]
fn a_pooler_is_advised_only_for_many_connections_and_only_where_there_is_none() {
    let (mut site, cluster) = observed("max_connections = 2000", Command::new("env"));
    assert_eq!(finding(&site, "connections"), None);
    let many = (20 * std::thread::available_parallelism().unwrap().get()).clamp(100, 1500) + 5;
    let mut clients = pgbench(&site, &cluster, "idle", "\\sleep 600 s", &format!("-c{many} -t1"));
    let found = wait_for("there is a finding", || finding(&site, "connections"));
    follow(&site, None, &found);
    site.wait_for("the pooler runs", |status| status["poolers"][0]["pid"].is_u64());
    assert_eq!(finding(&site, "connections"), None);
    site.stop(Signal::SIGTERM);
    assert_eq!(finding(&site, "connections"), None, "the pooler outlives the daemon");
    site.start();
    site.wait_for("it is adopted", |status| status["poolers"][0]["pid"].is_u64());
    site.ctl(&["reset"]);
    site.wait_for("the pooler is gone", |status| status["poolers"][0].is_null());
    clients.kill().and_then(|()| clients.wait()).unwrap();
}

#[test]
fn following_the_remedy_for_a_setting_ends_the_finding() {
    let settings =
        "max_wal_size = 32MB\nmin_wal_size = 32MB\nwal_buffers = 64kB\ntrack_counts = off";
    let (site, mut cluster) = observed(settings, Command::new("env"));
    let mut checkpoints = None;
    wait_until("WAL has forced checkpoints", || {
        cluster.sql("SELECT pg_logical_emit_message(true, 'x', repeat('x', 16000000)) FROM generate_series(1, 3)");
        checkpoints = finding(&site, "checkpoints");
        checkpoints.is_some()
    });
    let checks = ["wal_buffers", "track_counts"];
    for found in checks.map(|check| finding(&site, check)).into_iter().chain([checkpoints]) {
        follow(&site, Some(&cluster), &found.unwrap());
    }
    cluster.stop();
    cluster.start();
    site.wait_for("it runs again", |status| status["engine"]["pid"] == cluster.pid().0);
    for check in checks.into_iter().chain(["checkpoints"]) {
        assert_eq!(finding(&site, check), None);
    }
}

#[test]
fn what_endangers_a_server_is_found_by_doctor_and_tune_alike_and_its_remedy_ends_it() {
    // Every test server has fsync and autovacuum off.
    let settings =
        "full_page_writes = off\nwork_mem = 500GB\nwal_level = replica\nmax_wal_senders = 1";
    let (site, cluster) = observed(settings, Command::new("env"));
    cluster.sql("SELECT pg_create_physical_replication_slot('left_behind', true)");
    assert_eq!(finding(&site, "inactive_slot"), None, "it holds next to nothing yet");
    cluster.sql("SELECT pg_logical_emit_message(true, 'x', repeat('x', 20000000))");

    let checks = ["fsync", "full_page_writes", "autovacuum", "inactive_slot", "work_mem"];
    let of = |list: &Value, key: &str, check: &str| {
        list.as_array().unwrap().iter().find(|it| it[key] == check).cloned()
    };
    let doctor = || site.json(&["doctor", "--data-dir", "theirs/data"])["findings"].take();
    let tune = site.json(&["tune", "--duration", "1s", "-D", "theirs/data"]);
    let findings = doctor();
    for check in checks {
        let found = of(&findings, "check", check).expect(check);
        let action = of(&tune["actions"], "name", check).expect(check);
        assert_eq!((&action["effect"], &action["remedy"]), (&"by_hand".into(), &found["remedy"]));
        follow(&site, Some(&cluster), &found);
    }
    let evidence = |check| of(&findings, "check", check).unwrap()["evidence"].to_string();
    assert!(evidence("work_mem").contains("work_mem is 500GB"), "{findings}");
    assert!(evidence("inactive_slot").contains("left_behind holds"), "{findings}");
    wait_until("nothing is found", || {
        let findings = doctor();
        checks.iter().all(|check| of(&findings, "check", check).is_none())
    });
}

#[test]
fn a_launched_servers_setting_is_changed_in_the_policy() {
    let site = Site::running("engine: {mode: launch, settings: {checkpoint_timeout: 1min}}");
    site.wait_for("it runs", |status| status["engine"]["state"] == "running");
    follow(&site, None, &finding(&site, "checkpoints").unwrap());
    assert_eq!(finding(&site, "checkpoints"), None);
}

#[test]
fn the_class_that_is_advised_acts_under_the_installed_policy() {
    let mut taskset = Command::new("taskset");
    taskset.args(["-c", &affinity::get(Pid(0)).unwrap().first().unwrap().to_string()]);
    let (site, mut cluster) = observed("", taskset);
    let reply = site.ctl(&["set", "classes", "[{name: reports, application: x, weight: 1}]"]);
    assert!(reply.contains("no effect") && reply.contains("set weights on"), "{reply}");
    assert!(site.ctl(&["set", "placement.move_budget", "9MB/s"]).contains("no effect"));
    site.ctl(&["reset"]);

    let endless = "SELECT count(*) FROM (SELECT generate_series(1, 1e12::int8)) AS endless";
    let clients = [("it's \"long\"", endless, "-t1"), ("web", "SELECT 1", "-R50 -T600")]
        .map(|(name, sql, options)| pgbench(&site, &cluster, name, sql, options));
    follow(&site, None, &wait_for("there is a finding", || finding(&site, "crowding")));
    site.wait_for("the class has its weight", |status| {
        let cluster = &status["clusters"][0];
        cluster["weights"]["by"].is_string() && cluster["classes"][0]["backends"] == 1
    });
    assert!(!site.ctl(&["set", "classes.long-queries.weight", "2"]).contains("no effect"));
    cluster.stop();
    for mut client in clients {
        client.wait().unwrap();
    }
}

#[test]
fn following_the_remedies_for_the_host_ends_the_findings() {
    let site = Site::new("");
    site.ctl(&["snapshot", "host"]);
    let planted = [
        ("numa_balancing", "proc/sys/kernel/numa_balancing", "1"),
        ("zone_reclaim", "proc/sys/vm/zone_reclaim_mode", "1"),
    ];
    for (_, file, value) in planted {
        site.write(&format!("host/{file}"), value);
    }
    let findings = || {
        let mut all = site.json(&["--root", "host", "doctor"])["findings"].take();
        all.as_array_mut()
            .unwrap()
            .retain(|it| planted.iter().any(|(check, ..)| it["check"] == *check));
        all.as_array().unwrap().clone()
    };
    // No test may change this machine, so what `set` would give is applied to the snapshot.
    let keys = findings().into_iter().map(|found| {
        let (_, set) =
            found["remedy"].as_str().unwrap().split_once("\nnumasteerctl set host.").unwrap();
        set.replace(' ', ": ")
    });
    let keys: Vec<String> = keys.collect();
    assert_eq!(keys.len(), planted.len());
    site.write("policy.yaml", &format!("host: {{{}}}", keys.join(", ")));
    site.ctl(&["--root", "host", "apply", "policy.yaml"]);
    assert_eq!(findings(), [Value::Null; 0]);
}
