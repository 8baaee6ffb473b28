//! A standby beside a real primary, through every fault that takes no second node.

mod answers;
mod deleting;
mod faults;
mod no_daemon;
mod operator;
mod pair;
mod primarys_safety;
mod registry;
mod small_disk;

use std::process::Command;

use libtest_mimic::{Arguments, Trial};

/// These tests mostly wait, so more of them run at once than there are cores.
const AT_ONCE: usize = 6;

macro_rules! trials {
    ($($module:ident::$name:ident => $can_run:expr,)*) => {
        vec![$(trial(concat!(stringify!($module), "::", stringify!($name)), $module::$name, $can_run)),*]
    };
}

/// Each has a new thread, since it may give that a mount namespace.
fn trial(name: &'static str, test: fn(), can_run: bool) -> Trial {
    let run = move || {
        let thread = std::thread::Builder::new().name(name.into()).spawn(test)?;
        thread.join().map_err(|_| "it panicked; see above".into())
    };
    Trial::test(name, run).with_ignored_flag(!can_run)
}

fn main() {
    let unshare = Command::new("unshare").args(["--mount", "true"]).output();
    let mounts = unshare.is_ok_and(|output| output.status.success());
    let two_cores = std::thread::available_parallelism().is_ok_and(|cpus| cpus.get() > 1);
    let steers = two_cores && numasteer_testkit::can_weigh();
    // The longest come first.
    let trials = trials![
        operator::nothing_is_lost_and_no_reader_is_misled => mounts,
        registry::a_pause_a_stop_a_stall_a_kill_and_a_rollback_release_every_controller => steers,
        faults::no_kill_or_restart_loses_a_commit_and_removal_leaves_no_slot => true,
        faults::one_that_lags_or_hangs_takes_no_readers_and_one_left_behind_is_copied_again => true,
        faults::it_gives_way_where_it_could_harm_the_primary => true,
        faults::a_directory_that_is_not_its_own_is_left_alone => true,
        no_daemon::a_new_reject_line_holds_and_then_the_standby_stops => true,
        no_daemon::a_primary_that_restarts_with_higher_limits_has_no_standby_to_hoard_wal => true,
        no_daemon::the_standby_does_not_outlive_its_guard => true,
        answers::the_settings_of_a_launched_primary_reach_the_standby => true,
        answers::keepalives_are_the_primarys => true,
        answers::serializable_readers_go_to_the_primary => true,
        answers::status_names_the_unlogged_tables => true,
        answers::a_revoked_certificate_is_refused => true,
        answers::a_certificate_that_is_a_link_is_served_and_renewed => true,
        answers::a_standby_that_may_not_stream_stops_rather_than_keep_old_passwords => true,
        answers::a_name_that_makes_the_socket_too_long_is_refused_with_the_cause => true,
        deleting::a_backup_of_a_promoted_standby_that_is_restored_in_place_stays => true,
        deleting::the_old_directory_of_pg_upgrade_stays => true,
        deleting::a_dump_in_a_former_standbys_directory_stays => true,
        deleting::a_dump_among_the_standbys_own_files_keeps_the_copy => true,
        deleting::the_copy_of_another_cluster_stays_when_it_is_moved_aside => true,
        deleting::a_standby_of_a_restored_primary_is_stopped_and_kept => true,
        deleting::the_only_copy_of_later_commits_outlasts_the_primarys_wal => true,
        deleting::a_standby_with_a_record_of_format_1_is_adopted_and_never_deleted => true,
        deleting::a_directory_beside_the_private_cluster_stays => true,
        primarys_safety::a_load_that_fits_with_no_standby_fits_with_one => mounts,
        primarys_safety::room_stays_on_the_state_directorys_disk => mounts,
        primarys_safety::the_primarys_logs_count_towards_a_copy => mounts,
        primarys_safety::unlogged_tables_do_not_count_towards_a_copy => mounts,
        primarys_safety::wal_is_held_between_the_copy_and_the_first_stream => true,
        primarys_safety::it_acknowledges_no_commit_with_a_daemon_that_is_frozen_or_stopped => true,
        primarys_safety::the_last_slot_or_sender_is_left => true,
        primarys_safety::a_standby_that_memory_cannot_hold_is_refused => true,
    ];
    let mut arguments = Arguments::from_args();
    arguments.test_threads.get_or_insert(AT_ONCE);
    libtest_mimic::run(&arguments, trials).exit();
}
