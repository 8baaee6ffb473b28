//! Commands that put load on a server.

use std::fs;

use nix::sys::signal::Signal;
use numasteer_linux::steering::process::{self, Process};
use numasteer_model::Pid;
use numasteer_testkit::{PLAIN, Site, send, wait_until};

use crate::{
    CLUSTER, LAUNCH, POOLER, assert_says, count, ended, expect, json_of, launched, read,
    scratch_databases, server_without_daemon, session, spawn,
};

const BRIEF: &str = "--duration 1 --scale 1";

#[test]
fn a_sweep_goes_direct_and_pooled_and_saves_what_it_found() {
    let site = launched(&format!("{LAUNCH}{POOLER}"));
    site.wait_for("the pooler runs", |status| status["poolers"][0]["pid"].is_u64());
    let printed = json_of(&site, &format!("bench sweep -c 12,1 --runs 1 {BRIEF} -o out.json"));
    assert_eq!(
        printed,
        serde_json::from_str::<serde_json::Value>(&read(&site, "out.json")).unwrap()
    );
    for (found, route) in [(&printed["findings"][0], "direct"), (&printed["findings"][1], "pooled")]
    {
        let (alone, crowd) = (&found["rows"][0], &found["rows"][1]);
        assert_eq!((&found["route"], &alone["scaling"]), (&route.into(), &1.0.into()));
        assert!(crowd["p99_ms"].as_f64().unwrap() > 0.0 && crowd["clients"] == 12, "{crowd}");
    }
    // Twelve clients update the one branch of scale 1.
    assert_eq!(printed["findings"][0]["rows"][1]["waits"][0]["class"], "row_lock");
    assert_eq!(printed["environment"]["server"]["shared_buffers"], "32MB");
    assert_eq!(printed["environment"]["policy"]["pools.pooler"], "pool size by cores");
    assert!(printed["environment"]["host"]["kernel"].is_string());
    assert_says(&read(&site, "out.html"), "<svg");
    assert_eq!(scratch_databases(&site), 0);
    site.write("plain.yaml", LAUNCH);
    let refusal = expect(&site, 2, "bench compare policy.yaml plain.yaml").1;
    assert_says(&refusal, "plain.yaml would stop the pooler on port 6432");
    site.ctl(&["set", "pools.pooler", "off"]);
    site.wait_for("the poolers are gone", |status| status["poolers"][0].is_null());
}

#[test]
fn the_scratch_database_goes_after_a_failure_ctrl_c_and_a_kill() {
    let site = server_without_daemon();
    let sweep = format!("bench sweep -D {CLUSTER} --scale 1 -o out.json");
    assert_says(&expect(&site, 2, &format!("{sweep} -c 5000")).1, "raise max_connections");
    assert_says(&expect(&site, 2, &format!("{sweep} --route pooled")).1, "set pools.pooler");
    site.write("own.sql", "SELECT * FROM ours;\n");
    let own = format!("{sweep} -c 2 --script own.sql --protocol prepared --runs 1 --duration 1");
    assert_says(&expect(&site, 1, &own).1, "\"ours\" does not exist");
    assert_eq!(scratch_databases(&site), 0);

    let clients = "pg_stat_activity WHERE query LIKE '%abalance%' AND application_name = 'pgbench'";
    let endless = |seconds| {
        let line = format!("{sweep} -c 2 --workload read-only --runs 100 --duration {seconds}");
        let running = spawn(&site, &line);
        wait_until("clients run", || count(&site, clients) > 0);
        running
    };
    let running = endless(100);
    send(running.id().into(), Signal::SIGINT);
    assert_says(&ended(1, running.wait_with_output().unwrap()).1, "interrupted");
    assert_eq!((scratch_databases(&site), count(&site, clients)), (0, 0));

    let mut running = endless(2);
    // With its worker gone, nothing is left to drop the database.
    let worker = process::children(Pid(running.id())).unwrap()[0];
    Process::find(worker).unwrap().signal(Signal::SIGKILL).unwrap();
    running.wait().unwrap();
    wait_until("its pgbench ends", || {
        count(&site, "pg_stat_activity WHERE datname LIKE 'numa%'") == 0
    });
    session(&site).batch_execute("CREATE DATABASE numasteer_bench_99999999_1").unwrap();
    site.write("init.sql", "CREATE TABLE ours (id int);\n");
    assert_says(&expect(&site, 0, &format!("{own} --init init.sql")).1, "a killed benchmark");
    assert_eq!(scratch_databases(&site), 1, "only the user's own, of a like name, is left");
}

#[test]
fn waits_names_a_held_lock_by_node_with_its_remedy() {
    let site = server_without_daemon();
    let waits = format!("waits -D {CLUSTER} --duration 1");
    let idle = expect(&site, 0, &waits).0;
    assert_says(&idle, "No session was busy");
    assert_says(&idle, "unavailable (no daemon samples");
    assert_says(&expect(&site, 2, &format!("{waits} -d absent")).1, "no database \"absent\"");

    let (mut holder, mut waiter) = (session(&site), session(&site));
    holder.batch_execute("SELECT pg_advisory_lock(1)").unwrap();
    let waiting = std::thread::spawn(move || waiter.batch_execute("SELECT pg_advisory_lock(1)"));
    wait_until("it waits", || count(&site, "pg_locks WHERE NOT granted") == 1);
    let top = &json_of(&site, &waits)["waits"][0];
    assert_eq!((&top["events"][0], &top["sessions"]), (&"Lock:advisory".into(), &1.0.into()));
    let by_node = top["sessions_by_node"].as_object().unwrap().values();
    assert_eq!(by_node.filter_map(|sessions| sessions.as_f64()).sum::<f64>(), 1.0);
    assert_says(top["remedy"].as_str().unwrap(), "pg_blocking_pids");
    drop(holder);
    waiting.join().unwrap().unwrap();
}

