//! The rules are kept with no daemon, and nobody gets in when they are not kept.

use std::fs;

use nix::sys::signal::Signal;
use nix::sys::stat::Mode;
use numasteer_linux::steering::affinity;
use numasteer_model::CpuSet;
use numasteer_testkit::{run, wait_until};

use crate::pooled::{AS_A, AS_B, POOLER, Pooled};

#[test]
fn with_no_daemon_a_rejected_role_is_refused_whatever_its_rights() {
    let mut pooled = Pooled::new("");
    pooled.cluster.sql(
        "CREATE ROLE owners ROLE a; ALTER ROLE a SET role owners;
         REVOKE ALL ON FUNCTION pg_terminate_backend FROM public",
    );
    pooled.start();
    assert!(pooled.lets_in(AS_A));
    pooled.stop_daemon(Signal::SIGTERM);
    pooled.put_first_in_hba("local all a reject");
    pooled.wait_until_refused(AS_A);
    assert!(pooled.lets_in(AS_B));
}

#[test]
fn with_no_daemon_it_serves_on_through_a_reload_a_new_password_a_restart_and_its_own_death() {
    let mut pooled = Pooled::running();
    let pooler = pooled.pooler();
    let mut client = pooled.connect(POOLER, AS_B);
    assert_eq!(client.ask("SELECT 1"), "1");
    pooled.stop_daemon(Signal::SIGKILL);

    pooled.cluster.alter(&[]);
    pooled.cluster.sql("ALTER ROLE a PASSWORD 'new'");
    let renewed = "user=a password=new";
    wait_until("the new password works", || pooled.lets_in(renewed));
    assert!(!pooled.lets_in(AS_A));
    assert_eq!(client.ask("SELECT 2"), "2");

    // A smart shutdown waits for every session, so the keeper must let go of its own.
    pooled
        .cluster
        .sql("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename IN ('a', 'b')");
    run(pooled
        .cluster
        .program("pg_ctl")
        .args(["stop", "-m", "smart", "-D"])
        .arg(&pooled.cluster.data_dir));
    pooled.cluster.start();
    pooled.cluster.sql("CREATE ROLE c LOGIN PASSWORD 'right'");
    wait_until("a new role gets in", || pooled.lets_in("user=c password=right"));
    assert_eq!(client.ask("SELECT 3"), "3");

    pooler.signal(Signal::SIGKILL).unwrap();
    wait_until("it is back", || !pooler.is_alive() && pooled.lets_in(renewed));
    let keeper = pooled.keeper();
    pooled.start();
    assert_eq!(pooled.keeper(), keeper);
    assert_eq!(pooled.site.status()["poolers"][0]["restarts"], 1);
}

#[test]
fn the_keepers_session_holds_up_no_drop_database() {
    let pooled = Pooled::running();
    pooled.ask(5432, "dbname=template1", "DROP DATABASE postgres").unwrap();
    pooled.ask(5432, "dbname=template1", "CREATE DATABASE shop").unwrap();
    wait_until("the new one is served", || pooled.lets_in(&format!("{AS_A} dbname=shop")));
}

#[test]
fn a_keeper_that_is_stopped_shuts_its_pooler_and_one_that_dies_or_freezes_takes_it_along() {
    let mut pooled = Pooled::running();
    let pooler = pooled.pooler();
    let mut client = pooled.connect(POOLER, AS_A);
    assert_eq!(client.ask("SELECT 1"), "1");
    pooled.stop_daemon(Signal::SIGTERM);
    pooled.keeper().signal(Signal::SIGTERM).unwrap();
    pooled.wait_until_refused(AS_A);
    assert_eq!(client.ask("SELECT 2"), "2");
    assert_eq!(pooled.start(), pooler);
    wait_until("it is open again", || pooled.lets_in(AS_A));

    // This keeper is not the pooler's parent, and the next one is.
    pooled.keeper().signal(Signal::SIGKILL).unwrap();
    wait_until("the pooler has ended", || !pooler.is_alive());
    let pooler = pooled.pooler();
    assert_eq!(pooled.site.status()["poolers"][0]["restarts"], 1);
    assert!(pooled.lets_in(AS_A));

    pooled.stop_daemon(Signal::SIGKILL);
    let keeper = pooled.keeper();
    keeper.signal(Signal::SIGSTOP).unwrap();
    wait_until("both have ended", || !keeper.is_alive() && !pooler.is_alive());
}

#[test]
fn a_keeper_that_is_stuck_lets_nobody_in_and_drops_nobody() {
    let pooled = Pooled::running();
    let mut client = pooled.connect(POOLER, AS_A);
    assert_eq!(client.ask("SELECT 1"), "1");
    // Opening a pipe blocks, as a disk that hangs would.
    let [orders, saved, pipe, link] = ["poolers/orders.json", "saved", "pipe", "link"]
        .map(|it| pooled.site.path("state").join(it));
    fs::copy(&orders, &saved).unwrap();
    nix::unistd::mkfifo(&pipe, Mode::S_IRWXU).unwrap();
    fs::hard_link(&pipe, &link).unwrap();
    fs::rename(&link, &orders).unwrap();
    pooled.wait_until_refused(AS_A);
    wait_until("status says why", || pooled.site.ctl(&["status"]).contains("its keeper is stuck"));
    assert_eq!(client.ask("SELECT 2"), "2");

    fs::rename(&saved, &orders).unwrap();
    fs::write(&pipe, "").unwrap();
    pooled.pooler();
    wait_until("it is open again", || pooled.lets_in(AS_A));
}

#[test]
fn only_a_running_daemon_pins_the_pooler_and_removal_ends_the_keeper_too() {
    let mut pooled = Pooled::running();
    let (pooler, keeper) = (pooled.pooler(), pooled.keeper());
    let cpus = || affinity::get(pooler.pid).unwrap();
    let all = cpus();
    let one = CpuSet::single(all.last().unwrap());
    pooled.site.ctl(&["set", "pools.cpus", &one.to_string()]);
    wait_until("it is pinned", || cpus() == one);
    pooled.stop_daemon(Signal::SIGTERM);
    assert!(all.is_subset(&cpus()));

    run(pooled.site.daemon_command().args(["--release", "--reset-segment"]));
    assert!(!pooler.is_alive() && !keeper.is_alive());
    assert!(!pooled.site.path("state/poolers").exists());
}
