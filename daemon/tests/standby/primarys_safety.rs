//! The standby gives way before the primary runs out of anything.

use std::fs;

use nix::sys::signal::Signal;
use numasteer_testkit::{wait_for, wait_until};

use crate::pair::Pair;
use crate::small_disk::{fill, free_megabytes};

pub fn a_load_that_fits_with_no_standby_fits_with_one() {
    let mut pair = Pair::prepare(Some(400), "max_wal_size = 48MB").start();
    pair.serving();
    pair.primary.sql("CREATE TABLE load (pad text); ALTER TABLE load ALTER pad SET STORAGE plain");
    for _ in 0..26 {
        pair.primary.sql("INSERT INTO load SELECT repeat('x', 1000) FROM generate_series(1, 8500)");
        pair.primary.sql("CHECKPOINT");
    }
    pair.wait_for_reason("not enough space");
    assert_eq!(fs::read_dir(&pair.copy).unwrap().count(), 0);
}

pub fn room_stays_on_the_state_directorys_disk() {
    let mut pair = Pair::prepare(None, "");
    let state = pair.site.path("state");
    fs::create_dir(&state).unwrap();
    let _disk = crate::small_disk::SmallDisk::over(&state, 220);
    pair.site.start();
    pair.serving();
    fill(&state.join("filler"), 40);
    pair.wait_for_reason("for numasteer's state");
    wait_until("the copy has given way", || free_megabytes(&state) >= 64);
}

pub fn the_primarys_logs_count_towards_a_copy() {
    let pair = Pair::prepare(Some(400), "");
    pair.shell("mkdir data/log; truncate --size=330M data/log/old.log");
    let pair = pair.start();
    pair.wait_for_reason("a copy takes 4");
    assert!(!pair.copy.exists());
}

pub fn unlogged_tables_do_not_count_towards_a_copy() {
    let pair = Pair::prepare(Some(400), "");
    pair.primary.sql("CREATE UNLOGGED TABLE cache (pad text)");
    pair.primary.sql("INSERT INTO cache SELECT repeat('x', 1000) FROM generate_series(1, 130000)");
    pair.start().serving();
}

/// The standby cannot start for a while, since its port is taken.
pub fn wal_is_held_between_the_copy_and_the_first_stream() {
    let pair = Pair::prepare(None, "max_wal_size = 1GB");
    let lock = pair.home().join(".s.PGSQL.5433.lock");
    pair.shell(&format!("echo {} >{}", pair.primary.pid(), lock.display()));
    let mut pair = pair.start();
    pair.wait_for_reason("did not start");
    let control = pair.copy.join("global/pg_control");
    let made = || fs::metadata(&control).unwrap().created().unwrap();
    let first = made();
    pair.recycle_wal();
    fs::remove_file(lock).unwrap();
    pair.serving();
    assert_eq!(made(), first, "it was copied again");
}

pub fn it_acknowledges_no_commit_with_a_daemon_that_is_frozen_or_stopped() {
    let mut pair = Pair::new();
    pair.serving();
    pair.site.signal(Signal::SIGSTOP);
    pair.primary.alter(&[("synchronous_standby_names", "*")]);
    let mut psql = pair.primary.psql();
    let mut commit = psql.args(["-qc", "INSERT INTO ledger VALUES (-1)"]).spawn().unwrap();
    let mut expect_waiting = |pair: &Pair| {
        let end = pair.primary.sql("SELECT pg_current_wal_flush_lsn()");
        let state = wait_for("the standby has reported the WAL", || {
            let query =
                format!("SELECT sync_state FROM pg_stat_replication WHERE write_lsn >= '{end}'");
            Some(pair.primary.sql(&query)).filter(|it| !it.is_empty())
        });
        assert_eq!((&*state, commit.try_wait().unwrap()), ("async", None));
    };
    wait_until("the standby has the row", || {
        pair.read_through(&pair.direct(), "SELECT min(id) FROM ledger").as_deref() == Some("-1")
    });
    expect_waiting(&pair);
    pair.site.stop(Signal::SIGKILL);
    expect_waiting(&pair);
    pair.primary.alter(&[("synchronous_standby_names", "")]);
    assert!(commit.wait().unwrap().success());
}

pub fn the_last_slot_or_sender_is_left() {
    let pair = Pair::prepare(None, "max_replication_slots = 2\nmax_wal_senders = 2");
    pair.primary.sql("SELECT pg_create_physical_replication_slot('theirs')");
    let pair = pair.start();
    pair.wait_for_reason("max_replication_slots is 2 and others use 1");
    pair.primary.sql("SELECT pg_drop_replication_slot('theirs')");
    pair.wait_for_reason("max_wal_senders is 2 and others use 0");
    assert!(!pair.copy.exists());
}

pub fn a_standby_that_memory_cannot_hold_is_refused() {
    let mut pair = Pair::prepare(None, "");
    let policy = fs::read_to_string(pair.site.path("policy.yaml")).unwrap();
    let settings = r#""settings": {"shared_buffers": "7TB"}, "standby_of""#;
    pair.site.write("policy.yaml", &policy.replace(r#""standby_of""#, settings));
    pair.site.start();
    pair.wait_for_reason("not enough memory");
    assert!(!pair.copy.exists());
}
