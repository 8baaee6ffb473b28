use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixDatagram;
use std::time::Duration;

use nix::sys::signal::Signal;
use numasteer_testkit::{PLAIN, Site, assert_fails};

#[test]
fn a_bad_policy_exits_2_and_leaves_nothing() {
    for (policy, words) in [
        ("version: 1\nplacement: {stratgy: off}\n", "strategy"),
        ("version: 1\npools: {nodes: 200}\n", "200"),
        ("", "empty"),
    ] {
        let site = Site::new(policy);
        assert_fails(&site.daemon_command().output().unwrap(), 2, words);
        assert!(!site.path("state").exists() && !site.path("socket").exists());
    }
}

#[test]
fn a_policy_or_a_state_directory_that_others_can_write_is_refused() {
    let site = Site::new(PLAIN);
    fs::set_permissions(site.path("policy.yaml"), Permissions::from_mode(0o666)).unwrap();
    assert_fails(&site.daemon_command().output().unwrap(), 2, "writable by everyone");
    site.write("policy.yaml", PLAIN);
    fs::create_dir(site.path("state")).unwrap();
    fs::set_permissions(site.path("state"), Permissions::from_mode(0o777)).unwrap();
    assert_fails(&site.daemon_command().output().unwrap(), 1, "others can write");
}

#[test]
fn a_second_daemon_is_refused_and_the_first_goes_on() {
    let site = Site::running(PLAIN);
    let first = site.status()["daemon_pid"].clone();
    assert_fails(&site.daemon_command().output().unwrap(), 1, "another numasteerd");
    assert_fails(&site.daemon_command().arg("--release").output().unwrap(), 1, "another");
    let other = Site::new(PLAIN);
    fs::hard_link(site.path("socket"), other.path("socket")).unwrap();
    assert_fails(&other.daemon_command().output().unwrap(), 1, "another program listens");
    assert_eq!(site.status()["daemon_pid"], first);
}

#[test]
fn a_file_where_the_socket_belongs_is_left_alone() {
    let site = Site::new(PLAIN);
    site.write("socket", "precious");
    assert_fails(&site.daemon_command().output().unwrap(), 1, "not a socket");
    assert_eq!(fs::read_to_string(site.path("socket")).unwrap(), "precious");
}

#[test]
fn it_starts_after_a_kill_and_cleans_up_after_a_signal() {
    let mut site = Site::running(PLAIN);
    site.stop(Signal::SIGKILL);
    assert!(site.daemon_command().arg("--release").status().unwrap().success());
    for signal in [Signal::SIGTERM, Signal::SIGINT] {
        site.start();
        assert!(site.stop(signal).success());
        assert!(!site.path("socket").exists());
    }
}

#[test]
fn saved_state_never_blocks_a_start() {
    let mut site = Site::running(PLAIN);
    site.stop(Signal::SIGTERM);
    let unfit = r#"{"version": 1, "overrides": {"placement.strategy": "off", "pools.nodes": "200"},
        "pins": [{"database": "shop", "node": 200}]}"#;
    site.write("state/overrides.json", unfit);
    site.write("state/pause.json", "{\"version\": 1, \"pau");
    site.start();
    let status = site.wait_for_strategy("off");
    assert_eq!(status["overrides"], serde_json::json!({"placement.strategy": "off"}));
    assert_eq!(status["limitations"].to_string().matches("not in force").count(), 2);
    assert!(site.path("state/pause.json.unreadable").exists());
}

#[test]
fn systemd_hears_ready_the_watchdog_the_status_line_and_stopping() {
    let mut site = Site::new(PLAIN);
    let systemd = UnixDatagram::bind(site.path("notify")).unwrap();
    systemd.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
    let hear = |wanted: &str| {
        let mut message = [0; 512];
        while !message.starts_with(wanted.as_bytes()) {
            systemd.recv(&mut message).unwrap_or_else(|error| panic!("no {wanted}: {error}"));
        }
    };
    let mut daemon = std::process::Command::new("sh");
    let plain = site.daemon_command();
    daemon.args(["-c", "WATCHDOG_PID=$$ exec \"$@\"", "sh"]).arg(plain.get_program());
    daemon.args(plain.get_args()).current_dir(site.path(""));
    daemon.env("NOTIFY_SOCKET", site.path("notify")).env("WATCHDOG_USEC", "60000000");
    site.start_with(daemon);
    ["READY=1", "STATUS=no engine", "WATCHDOG=1"].into_iter().for_each(hear);
    site.signal(Signal::SIGTERM);
    hear("STOPPING=1");
}
