//! Nothing runs unguarded.

use nix::sys::signal::Signal;
use numasteer_testkit::wait_until;

use crate::pair::Pair;

fn without_daemon() -> Pair {
    let mut pair = Pair::new();
    pair.serving();
    pair.site.stop(Signal::SIGTERM);
    pair
}

pub fn a_new_reject_line_holds_and_then_the_standby_stops() {
    let pair = without_daemon();
    let gets_in = |database| {
        pair.read_through(&format!("{} dbname={database}", pair.direct()), "SELECT 1").is_some()
    };
    assert!(gets_in("template1"));
    pair.shell(
        "echo 'local template1 all reject' | cat - data/pg_hba.conf >hba; mv hba data/pg_hba.conf",
    );
    pair.primary.sql("SELECT pg_reload_conf()");
    wait_until("the login is refused", || !gets_in("template1"));
    wait_until("the standby has ended", || pair.standby().is_none() && pair.slots() == "0");
}

pub fn a_primary_that_restarts_with_higher_limits_has_no_standby_to_hoard_wal() {
    let mut pair = without_daemon();
    pair.primary.sql("ALTER SYSTEM SET max_connections = 150");
    // A smart shutdown waits for every session, so the guard must end its own.
    numasteer_testkit::send(pair.primary.pid().0.into(), Signal::SIGTERM);
    wait_until("the primary has stopped", || {
        !pair.primary.data_dir.join("postmaster.pid").exists()
    });
    pair.primary.start();
    wait_until("the standby has ended", || pair.standby().is_none());
    assert_eq!(pair.slots(), "0");
    pair.site.start();
    pair.serving();
}

pub fn the_standby_does_not_outlive_its_guard() {
    let mut pair = without_daemon();
    // A paused standby runs no `restore_command`.
    assert!(pair.read_through(&pair.direct(), "SELECT pg_wal_replay_pause()").is_some());
    pair.commit();
    let state = || pair.read_through(&pair.direct(), "SELECT pg_get_wal_replay_pause_state()");
    wait_until("replay is paused", || state().is_some_and(|it| it == "paused"));
    pair.guard().expect("a guard").signal(Signal::SIGKILL).unwrap();
    wait_until("the standby has ended", || pair.standby().is_none() && pair.slots() == "0");
    pair.site.start();
    pair.serving();

    // With a daemon, that is not taken for an operator's stop.
    for _ in 0..3 {
        let guard = pair.guard().expect("a guard");
        guard.signal(Signal::SIGKILL).unwrap();
        wait_until("there is another guard", || pair.guard().is_some_and(|it| it != guard));
        pair.serving();
    }
}
