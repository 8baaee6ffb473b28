//! Kills, restarts, lag and promotion.

use nix::sys::signal::Signal;
use numasteer_testkit::{assert_fails, run, wait_until};
use serde_json::json;

use crate::pair::{PORT, Pair, pid_of, signal_family};

pub fn no_kill_or_restart_loses_a_commit_and_removal_leaves_no_slot() {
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

    let copy = pair.copy.clone();
    pair.write_policy(false);
    pair.site.ctl(&["reload"]);
    wait_until("the standby has ended", || {
        !copy.join("postmaster.pid").exists() && pair.slots() == "0"
    });
    assert_eq!(pair.read_through(reads, "SELECT pg_is_in_recovery()").unwrap(), "f");
}

pub fn one_that_lags_or_hangs_takes_no_readers_and_one_left_behind_is_copied_again() {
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
    pair.recycle_wal();
    pair.site.ctl(&["engine", "start", "--cluster", "reads"]);
    pair.serving();

    // A second time, it waits.
    pair.site.ctl(&["engine", "stop", "--cluster", "reads"]);
    pair.recycle_wal();
    pair.site.ctl(&["engine", "start", "--cluster", "reads"]);
    pair.wait_for_reason("after a pause");
}

pub fn it_gives_way_where_it_could_harm_the_primary() {
    let mut pair = Pair::new();
    pair.serving();
    pair.primary.alter(&[("synchronous_standby_names", "*")]);
    pair.wait_for_reason("synchronous_standby_names");
    wait_until("its slot is gone", || pair.slots() == "0");
    pair.primary.alter(&[("synchronous_standby_names", "")]);
    pair.serving();

    let (space, copy) = (pair.primary.data_dir.with_file_name("space"), pair.copy.clone());
    pair.primary.owner.create_dir(&space, 0o700).unwrap();
    pair.primary.sql(&format!("CREATE TABLESPACE space LOCATION '{}'", space.display()));
    pair.wait_for_reason("tablespaces");
    assert_eq!(std::fs::read_dir(copy.join("pg_tblspc")).into_iter().flatten().count(), 0);
    assert!(pair.site.log().contains("it cannot replay CREATE TABLESPACE"));
    pair.primary.sql("DROP TABLESPACE space");
    pair.serving();
}

pub fn a_directory_that_is_not_its_own_is_left_alone() {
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
