//! A class's memory limit on a real server. Each query takes a fixed amount and then sleeps, so
//! this machine never runs short. The lab's `memory-guard` has the cases in which room runs out.

use std::io::Write;
use std::process::{Child, Stdio};

use numasteer_model::Pid;
use numasteer_testkit::{Cluster, PLAIN, Place, Site, complaint, wait_for, wait_until};
use serde_json::{Value, json};

use crate::classes::Session;

const LIMIT: u64 = 48 << 20;
/// It holds 80 MB while it sleeps.
const SORT: &str = "SET work_mem = '1GB'; SELECT pg_sleep(length(pad)) FROM (
    SELECT repeat('x', 8000) || n AS pad FROM generate_series(1, 10000) n
    ORDER BY n DESC OFFSET 0) sorted";
/// Its hash table of 60 MB is in dynamic shared memory, and each process has little of its own.
const PARALLEL_HASH: &str = "SET work_mem = '1GB'; SET parallel_setup_cost = 0;
    SET parallel_tuple_cost = 0; SET min_parallel_table_scan_size = 0; SET enable_mergejoin = off;
    SET enable_nestloop = off; SET jit = off;
    SELECT count(*) FROM wide a JOIN wide b ON a.n = b.n
        AND pg_sleep(600 + length(a.pad || b.pad))::text = ''";
const HOLD: &str = "SELECT count(set_config('held.k' || n, repeat('x', 1 << 20), false)) FROM generate_series(1, 70) n";

fn guarded(place: Place, mode: &str) -> (Site, Cluster) {
    let mut site = Site::new(PLAIN);
    let cluster = Cluster::running(&site, place);
    let policy = json!({
        "version": 1,
        "extends": "observe-only",
        "engine": {"data_dir": cluster.data_dir},
        "memory": {"guard": mode},
        "classes": [{"name": "reports", "application": "reports", "memory": LIMIT}],
    });
    site.write("policy.yaml", &policy.to_string());
    site.start();
    (site, cluster)
}

fn guard(site: &Site) -> Value {
    site.status()["clusters"][0]["memory_guard"].take()
}

#[track_caller]
fn await_action(site: &Site, number: usize) -> Value {
    wait_for("the guard's next action", || guard(site)["actions"].get(number - 1).cloned())
}

/// A psql that runs `query`, and then shows that its session is still there.
fn begin(cluster: &Cluster, query: &str) -> Child {
    let mut psql = cluster.psql();
    psql.arg("-q").stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut psql = psql.spawn().unwrap();
    let script = format!("SET application_name = reports; {query}; SELECT 'still here';");
    psql.stdin.take().unwrap().write_all(script.as_bytes()).unwrap();
    psql
}

#[track_caller]
fn assert_only_cancelled(psql: Child) {
    let output = psql.wait_with_output().unwrap();
    assert!(complaint(&output).contains("canceling statement due to user request"), "{output:?}");
    assert_eq!(output.stdout, b"still here\n");
}

fn asleep(cluster: &Cluster) -> String {
    cluster.sql("SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'PgSleep'")
}

pub fn a_query_is_reported_spared_by_a_pause_and_then_cancelled() {
    let (site, cluster) = guarded(Place::Host, "report");
    let mut unlimited = Session::open(&cluster, "other");
    unlimited.ask(HOLD);
    let psql = begin(&cluster, SORT);

    let action = await_action(&site, 1);
    assert_eq!(action["not_sent"], "the policy has `memory.guard: report`");
    assert_eq!((&action["step"], &action["reason"]), (&json!("cancel"), &json!("class_limit")));
    let backend = &action["backend"];
    assert_eq!([&backend["class"], &backend["application"]], ["reports"; 2]);
    assert_eq!(backend["database"], "postgres");
    assert!(backend["size_bytes"].as_u64().unwrap() > LIMIT, "{action}");
    assert!(action["room"]["left_bytes"].as_u64().unwrap() > 0, "{action}");
    wait_until("the query has all its memory", || asleep(&cluster) == "1");
    wait_until("status shows the largest backend", || {
        guard(&site)["largest"]["size_bytes"].as_u64() > Some(LIMIT)
    });
    let text = site.ctl(&["status"]).split_whitespace().collect::<Vec<_>>().join(" ");
    assert!(
        text.contains("largest backend holds") && text.contains("would have cancelled"),
        "{text}"
    );
    let listed = site.json(&["tune", "--duration", "1s", "-D", "theirs/data"]);
    let mut actions = listed["actions"].as_array().unwrap().iter();
    let suggested = actions.find(|it| it["name"] == "memory_guard").unwrap();
    assert_eq!(suggested["policy"], "memory:\n  guard: on\n");
    assert!(
        suggested["evidence"].as_str().unwrap().contains("largest backend holds"),
        "{suggested}"
    );

    site.ctl(&["pause"]);
    site.ctl(&["set", "memory.guard", "on"]);
    assert_eq!(guard(&site)["reason"], "paused");
    let second = begin(&cluster, SORT);
    assert_eq!(await_action(&site, 2)["not_sent"], "paused");
    wait_until("both queries go on", || asleep(&cluster) == "2");

    site.ctl(&["resume"]);
    [psql, second].into_iter().for_each(assert_only_cancelled);
    wait_until("both have given their memory back", || {
        let actions = guard(&site)["actions"].take();
        [2, 3].iter().all(|at| actions[at]["is_freed"] == true && actions[at]["not_sent"].is_null())
    });
    assert_eq!(unlimited.ask("SELECT 1"), "1");
    assert_eq!(site.log().matches("the memory guard cancelled a query of").count(), 2);
    wait_until("`why` names the culprit", || {
        let incidents = site.try_ctl(&["why", "--json"]).stdout;
        let incidents = serde_json::from_slice::<Value>(&incidents).unwrap_or_default();
        let mut all = incidents["incidents"].as_array().into_iter().flatten();
        all.any(|it| it["cause"] == "memory" && it["culprit"]["pid"] == backend["pid"])
    });
}

pub fn a_parallel_query_is_cancelled_and_an_idle_session_ended(place: Place) {
    let (site, cluster) = guarded(place, "on");
    cluster.sql(
        "CREATE TABLE wide AS SELECT n, repeat('x', 1000) AS pad FROM generate_series(1, 60000) n",
    );
    cluster.sql("ANALYZE wide");
    assert_only_cancelled(begin(&cluster, PARALLEL_HASH));
    let action = await_action(&site, 1);
    assert!(
        action["step"] == "cancel" && action["backend"]["workers"].as_u64() > Some(0),
        "{action}"
    );

    let mut idle = Session::open(&cluster, "other");
    idle.ask(HOLD);
    idle.ask("SET application_name = reports; SELECT 1");
    // On a busy machine, the guard may catch it in that last statement and cancel first.
    let ended = wait_for("the session is ended", || {
        guard(&site)["actions"].as_array()?.iter().find(|it| it["step"] == "terminate").cloned()
    });
    assert_eq!(Pid(ended["backend"]["pid"].as_u64().unwrap() as u32), idle.pid);
    let left = "SELECT count(*) FROM pg_stat_activity WHERE application_name = 'reports'";
    wait_until("it has gone", || cluster.sql(left) == "0");
    let log = std::fs::read_to_string(cluster.data_dir.with_file_name("log")).unwrap();
    assert!(log.contains("due to administrator command") && !log.contains("by signal"), "{log}");
}
