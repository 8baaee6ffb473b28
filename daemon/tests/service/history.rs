//! The history: what is stored, and what reads it with no daemon.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::UNIX_EPOCH;

use nix::sys::signal::Signal;
use nix::unistd::Uid;
use numasteer_linux::steering::process::Process;
use numasteer_model::policy::EnginePolicy;
use numasteer_postgres::account::Account;
use numasteer_testkit::{PLAIN, Site, assert_fails, wait_until};
use serde_json::Value;

const HOSTILE: &str = "<img src=x>'&";

fn now() -> u64 {
    UNIX_EPOCH.elapsed().unwrap().as_secs()
}

fn stored(site: &Site, at: &str) -> Value {
    serde_json::from_slice(&site.try_ctl(&["status", "--json", "--at", at]).stdout).unwrap()
}

fn running(status: &Value) -> f64 {
    status["pools"].as_array().into_iter().flatten().filter_map(|it| it["running"].as_f64()).sum()
}

#[test]
fn after_a_kill_the_earlier_load_is_shown_and_ten_seconds_at_most_are_lost() {
    let policy = serde_json::json!({"clusters": {HOSTILE: {"engine": {"mode": "launch"}}}});
    let mut site = Site::running(&policy.to_string());
    let engine = &site.wait_for("it runs", |it| it["engine"]["state"] == "running")["engine"];
    let text = |key: &str| engine[key].as_str().unwrap().to_owned();
    let owner = Account::for_engine(&EnginePolicy::default()).unwrap();
    let psql = |sql: &str| {
        let mut psql = owner.command(text("bin_dir") + "/psql");
        psql.args(["-h", &text("socket_dir"), "-p", &engine["port"].to_string(), "-Xc", sql]);
        psql.arg("postgres").stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap()
    };
    let mut load = psql("DO $$ BEGIN LOOP END LOOP; END $$");
    wait_until("the load is stored", || running(&stored(&site, "now")) > 0.05);
    let loaded = site.ctl(&["status", "--at", "now"]);
    let loaded_at = loaded.split_whitespace().nth(1).unwrap();
    psql("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE query ~ '^DO'")
        .wait()
        .unwrap();
    load.wait().unwrap();
    wait_until("the calm is stored", || running(&stored(&site, "now")) < 0.01);
    site.stop(Signal::SIGKILL);

    assert!(running(&stored(&site, loaded_at)) > 0.05);
    assert_eq!(site.ctl(&["status", "--at", loaded_at]), loaded);
    let records = site.ctl(&["top", "--json", "--at", loaded_at]);
    let time = |line| serde_json::from_str::<Value>(line).unwrap()["unix_time"].as_u64().unwrap();
    let times: Vec<u64> = records.lines().map(time).chain([now()]).collect();
    assert!(times.len() > 2 && times.windows(2).all(|it| it[1] - it[0] <= 10), "{times:?}");
    assert_fails(&site.try_ctl(&["status", "--at", "1h"]), 1, "the nearest record after is at");
    assert_fails(&site.try_ctl(&["status", "--at", "0s", "--cluster", "x"]), 2, HOSTILE);

    site.ctl(&["report", "--since", "1h", "--html", "page.html"]);
    let page = fs::read_to_string(site.path("page.html")).unwrap();
    for wanted in ["&lt;img src=x", "Load, in CPUs", "<polyline", "engine running"] {
        assert!(page.contains(wanted), "no {wanted} in\n{page}");
    }
    assert!(!page.contains("<img") && !page.contains("<script") && !page.contains("href=\"http"));
    assert_eq!(fs::metadata(site.path("page.html")).unwrap().mode() & 0o077, 0);
}

/// Nothing outside the controller's folder names its series.
#[test]
fn a_controllers_series_reach_the_history_and_the_report() {
    let site = Site::running("version: 1\nneighbours: [{unit: backup, weight: 5}]");
    wait_until("the neighbour is stored", || {
        stored(&site, "now")["neighbours"][0]["unit"] == "backup.service"
    });
    wait_until("its series is plotted", || {
        site.ctl(&["report", "--since", "1h", "--html", "page.html"]);
        let page = fs::read_to_string(site.path("page.html")).unwrap();
        fs::remove_file(site.path("page.html")).unwrap();
        page.contains("Neighbours that had their limits")
    });
    assert!(site.ctl(&["status", "--at", "now"]).contains("NEIGHBOUR"));
}

