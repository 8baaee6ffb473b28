//! Servers that somebody else set up: looking at them, sizing them, and not launching over them.
//! A test whose needs this machine does not meet is shown as ignored.

mod activity;
mod attaching;
mod classes;
mod clusters;
mod harmless;
mod huge_pages;
mod launching;
mod letting_go;
mod memory_guard;
mod recording;
mod sizing;
mod strangers;

use std::path::Path;
use std::process::Command;

use libtest_mimic::{Arguments, Trial};
use numasteer_testkit::{Place, programs_of};

/// Each test, named by its path and its arguments, and whether it can run.
macro_rules! trials {
    ($($test:path $([$($argument:expr),+])? => $can_run:expr,)+) => {
        vec![$(
            Trial::test(concat!(stringify!($test) $($(, "::", stringify!($argument))+)?), || {
                $test($($($argument),+)?);
                Ok(())
            })
            .with_ignored_flag(!$can_run),
        )+]
    };
}

fn main() {
    use Place::{Container, Host, Namespace};
    let succeeds = |command: &mut Command| command.output().is_ok_and(|it| it.status.success());
    let unshare = succeeds(Command::new("unshare").args(["-pfmi", "--mount-proc", "true"]));
    let has_pool = |size| Path::new(&format!("/sys/kernel/mm/hugepages/hugepages-{size}")).exists();
    let (pool, gigabyte_pool) = (has_pool("2048kB"), has_pool("1048576kB"));
    let [has_14, has_15, has_16, has_17, has_18] =
        [14, 15, 16, 17, 18].map(|major| programs_of(major).is_some());
    let io_uring = std::fs::read_to_string("/proc/sys/kernel/io_uring_disabled")
        .is_ok_and(|disabled| disabled.trim() == "0");
    let root = numasteer_testkit::can_weigh();
    let two_cores = std::thread::available_parallelism().is_ok_and(|cpus| cpus.get() > 1);
    let collapses = huge_pages::can_collapse();
    let trials = trials![
        huge_pages::a_segment_is_collapsed_as_it_fills[Host] => collapses,
        huge_pages::a_segment_is_collapsed_as_it_fills[Container] => collapses && unshare,
        huge_pages::the_operator_wins_and_status_says_why => collapses,
        activity::an_idle_client_is_altered_by_a_new_name_and_only_stirred_by_a_statement => root,
        activity::the_feed_shows_what_the_server_does[14, Host] => root && has_14,
        activity::the_feed_shows_what_the_server_does[15, Host] => root && has_15,
        activity::the_feed_shows_what_the_server_does[16, Host] => root && has_16,
        activity::the_feed_shows_what_the_server_does[17, Host] => root && has_17,
        activity::the_feed_shows_what_the_server_does[18, Host] => root && has_18,
        activity::the_feed_shows_what_the_server_does[15, Container] => root && unshare,
        activity::classes_go_by_time_lists_and_maintenance[14] => root && has_14,
        activity::classes_go_by_time_lists_and_maintenance[17] => root && has_17,
        activity::an_io_worker_does_not_read_at_the_heaviest_weight => root && has_18,
        activity::a_pool_gets_every_slot_and_the_log_stays_quiet => root,
        classes::a_backend_and_its_workers_have_the_weight_of_its_names[Host] => root,
        classes::a_backend_and_its_workers_have_the_weight_of_its_names[Container] => root && unshare,
        classes::a_kill_is_made_good_and_the_operator_wins => root,
        classes::groups_and_patterns_match_and_a_misspelt_name_is_reported => root,
        classes::whoever_holds_others_up_is_lifted => root,
        classes::a_report_gives_way_and_a_lock_holder_goes_first_until_we_let_go => root,
        classes::what_all_depend_on_is_never_lowered => root,
        classes::nothing_changes_where_it_may_not_and_status_says_why => root,
        classes::doctor_suggests_a_class_that_the_daemon_takes => root,
        memory_guard::a_query_is_reported_spared_by_a_pause_and_then_cancelled => root,
        memory_guard::a_parallel_query_is_cancelled_and_an_idle_session_ended[Host] => root,
        memory_guard::a_parallel_query_is_cancelled_and_an_idle_session_ended[Container] => root && unshare,
        letting_go::every_way_frees_the_same_things_on_a_full_disk => root && unshare && two_cores,
        letting_go::a_lock_holder_is_lifted_on_a_full_disk => root && unshare,
        letting_go::a_purge_deletes_only_what_is_ours_and_of_no_more_use => true,
        strangers::no_priority_is_gained_until_root_names_the_server => root && unshare,
        strangers::no_huge_pages_are_planned_and_no_attachment_is_taken => unshare && pool,
        harmless::looking_leaves_a_live_server_as_it_was[Host] => true,
        harmless::looking_leaves_a_live_server_as_it_was[Namespace] => unshare,
        harmless::looking_leaves_a_live_server_as_it_was[Container] => unshare,
        harmless::looking_leaves_a_stopped_cluster_as_it_was => true,
        launching::anothers_server_is_not_launched_over[Namespace] => unshare,
        launching::anothers_server_is_not_launched_over[Container] => unshare,
        launching::a_server_without_its_lock_file_is_not_launched_over => true,
        launching::a_single_user_server_is_waited_for => true,
        launching::a_server_out_of_sight_counts_as_live => unshare,
        launching::our_own_crashed_server_is_restarted_with_little_in_sight => unshare,
        launching::a_restart_is_rehearsed_with_the_clusters_own_files => true,
        launching::io_uring_gets_its_descriptors => has_18 && io_uring,
        launching::version_14_is_refused_by_name => has_14,
        attaching::a_second_cluster_does_not_displace_the_first => unshare,
        attaching::a_container_is_found_by_its_volume => unshare,
        clusters::they_come_and_go_and_a_frozen_one_delays_no_other => unshare,
        clusters::commands_are_about_the_one_that_is_named => unshare,
        clusters::huge_pages_are_planned_for_all_even_before_they_start => unshare && pool,
        recording::a_recording_replays_for_anyone_and_can_leave_names_out => unshare,
        sizing::pending_changes_are_provided_for[Host] => pool,
        sizing::pending_changes_are_provided_for[Container] => pool && unshare,
        sizing::a_server_that_takes_no_huge_pages_gets_none[Host] => pool,
        sizing::a_server_that_takes_no_huge_pages_gets_none[Container] => pool && unshare,
        sizing::the_servers_page_size_is_used[Host] => gigabyte_pool,
        sizing::the_servers_page_size_is_used[Container] => gigabyte_pool && unshare,
        sizing::large_wal_segments_are_counted => pool,
        sizing::other_versions_are_sized_running_and_stopped[14] => pool && has_14,
        sizing::other_versions_are_sized_running_and_stopped[18] => pool && has_18,
    ];
    libtest_mimic::run(&Arguments::from_args(), trials).exit();
}
