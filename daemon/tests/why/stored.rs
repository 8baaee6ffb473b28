//! `why` on a store that has no answer.

use std::process::Command;

use numasteer_testkit::{PLAIN, Site, assert_fails, run};

#[test]
fn a_time_that_was_not_watched_does_not_pass_for_a_healthy_one() {
    let site = Site::new(PLAIN);
    assert_fails(&site.try_ctl(&["why"]), 1, "no history is stored");
    let of_last_release = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/golden/f60d1af/state");
    run(Command::new("cp").args(["-r", of_last_release]).arg(site.path("state")));
    let all = site.json(&["why", "--since", "2000-01-01"]);
    assert_eq!(all["incidents"], serde_json::json!([]));
    assert_eq!(all["unwatched"]["main"], "numasteerd did not watch them yet");
    let before = site.ctl(&["why", "--at", "2000-01-01 03:10"]);
    assert!(before.starts_with("Nothing was recorded from 2000-01-01"), "{before}");
    assert_fails(&site.try_ctl(&["why", "--at", "1h", "--since", "2h"]), 2, "cannot be used with");
}
