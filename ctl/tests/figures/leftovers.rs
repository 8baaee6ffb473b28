//! What a command leaves when it is killed, and what it removes or replaces.

use std::fs;
use std::os::unix::process::CommandExt;
use std::process::{Child, Stdio};

use nix::sys::signal::{Signal, killpg};
use numasteer_linux::steering::process::{self, Process};
use numasteer_model::Pid;
use numasteer_testkit::{Cluster, PLAIN, Place, Site, assert_fails, wait_for, wait_until};

const LIVE: &str = "bench compare --live observe-only observe-only --no-host -D theirs/data";

fn spawn(site: &Site, line: &str) -> Child {
    let mut ctl = site.ctl_command();
    ctl.args(line.split(' ')).env("TMPDIR", site.path("tmp")).process_group(0);
    ctl.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap()
}

fn descendants(of: Pid) -> Vec<Process> {
    let children = process::children(of).unwrap_or_default().into_iter();
    children.flat_map(|it| Process::find(it).into_iter().chain(descendants(it))).collect()
}

/// As `kill -9 %1` does. It returns once all that the command had started has ended.
fn kill_job(mut command: Child) {
    let started = descendants(Pid(command.id()));
    killpg(nix::unistd::Pid::from_raw(command.id() as i32), Signal::SIGKILL).unwrap();
    command.wait().unwrap();
    wait_until("what it started has ended", || !started.iter().any(Process::is_alive));
}

fn site_with_server() -> (Site, Cluster) {
    let site = Site::new(PLAIN);
    fs::create_dir(site.path("tmp")).unwrap();
    let cluster = Cluster::running(&site, Place::Host);
    (site, cluster)
}

fn await_own_daemon(site: &Site) {
    let log = || fs::read_to_string(site.path("state/compare/daemon.log")).unwrap_or_default();
    wait_until("a policy is on trial", || log().contains("on trial"));
}

fn is_empty(site: &Site, dir: &str) -> bool {
    fs::read_dir(site.path(dir)).unwrap().next().is_none()
}

#[test]
fn a_killed_live_comparison_leaves_no_daemon() {
    let (site, _cluster) = site_with_server();
    let comparing = spawn(&site, &format!("{LIVE} --duration 1h"));
    await_own_daemon(&site);
    kill_job(comparing);
    assert!(is_empty(&site, "state"));

    // Even if its worker is killed in the same stroke.
    let mut comparing = spawn(&site, &format!("{LIVE} --duration 1h"));
    await_own_daemon(&site);
    let started = descendants(Pid(comparing.id()));
    started[0].signal(Signal::SIGKILL).unwrap();
    comparing.wait().unwrap();
    wait_until("the daemon has ended", || !started.iter().any(Process::is_alive));
}

#[test]
fn a_killed_forecast_or_sweep_leaves_no_process_database_or_file() {
    let (site, cluster) = site_with_server();
    let forecasting = spawn(&site, "forecast --data-dir theirs/data --duration 1h");
    wait_for("its daemon runs", || {
        let mut dirs = fs::read_dir(site.path("tmp")).unwrap().flatten();
        dirs.find(|dir| dir.path().join("state/control.sock").exists())
    });
    kill_job(forecasting);

    let line = "bench sweep -D theirs/data --scale 1 -c 1 --workload read-only --duration 1h";
    let sweeping = spawn(&site, line);
    let clients = "SELECT count(*) FROM pg_stat_activity WHERE query LIKE 'SELECT abalance%'";
    wait_until("its client runs", || cluster.sql(clients) == "1");
    kill_job(sweeping);
    assert_eq!(cluster.sql("SELECT datname FROM pg_database WHERE datname ~ 'numasteer'"), "");
    assert!(is_empty(&site, "tmp"));
}

#[test]
fn a_killed_comparison_under_pgbench_gives_the_daemon_its_policy_back() {
    let (mut site, cluster) = site_with_server();
    let engine = serde_json::json!({"mode": "attach", "data_dir": cluster.data_dir});
    for (file, strategy) in [("policy.yaml", "adaptive"), ("other.yaml", "off")] {
        site.write(file, &format!("engine: {engine}\nplacement: {{strategy: {strategy}}}"));
    }
    site.start();
    let comparing = spawn(&site, "bench compare other.yaml policy.yaml --scale 1 --warm-up 1h");
    site.wait_for_strategy("off");
    kill_job(comparing);
    site.wait_for_strategy("adaptive");
}

#[test]
fn a_directory_that_the_command_did_not_make_is_never_removed() {
    let (site, _cluster) = site_with_server();
    fs::create_dir_all(site.path("state/compare")).unwrap();
    site.write("state/compare/dump.sql", "precious");
    let line = format!("{LIVE} --runs 4 --duration 1 --warm-up 1");
    let refused = site.try_ctl(&Vec::from_iter(line.split(' ')));
    assert!(site.path("state/compare/dump.sql").exists());
    assert_fails(&refused, 2, "has files that are not ours");

    // A crash had left the directory, and the dump was saved there later.
    site.write("state/compare/idle.yaml", PLAIN);
    let comparing = spawn(&site, &format!("{LIVE} --duration 1h"));
    await_own_daemon(&site);
    kill_job(comparing);
    assert!(site.path("state/compare/dump.sql").exists());
}

#[test]
fn a_result_or_a_page_replaces_no_other_kind_of_file() {
    let site = Site::new(PLAIN);
    let result = include_str!("../fixtures/sweep-v1.json");
    site.write("result.json", result);
    site.write("index.html", "<!doctype html><title>Ours</title>");
    for (line, words) in [
        ("bench report result.json --html result.json", "is not a page"),
        ("bench sweep -D none -o index.json", "index.html exists and is not a sweep's"),
        ("bench sweep -D none -o policy.yaml", "policy.yaml exists and is not a sweep's"),
    ] {
        assert_fails(&site.try_ctl(&Vec::from_iter(line.split(' '))), 2, words);
    }
    assert_eq!(fs::read_to_string(site.path("result.json")).unwrap(), result);
    site.ctl(&["bench", "report", "result.json", "--html", "result.html"]);
    let again = site.try_ctl(&["bench", "sweep", "-D", "none", "-o", "result.json"]);
    assert_fails(&again, 1, "no server runs");
}