#[test]
fn commit_tries_delays_around_half_a_flush_and_changes_nothing() {
    let site = server_without_daemon();
    let commit = format!("bench commit -D {CLUSTER} -c 8 --runs 2 --duration 1");
    let found = json_of(&site, &commit);
    let flushes = found["flushes"].as_array().unwrap();
    let in_use = flushes.iter().find(|flush| flush["wal_sync_method"] == found["wal_sync_method"]);
    let half = (in_use.unwrap()["microseconds"].as_f64().unwrap() / 2.0).round().min(100_000.0);
    let delays = found["delays"].as_array().unwrap();
    assert!(delays.iter().any(|delay| delay["commit_delay_us"].as_f64() == Some(half)), "{found}");
    assert!(flushes.len() == 4 && delays.iter().all(|delay| delay["tps"].as_f64() > Some(0.0)));
    assert_eq!(count(&site, "pg_settings WHERE name = 'commit_delay' AND setting = '0'"), 1);
    let mut wal = fs::read_dir(site.path(CLUSTER).join("pg_wal")).unwrap().flatten();
    assert!(!wal.any(|file| file.file_name().to_string_lossy().contains("numasteer")));
    assert_eq!(scratch_databases(&site), 0);

    session(&site).batch_execute("ALTER SYSTEM SET fsync = off").unwrap();
    session(&site).batch_execute("SELECT pg_reload_conf()").unwrap();
    wait_until("fsync is off", || {
        count(&site, "pg_settings WHERE name = 'fsync' AND setting = 'off'") == 1
    });
    assert_says(&expect(&site, 2, &commit).1, "fsync off");
}

#[test]
fn a_policy_against_itself_is_no_difference_and_leaves_nothing() {
    let site = Site::new(PLAIN);
    site.write("same.yaml", LAUNCH);
    // Paced by a sleep, so that other tests' load hardly shows.
    site.write("paced.sql", "SELECT pg_sleep(0.1);\n");
    let load = format!("--no-host -c 1 --script paced.sql --runs 3 --warm-up 1 {BRIEF}");
    let (report, _) = expect(&site, 0, &format!("bench compare same.yaml same.yaml {load}"));
    assert_says(&report, "Verdict: no difference");
    assert_eq!(fs::read_dir(site.path("state")).unwrap().count(), 0);
}

#[test]
fn a_running_daemon_gets_its_policy_back_and_restarts_only_by_leave() {
    let site = launched(LAUNCH);
    site.write("other.yaml", &(LAUNCH.replace("32MB", "24MB") + POOLER));
    let before = site.status();
    let load = format!("-c 2 --workload read-only --runs 2 --warm-up 1 {BRIEF} --threshold 99");
    let compare = format!("bench compare policy.yaml other.yaml {load}");
    let elsewhere = expect(&site, 2, "bench compare policy.yaml postgres-oltp").1;
    assert_says(&elsewhere, "the running policy's engine.mode");
    assert_says(
        &expect(&site, 2, &compare.replace("policy.yaml other", "other.yaml policy")).1,
        "--allow-restart",
    );
    assert_eq!(site.status()["engine"], before["engine"]);

    let found = json_of(&site, &format!("{compare} --allow-restart"));
    assert_eq!(found["rows"][0]["after_route"], "pooled");
    let differed =
        serde_json::json!({"key": "server.shared_buffers", "before": "32MB", "after": "24MB"});
    assert!(found["differences"].as_array().unwrap().contains(&differed), "{found}");
    assert_eq!(site.status()["policy_source"], before["policy_source"]);
    site.wait_for("the poolers are gone", |status| status["poolers"][0].is_null());
    assert_eq!(count(&site, "pg_settings WHERE name = 'shared_buffers' AND setting = '4096'"), 1);
    assert_eq!(scratch_databases(&site), 0);
}

#[test]
fn an_operators_change_ends_a_comparison_and_stays() {
    let site = launched(LAUNCH);
    site.write("other.yaml", &format!("{LAUNCH}placement: {{strategy: off}}"));
    site.write("theirs.yaml", &format!("{LAUNCH}placement: {{strategy: confine}}"));
    let line = format!("bench compare other.yaml policy.yaml -c 1 --runs 1000 --warm-up 1 {BRIEF}");
    let comparing = spawn(&site, &line);
    site.wait_for_strategy("off");
    assert!(!site.path("state/session.json").exists(), "a crash would bring that policy back");
    site.ctl(&["apply", "theirs.yaml"]);
    assert_says(&ended(1, comparing.wait_with_output().unwrap()).1, "the trial has ended");
    assert_eq!(site.status()["placement"]["strategy"], "confine");
}
