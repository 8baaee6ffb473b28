//! A pooled client gets what the server itself would give it.

use std::fs;

use nix::sys::signal::Signal;
use numasteer_testkit::{run, wait_until};
use serde_json::json;

use crate::pooled::{AS_A, AS_B, Client, DIRECT, POOLER, Pooled};

/// What one client leaves behind, and how the next would see it.
const SESSION_STATE: [(&str, &str); 9] = [
    ("SET app.tenant = 'a'", "SELECT coalesce(current_setting('app.tenant', true), '')"),
    ("SET search_path = elsewhere", "SHOW search_path"),
    ("SET ROLE NONE", "SELECT current_user"),
    ("CREATE TEMP TABLE secret AS SELECT 1", "TABLE secret"),
    ("PREPARE mine AS SELECT 1", "EXECUTE mine"),
    ("SELECT pg_advisory_lock(1)", "SELECT pg_advisory_unlock(1)"),
    ("LISTEN news", "SELECT count(*) FROM pg_listening_channels()"),
    ("DECLARE held CURSOR WITH HOLD FOR SELECT 1", "FETCH held"),
    ("SELECT nextval('public.numbers')", "SELECT currval('public.numbers')"),
];

#[test]
fn no_client_sees_anothers_session_unless_the_policy_says_so() {
    let mut pooled = Pooled::new("");
    pooled.cluster.sql(
        "CREATE ROLE owners ROLE a; ALTER ROLE a SET role owners;
         CREATE SEQUENCE numbers; GRANT ALL ON numbers TO public",
    );
    pooled.write_policy(json!({"pool_size": 1}));
    pooled.start();
    let backend = || pooled.ask(POOLER, AS_A, "SELECT pg_backend_pid()").unwrap();
    let first = backend();
    for (leave, look) in SESSION_STATE {
        let expected = pooled.ask(DIRECT, AS_A, look);
        pooled.ask(POOLER, AS_A, leave).unwrap();
        assert_eq!(pooled.ask(POOLER, AS_A, look), expected, "after {leave}");
    }
    assert_eq!(backend(), first, "they all had one backend");

    // PgBouncer takes no notice of a reset that fails.
    pooled.cluster.sql("REVOKE ALL ON FUNCTION pg_advisory_unlock_all FROM public");
    let (leave, look) = SESSION_STATE[0];
    pooled.ask(POOLER, AS_A, leave).unwrap();
    assert_eq!(pooled.ask(POOLER, AS_A, look).unwrap(), "");

    pooled.site.ctl(&["set", "pools.pooler.keep_session_state", "true"]);
    wait_until("the state is kept", || {
        pooled.ask(POOLER, AS_A, leave).unwrap();
        pooled.ask(POOLER, AS_A, look).unwrap() == "a"
    });
}

#[test]
fn no_role_waits_for_the_queue_of_another() {
    let pooled = Pooled::running();
    let status = pooled.site.wait_for("it has a size", |status| {
        status["clusters"][0]["pool_sizes"][0]["backends"].is_u64()
    });
    let size = status["clusters"][0]["pool_sizes"][0]["backends"].as_u64().unwrap();
    // So that it tries no larger size.
    pooled.site.ctl(&["pause"]);
    let mut queue = Vec::from_iter((0..size + 2).map(|_| pooled.connect(POOLER, AS_A)));
    queue.iter_mut().for_each(|client| client.send("SELECT pg_sleep(600);"));
    let sleepers = "SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'PgSleep'";
    wait_until("its pool is full", || pooled.cluster.sql(sleepers) == size.to_string());
    assert_eq!(pooled.ask(POOLER, AS_B, "SELECT 1").unwrap(), "1");
}

#[test]
fn idle_backends_beyond_the_poolers_share_are_closed_early() {
    const SHARE: usize = 10;
    let mut pooled = Pooled::new(&format!("max_connections = {}", 2 * SHARE));
    pooled.cluster.sql("CREATE ROLE c LOGIN PASSWORD 'right'");
    pooled.start();
    for login in [AS_A, AS_B, "user=c password=right"] {
        let mut clients = Vec::from_iter((0..4).map(|_| pooled.connect(POOLER, login)));
        clients.iter_mut().for_each(|client| assert_eq!(client.ask("BEGIN; SELECT 1"), "1"));
        clients.iter_mut().for_each(|client| assert_eq!(client.ask("COMMIT"), ""));
    }
    let backends = format!(
        "SELECT count(*) <= {SHARE}, coalesce(max(now() - state_change) < '50 s', true)
           FROM pg_stat_activity WHERE usename IN ('a', 'b', 'c')"
    );
    wait_until("they are within the share", || {
        let answer = pooled.cluster.sql(&backends);
        assert_ne!(answer, "f|f", "they are left to the usual timeout");
        answer.starts_with('t')
    });
}

