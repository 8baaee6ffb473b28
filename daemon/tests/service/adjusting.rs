use std::fs::{self, File};
use std::io::Write;

use nix::sys::signal::Signal;
use numasteer_testkit::{PLAIN, Site, assert_fails};
use serde_json::json;

fn with_strategy(strategy: &str) -> String {
    format!("version: 1\nplacement:\n  strategy: {strategy}\n")
}

#[test]
fn overrides_pins_and_a_pause_outlive_the_daemon() {
    let mut site = Site::running(&with_strategy("confine"));
    let node = site.json(&["topology"])["nodes"][0]["id"].clone();
    site.ctl(&["set", "placement.strategy", "interleave"]);
    assert_eq!(site.status()["placement"]["strategy"], "interleave");
    site.ctl(&["pin", "--database", "it's: \"odd\"", "--node", &node.to_string()]);
    site.ctl(&["pause"]);
    site.stop(Signal::SIGKILL);
    site.start();

    let status = site.wait_for_strategy("interleave");
    assert_eq!(status["overrides"], json!({"placement.strategy": "interleave"}));
    assert_eq!((&status["pins"][0]["node"], &status["paused"]), (&node, &json!(true)));
    let text = site.ctl(&["status"]);
    for wanted in ["placement.strategy = interleave", "database it's: \"odd\" on node", "paused"] {
        assert!(text.contains(wanted), "no {wanted:?} in\n{text}");
    }

    site.ctl(&["reset", "placement"]);
    site.ctl(&["unpin", "--database", "it's: \"odd\""]);
    site.ctl(&["resume"]);
    site.stop(Signal::SIGTERM);
    site.start();
    let status = site.wait_for_strategy("confine");
    assert_eq!((&status["overrides"], &status["pins"]), (&json!({}), &json!([])));
    assert_eq!(status["paused"], false);
}

#[test]
fn a_bad_adjustment_exits_2_and_changes_nothing() {
    let site = Site::running(PLAIN);
    site.ctl(&["set", "placement.strategy", "off"]);
    let saved = fs::read(site.path("state/overrides.json")).unwrap();
    for (arguments, words) in [
        (&["set", "placement.strategy", "fastest"][..], "fastest"),
        (&["set", "placement.stratgy", "off"], "did you mean"),
        (&["set", "placement.move_budget", "-5MB/s"], "-5"),
        (&["set", "pools.nodes", "200"], "200"),
        (&["pin", "--role", "app", "--node", "200"], "no pool"),
        (&["pin", "--role", "", "--node", "0"], "needs the name"),
    ] {
        assert_fails(&site.try_ctl(arguments), 2, words);
    }
    assert_eq!(site.status()["overrides"], json!({"placement.strategy": "off"}));
    assert_eq!(fs::read(site.path("state/overrides.json")).unwrap(), saved);
}

#[test]
fn edits_and_drop_ins_are_followed_and_bad_ones_are_not() {
    let site = Site::running(PLAIN);
    site.write("policy.yaml", &with_strategy("confine"));
    site.wait_for_strategy("confine");

    for bad in ["", "version: 1\nplacement:\n  strategy: inter"] {
        site.write("policy.yaml", bad);
        let status = site.wait_for("a refusal", |status| status["last_reload_error"].is_string());
        assert_eq!(status["placement"]["strategy"], "confine");
        assert_fails(&site.try_ctl(&["reload"]), 2, "policy.yaml");
        site.write("policy.yaml", &with_strategy("confine"));
        site.wait_for("a good reload", |status| status["last_reload_error"].is_null());
    }

    fs::create_dir(site.path("policy.d")).unwrap();
    site.write("policy.d/10-local.yaml", &with_strategy("off"));
    site.wait_for_strategy("off");
    fs::remove_file(site.path("policy.d/10-local.yaml")).unwrap();
    site.wait_for_strategy("confine");
}

#[test]
fn sighup_finds_a_file_that_was_missing() {
    let site = Site::running(PLAIN);
    site.write("policy.yaml", "version: 1\nextends: base.yaml\n");
    site.wait_for("a refusal", |status| status["last_reload_error"].is_string());
    site.write("base.yaml", &with_strategy("interleave"));
    site.signal(Signal::SIGHUP);
    site.wait_for_strategy("interleave");
}

#[test]
fn the_valid_first_half_of_a_file_is_not_loaded() {
    let site = Site::running(&with_strategy("confine"));
    site.write("policy.yaml", &with_strategy("interleave"));
    site.wait_for_strategy("interleave");
    let mut file = File::create(site.path("policy.yaml")).unwrap();
    file.write_all(PLAIN.as_bytes()).unwrap();
    site.signal(Signal::SIGHUP);
    let watched = site.ctl(&["top", "--json", "--interval", "200ms", "--count", "10"]);
    assert_eq!(watched.matches("\"strategy\":\"interleave\"").count(), 10);
    file.write_all(b"placement: {strategy: off}\n").unwrap();
    drop(file);
    site.wait_for_strategy("off");
}

#[test]
fn an_applied_policy_survives_a_crash_but_not_a_stop() {
    let mut site = Site::running(PLAIN);
    site.write("other.yaml", &with_strategy("confine"));
    site.ctl(&["apply", "other.yaml"]);
    site.wait_for_strategy("confine");
    site.stop(Signal::SIGKILL);
    site.start();
    assert!(site.status()["policy_source"].as_str().unwrap().ends_with("/other.yaml"));
    site.stop(Signal::SIGTERM);
    site.start();
    assert!(site.status()["policy_source"].as_str().unwrap().ends_with("/policy.yaml"));
}

#[test]
fn a_newly_extended_file_is_followed_while_it_is_broken_or_missing() {
    let site = Site::running(PLAIN);
    let refused = |words: &'static str| {
        site.wait_for(words, |status| {
            status["last_reload_error"].as_str().is_some_and(|why| why.contains(words))
        })
    };
    fs::create_dir(site.path("fleet")).unwrap();
    site.write("fleet/base.yaml", &with_strategy("fastest"));
    site.write("policy.yaml", "version: 1\nextends: fleet/base.yaml\n");
    refused("fastest");
    site.write("fleet/base.yaml", &with_strategy("confine"));
    assert!(site.wait_for_strategy("confine")["last_reload_error"].is_null());

    site.write("fleet/base.yaml", "extends: later.yaml\n");
    refused("later.yaml: no such file");
    site.write("fleet/later.yaml", &with_strategy("interleave"));
    site.wait_for_strategy("interleave");
}

#[test]
fn the_log_has_the_value_that_was_set_unless_it_may_be_a_secret() {
    let site = Site::running(PLAIN);
    site.ctl(&["set", "placement.strategy", "off"]);
    site.ctl(&["set", "engine.settings.work_mem", "64MB"]);
    site.ctl(&["set", "engine.settings.primary_conninfo", "password=hunter2"]);
    site.ctl(&["set", "engine.settings", "{archive_command: hunter2}"]);
    assert_fails(&site.try_ctl(&["set", "engine.setings.primary_conninfo", "hunter2"]), 2, "mean");
    let log = site.log();
    for line in ["set placement.strategy = off", "work_mem = 64MB", "conninfo (value withheld)"] {
        assert!(log.contains(line), "no {line:?} in\n{log}");
    }
    assert!(!log.contains("hunter2"), "{log}");
}
