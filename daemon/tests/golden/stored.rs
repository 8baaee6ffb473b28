//! The state directory, the history and a recording, as the release wrote them.

use std::fs;
use std::path::Path;
use std::process::Command;
use std::time::UNIX_EPOCH;

use nix::sys::signal::Signal;
use numasteer_testkit::{Site, run, wait_until};
use serde_json::{Value, json};

use crate::expected::{self, Same, assert_json};

/// Kills the daemon, so that its undo records are there too, and saves what it wrote.
pub fn keep(site: &mut Site) {
    let end = UNIX_EPOCH.elapsed().unwrap().as_secs() + 2;
    fs::write(expected::path("stored-until.txt"), format!("{end}\n")).unwrap();
    // The history is written every 9 s.
    wait_until("that time is stored", || UNIX_EPOCH.elapsed().unwrap().as_secs() > end + 12);
    site.stop(Signal::SIGKILL);
    let kept = expected::path("state");
    fs::create_dir_all(&kept).unwrap();
    let mut find = Command::new("find");
    find.args([".", "(", "-name", "*.json", "-o", "-name", "history.db*", ")"]);
    find.args(["-exec", "cp", "--parents", "-t"]).arg(kept).args(["{}", "+"]);
    run(find.current_dir(site.path("state")));
}

fn site_with_stored_state() -> Site {
    let site = Site::new("version: 1");
    run(Command::new("cp").arg("-r").arg(expected::path("state")).arg(site.path("state")));
    site
}

fn time(seconds_before_the_end: u64) -> String {
    let end: u64 =
        fs::read_to_string(expected::path("stored-until.txt")).unwrap().trim().parse().unwrap();
    let at = format!("--date=@{}", end - seconds_before_the_end);
    run(Command::new("date").args(["--utc", "--iso-8601=seconds", &at]))
}

fn assert_history_is_whole(site: &Site) {
    let (start, end) = (time(3600), time(0));
    assert_json("status-at.json", Same::Values, &site.json(&["status", "--at", &end]));
    let history = site.json(&["history", "--since", &start, "--until", &end]);
    assert_json("history-since.json", Same::Values, &history);
    site.ctl(&["report", "--since", &start, "--until", &end, "--html", "page.html"]);
    let page = fs::read_to_string(site.path("page.html")).unwrap();
    assert!(page.contains("<svg") && page.contains("placement.move_budget"), "{page}");
    fs::remove_file(site.path("page.html")).unwrap();
}

#[test]
fn stored_state_is_in_force_and_its_history_stays_whole() {
    let mut site = site_with_stored_state();
    assert_history_is_whole(&site);
    let attach = |name| json!({"engine": {"mode": "attach", "data_dir": site.path(name)}});
    let clusters = json!({"main": attach("main"), "reads": attach("reads")});
    site.write("policy.yaml", &json!({"version": 1, "clusters": clusters}).to_string());
    site.start();
    let status = site.status();
    let [main, reads] = [0, 1].map(|at| &status["clusters"][at]);
    assert_eq!(status["overrides"], json!({"placement.move_budget": "100MB/s"}));
    assert_eq!(main["pins"][0]["database"], "postgres");
    assert_eq!([&main["paused"], &reads["paused"]], [false, true]);
    assert!(!site.log().contains(".json"), "{}", site.log());
    site.ctl(&["resume"]);
    assert_history_is_whole(&site);
}

#[test]
fn a_recording_is_replayed_and_forecast_from() {
    let (site, file) = (Site::new("version: 1"), expected::path("two-clusters.rec"));
    let file = Path::to_str(&file).unwrap();
    let [replay, forecast]: [Value; 2] =
        [&["replay", file][..], &["forecast", "--recording", file]].map(|words| site.json(words));
    assert_json("replay.json", Same::Types, &replay);
    assert_json("forecast.json", Same::Types, &forecast);
    assert_json(
        "observations.json",
        Same::Values,
        &json!([replay["observations"].as_u64().unwrap()]),
    );
}