#[test]
fn changes_outlast_the_daemon_and_strangers_cannot_read_them() {
    let mut site = Site::running(PLAIN);
    site.ctl(&["set", "engine.settings.primary_conninfo", "password=hunter2"]);
    site.ctl(&["set", "pools.assign", "role"]);
    site.ctl(&["reset", "pools"]);
    site.write("policy.yaml", "placement: {strategy: off}");
    site.wait_for_strategy("off");
    site.stop(Signal::SIGTERM);
    site.start();
    site.stop(Signal::SIGTERM);

    let told = site.ctl(&["history", "--since", "1h"]);
    let mut rest = &*told;
    for wanted in [
        "gap: nothing was recorded for",
        "set pools.assign = role",
        "reset pools.assign",
        "changed in placement",
        "numasteerd stopped",
    ] {
        rest =
            rest.split_once(wanted).unwrap_or_else(|| panic!("no {wanted} in turn in\n{told}")).1;
    }
    assert!(!(told + &site.ctl(&["status", "--at", "now"])).contains("hunter2"));
    assert_eq!(site.json(&["history", "--since", "1h"])["decisions"], serde_json::json!([]));

    if Uid::effective().is_root() {
        fs::copy(site.ctl_command().get_program(), site.path("ctl")).unwrap();
        let mut stranger = Command::new(site.path("ctl"));
        stranger.uid(65_534).gid(65_534).args(["status", "--at", "now", "--state-dir"]);
        assert_fails(&stranger.arg(site.path("state")).output().unwrap(), 1, "permission denied");
    }
}

#[test]
fn off_stores_nothing_and_no_trouble_with_the_store_stops_the_daemon() {
    let site = Site::running("history: off");
    site.ctl(&["pause"]);
    assert_fails(&site.try_ctl(&["history", "--since", "1h"]), 1, "no history is stored");
    assert!(!site.path("state/history").exists());

    let is_failing = |status: &Value| status["limitations"].to_string().contains("not stored");
    fs::write(site.path("state/history"), "in the way").unwrap();
    site.ctl(&["set", "history.keep", "2d"]);
    site.wait_for("it says so", is_failing);

    fs::remove_file(site.path("state/history")).unwrap();
    fs::create_dir(site.path("state/history")).unwrap();
    fs::write(site.path("state/history/history.db"), [0xa5; 9000]).unwrap();
    site.ctl(&["set", "history.size", "2MB"]);
    site.wait_for("it is stored again", |status| !is_failing(status));
    assert!(site.ctl(&["history", "--since", "1h"]).contains("set history.keep = 2d"));
    assert!(site.log().contains("the history is damaged"));
}

#[test]
fn the_stores_process_is_replaced_if_killed_and_ends_only_with_the_history_or_the_daemon() {
    let mut site = Site::running(PLAIN);
    let writer_of = |site: &Site, keep: &str| {
        site.ctl(&["set", "history.keep", keep]);
        wait_until("the change is stored", || {
            let told = site.try_ctl(&["history", "--since", "1h"]).stdout;
            String::from_utf8_lossy(&told).contains(&format!("set history.keep = {keep}"))
        });
        Process::find(site.helper("--store").unwrap()).unwrap()
    };
    let first = writer_of(&site, "2d");
    first.signal(Signal::SIGTERM).unwrap();
    assert_eq!(writer_of(&site, "3d"), first);

    first.signal(Signal::SIGKILL).unwrap();
    wait_until("it has died", || !first.is_alive());
    let second = writer_of(&site, "4d");
    assert_ne!(second, first);
    site.ctl(&["set", "history", "off"]);
    wait_until("it lets go of the files", || !second.is_alive());

    site.ctl(&["reset", "history"]);
    let third = writer_of(&site, "5d");
    site.stop(Signal::SIGKILL);
    wait_until("it ends", || !third.is_alive());
}
