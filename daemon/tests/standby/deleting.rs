//! What is not provably our own worthless copy stays.

use std::fs;

use nix::sys::signal::Signal;
use numasteer_testkit::{Site, wait_until};

use crate::pair::{Pair, pid_of};

fn promoted_with_a_write() -> Pair {
    let mut pair = Pair::new();
    pair.serving();
    pair.read_through(&pair.direct(), "SELECT pg_promote()").unwrap();
    pair.wait_for_reason("promoted");
    pair.read_through(&pair.direct(), "INSERT INTO ledger VALUES (-1)").unwrap();
    pair
}

pub fn a_backup_of_a_promoted_standby_that_is_restored_in_place_stays() {
    let mut pair = promoted_with_a_write();
    pair.shell("$BIN/pg_basebackup -h $PWD -p 5433 -Ft -Xfetch -c fast -D tar");
    pair.stop_standby();
    pair.site.stop(Signal::SIGTERM);
    pair.shell("find $COPY -mindepth 1 -delete; tar -xf tar/base.tar -C $COPY");
    pair.shell("touch $COPY/recovery.signal");
    pair.site.start();
    pair.expect_kept(&pair.copy.join("recovery.signal"), "left alone");
}

pub fn the_old_directory_of_pg_upgrade_stays() {
    let mut pair = promoted_with_a_write();
    pair.stop_standby();
    pair.site.stop(Signal::SIGTERM);
    pair.shell(
        "$BIN/initdb --no-sync --locale=C --encoding=UTF8 new
         $BIN/pg_upgrade --link --no-sync -b $BIN -B $BIN -d $COPY -D new",
    );
    pair.site.start();
    pair.expect_kept(&pair.copy.join("global/pg_control.old"), "left alone");
}

pub fn a_dump_in_a_former_standbys_directory_stays() {
    let mut pair = Pair::new();
    pair.serving();
    pair.set_standby(false);
    wait_until("the standby has ended", || pair.standby().is_none() && pair.guard().is_none());
    pair.shell("find $COPY -mindepth 1 -delete; $BIN/pg_dumpall -h $PWD -f $COPY/dump.sql");
    pair.set_standby(true);
    pair.expect_kept(&pair.copy.join("dump.sql"), "left alone");
}

pub fn a_dump_among_the_standbys_own_files_keeps_the_copy() {
    let mut pair = Pair::new();
    pair.serving();
    pair.site.ctl(&["engine", "stop", "--cluster", "reads"]);
    pair.shell("$BIN/pg_dumpall -h $PWD -f $COPY/base/dump.sql");
    pair.recycle_wal();
    pair.site.try_ctl(&["engine", "start", "--cluster", "reads"]);
    pair.expect_kept(&pair.copy.join("base/dump.sql"), "did not make base/dump.sql");
}

pub fn the_copy_of_another_cluster_stays_when_it_is_moved_aside() {
    let mut pair = Pair::new();
    pair.serving();
    pair.primary.stop();
    pair.shell(
        "mv data former; $BIN/initdb --no-sync --auth=peer --locale=C data
         cp former/postgresql.conf data",
    );
    pair.primary.start();
    pair.wait_for_reason("another cluster");
    wait_until("the standby has ended", || pair.standby().is_none());
    pair.shell("cd $COPY; chmod u+w pg_tblspc; names=$(ls); mkdir old; mv $names old");
    pair.expect_kept(&pair.copy.join("old/global/pg_control"), "left alone");
}

pub fn a_standby_of_a_restored_primary_is_stopped_and_kept() {
    let mut pair = Pair::new();
    pair.serving();
    pair.back_up_primary();
    pair.primary.sql("CREATE TABLE later AS SELECT generate_series(1, 10000)");
    pair.serving();
    let control = pair.copy.join("global/pg_control");
    let expect = |pair: &Pair, words| {
        pair.expect_kept(&control, words);
        assert_eq!(pair.read_through(&pair.direct(), "SELECT 1"), None);
        assert_eq!(pair.read("SELECT to_regclass('later') IS NULL").unwrap(), "t");
    };
    let look_again = |pair: &Pair| pair.site.try_ctl(&["engine", "start", "--cluster", "reads"]);

    pair.restore_primary();
    expect(&pair, "ahead of the primary");
    pair.primary.sql("CREATE TABLE other AS SELECT generate_series(1, 50000)");
    look_again(&pair);
    expect(&pair, "differs from the primary's");
    pair.recycle_wal();
    look_again(&pair);
    expect(&pair, "is kept");

    fs::remove_dir_all(&pair.copy).unwrap();
    pair.commits = 1;
    pair.serving();
}

pub fn the_only_copy_of_later_commits_outlasts_the_primarys_wal() {
    let mut pair = Pair::new();
    pair.serving();
    pair.back_up_primary();
    pair.serving();
    pair.site.ctl(&["engine", "stop", "--cluster", "reads"]);
    pair.restore_primary();
    pair.recycle_wal();
    pair.site.try_ctl(&["engine", "start", "--cluster", "reads"]);
    pair.expect_kept(&pair.copy.join("global/pg_control"), "may have commits");
}

pub fn a_standby_with_a_record_of_format_1_is_adopted_and_never_deleted() {
    let mut pair = Pair::new();
    let first = pid_of(&pair.serving());
    pair.site.stop(Signal::SIGTERM);
    let id = pair.primary.sql("SELECT system_identifier FROM pg_control_system()");
    let record = include_str!("../../controllers/tests/fixtures/standby-v1.json")
        .replace("/srv/pg/reads", pair.copy.to_str().unwrap())
        .replace("7589921480316104733", &id);
    pair.site.write("state/clusters/reads/standby.json", &record);
    pair.site.start();
    assert_eq!(pid_of(&pair.serving()), first);

    // Such a standby makes a slot of its own, which would never move.
    pair.read_through(&pair.direct(), "ALTER SYSTEM SET wal_receiver_create_temp_slot = on")
        .unwrap();
    pair.read_through(&pair.direct(), "SELECT pg_reload_conf()").unwrap();
    wait_until("it has a slot", || pair.slots() == "2");
    pair.serving();
    assert_eq!(pair.primary.sql("SELECT count(restart_lsn) FROM pg_replication_slots"), "1");

    pair.site.ctl(&["engine", "stop", "--cluster", "reads"]);
    pair.recycle_wal();
    pair.site.try_ctl(&["engine", "start", "--cluster", "reads"]);
    pair.expect_kept(&pair.copy.join("global/pg_control"), "an earlier release");
}

pub fn a_directory_beside_the_private_cluster_stays() {
    let mut site = Site::new("{version: 1, engine: {mode: launch}}");
    fs::create_dir_all(site.path("state/cluster.new")).unwrap();
    site.write("state/cluster.new/PG_VERSION", "theirs");
    site.start();
    site.wait_for("the server", |status| status["engine"]["state"] == "running");
    assert!(site.path("state/cluster.new/PG_VERSION").exists());
}