#[test]
fn new_defaults_of_a_database_a_role_or_the_server_are_met() {
    let pooled = Pooled::running();
    pooled.cluster.sql("CREATE ROLE owners ROLE a");
    let look = "SELECT extract(month FROM '01/02/2027'::date), current_setting('timezone'),
                       current_setting('work_mem'), current_setting('lock_timeout'), current_user";
    let mut seen = pooled.ask(POOLER, AS_A, look);
    for change in [
        "ALTER DATABASE postgres SET timezone = 'Asia/Tokyo'",
        "ALTER ROLE a SET datestyle = 'ISO, DMY'",
        "ALTER ROLE a IN DATABASE postgres SET work_mem = '7MB'",
        "ALTER ROLE a SET role owners",
        "REVOKE owners FROM a",
        "ALTER SYSTEM SET lock_timeout = '9s'",
    ] {
        pooled.cluster.sql(change);
        if change.contains("SYSTEM") {
            pooled.cluster.alter(&[]);
        }
        let direct = pooled.ask(DIRECT, AS_A, look);
        assert_ne!(direct, seen, "{change}");
        wait_until(change, || pooled.ask(POOLER, AS_A, look) == direct);
        seen = direct;
    }
}

#[test]
fn a_promoted_replica_takes_writers() {
    let mut pooled = Pooled::new("wal_level = replica");
    pooled.cluster.stop();
    fs::write(pooled.cluster.data_dir.join("standby.signal"), "").unwrap();
    let pg_ctl = |pooled: &Pooled, action: &str| {
        let mut pg_ctl = pooled.cluster.program("pg_ctl");
        pg_ctl.args([action, "-D"]).arg(&pooled.cluster.data_dir);
        run(pg_ctl.arg("-l").arg(pooled.site.path("theirs/replica.log")));
    };
    pg_ctl(&pooled, "start");
    pooled.start();
    let writer = format!("{AS_A} target_session_attrs=read-write");
    assert!(pooled.lets_in(AS_A) && !pooled.lets_in(&writer));
    pg_ctl(&pooled, "promote");
    wait_until("a writer gets in", || pooled.lets_in(&writer));
}

#[test]
fn with_every_slot_of_the_server_taken_the_rules_are_still_followed() {
    let mut pooled = Pooled::new("max_connections = 8");
    pooled.start();
    assert!(pooled.lets_in(AS_A) && pooled.lets_in(AS_B));
    let mut superusers: Vec<Client> = Vec::new();
    let direct = || {
        let mut client = pooled.connect(DIRECT, "");
        let answer = client.ask("SELECT 1");
        assert!(answer == "1" || answer.contains("too many clients"), "{answer}");
        (answer == "1").then_some(client)
    };
    // The keeper holds a slot only once superusers have begun on the reserved ones.
    let others = "SELECT count(*) FROM pg_stat_activity
                   WHERE backend_type = 'client backend' AND application_name <> 'numasteer'";
    superusers.extend(direct());
    let holds = "SELECT count(*) FROM pg_stat_activity WHERE application_name = 'numasteer'
                    AND state = 'idle' AND state_change < now() - interval '1 s'";
    wait_until("the keeper holds a slot", || {
        if superusers[0].ask(others).parse::<u32>().unwrap() < 6 {
            superusers.extend(direct());
        }
        superusers[0].ask(holds) == "1"
    });
    superusers.extend(std::iter::from_fn(direct));

    // A refusal for this reason shows that a look has happened since.
    superusers[0].ask("ALTER ROLE b PASSWORD 'new'");
    wait_until("the old password fails", || {
        pooled.ask(POOLER, AS_B, "").is_err_and(|why| why.contains("authentication failed"))
    });
    assert!(pooled.lets_in(AS_A));
    assert!(pooled.site.status()["poolers"][0]["reason"].is_null());
}

#[test]
fn the_keeper_leaves_the_last_slots_and_the_log_to_the_clients() {
    let mut pooled = Pooled::new("max_connections = 10\nlog_statement = all");
    pooled.start();
    // A look takes a slot for a moment, where a session that was kept would take it for good.
    wait_until("a pool has every ordinary slot", || {
        let mut pool = [(); 7].map(|()| pooled.connect(DIRECT, AS_A));
        pool.iter_mut().all(|client| client.ask("SELECT 1") == "1")
    });

    let log = pooled.cluster.data_dir.with_file_name("log");
    let ours = || std::fs::read_to_string(&log).unwrap().matches("pg_authid").count();
    let before = ours();
    assert!(before > 0, "its first session finds out what it may set, and is logged");
    pooled.cluster.sql("ALTER ROLE b PASSWORD 'new'");
    wait_until("the keeper has looked", || !pooled.lets_in(AS_B));
    assert_eq!(ours(), before);
}

#[test]
fn a_pooler_that_is_frozen_is_shown_and_restarted() {
    let pooled = Pooled::running();
    let frozen = pooled.pooler();
    frozen.signal(Signal::SIGSTOP).unwrap();
    wait_until("it is shown", || pooled.site.ctl(&["status"]).contains("it does not answer"));
    pooled.site.wait_for("it is restarted", |status| status["poolers"][0]["restarts"] == 1);
    assert!(!frozen.is_alive() && pooled.lets_in(AS_A));
}

#[test]
fn status_says_why_a_database_named_pgbouncer_is_refused() {
    let pooled = Pooled::running();
    pooled.cluster.sql("CREATE DATABASE pgbouncer");
    let why = r#"poolers refuse the database "pgbouncer": PgBouncer keeps that name"#;
    wait_until("status says why", || {
        Vec::from_iter(pooled.site.ctl(&["status"]).split_whitespace()).join(" ").contains(why)
    });
}
