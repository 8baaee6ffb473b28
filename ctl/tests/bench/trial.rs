//! `bench compare --live`, and what it leaves in force however it ends.

use std::fs;
use std::process::Child;

use nix::sys::signal::Signal;
use numasteer_linux::steering::process::{self, Process};
use numasteer_model::Pid;
use numasteer_testkit::{Site, send};
use serde_json::{Value, json};

use crate::{
    CLUSTER, LAUNCH, POOLER, assert_says, ended, expect, launched, server_without_daemon, spawn,
};

const ENDLESS: &str = "bench compare --live confine.yaml interleave.yaml --duration 1h";

fn site() -> Site {
    let site = launched(LAUNCH);
    for strategy in ["confine", "interleave"] {
        site.write(&format!("{strategy}.yaml"), &format!("placement: {{strategy: {strategy}}}"));
    }
    site
}

fn is_original(status: &Value) -> bool {
    status["placement"]["strategy"] == "adaptive" && !status.to_string().contains("--live")
}

fn begin(site: &Site) -> Child {
    let comparing = spawn(site, ENDLESS);
    site.wait_for("a trial is in force", |status| {
        status["placement"]["strategy"] != "adaptive" && status.to_string().contains("--live")
    });
    comparing
}

#[test]
fn ctrl_c_a_lost_terminal_and_the_operator_each_end_a_trial_at_once() {
    let site = site();
    let engine = site.status()["engine"].take();
    for ending in [Signal::SIGINT, Signal::SIGHUP] {
        let comparing = begin(&site);
        assert_says(&expect(&site, 1, ENDLESS).1, "another live comparison");
        send(comparing.id().into(), ending);
        assert_says(&ended(1, comparing.wait_with_output().unwrap()).1, "interrupted");
        assert!(is_original(&site.status()));
    }
    let comparing = begin(&site);
    expect(&site, 0, "set placement.move_budget 50MB/s");
    assert!(is_original(&site.status()));
    assert_says(&ended(1, comparing.wait_with_output().unwrap()).1, "the trial has ended");
    assert_eq!(site.status()["engine"], engine);
}

#[test]
fn a_killed_comparisons_policy_is_saved_nowhere_and_lapses() {
    let site = site();
    let mut comparing = begin(&site);
    for file in ["session.json", "overrides.json"] {
        assert!(!site.path("state").join(file).exists(), "{file}");
    }
    let worker = process::children(Pid(comparing.id())).unwrap()[0];
    Process::find(worker).unwrap().signal(Signal::SIGKILL).unwrap();
    comparing.wait().unwrap();
    site.wait_for("the lease has lapsed", is_original);
}

#[test]
fn what_cannot_be_tried_live_is_refused_before_anything_changes() {
    let site = site();
    site.write("smaller.yaml", &LAUNCH.replace("32MB", "24MB"));
    site.write("pooled.yaml", &format!("{LAUNCH}{POOLER}"));
    site.write("huge.yaml", "host: {hugepages: auto}");
    for (rest, words) in [
        (
            "smaller.yaml",
            "`engine.settings` differs from the running policy's, and that needs a restart",
        ),
        ("huge.yaml", "needs a restart"),
        ("pooled.yaml", "clients would have to connect elsewhere"),
        ("confine.yaml --runs 3", "--runs 4 or more"),
        ("confine.yaml --clients 8", "cannot be used with"),
    ] {
        assert_says(
            &expect(&site, 2, &format!("bench compare --live policy.yaml {rest}")).1,
            words,
        );
    }
    expect(&site, 0, "set placement.strategy adaptive");
    assert_says(&expect(&site, 2, ENDLESS).1, "leaves no difference");
    expect(&site, 0, "pause");
    assert_says(&expect(&site, 1, ENDLESS).1, "paused");
    assert!(is_original(&site.status()));
}

#[test]
fn an_idle_server_gives_no_verdict_and_no_daemon_is_left_where_there_was_none() {
    let site = server_without_daemon();
    let brief = "--runs 4 --duration 1 --warm-up 1 --no-host --json";
    let line = format!("bench compare --live observe-only observe-only -D {CLUSTER} {brief}");
    let found: Value = serde_json::from_str(&expect(&site, 3, &line).0).unwrap();
    assert_eq!(found["reason"], "the server was idle, or nearly");
    assert_eq!(
        (&found["measures"][0]["a"], &found["seconds_needed"]),
        (&json!(null), &json!(null))
    );
    assert!(!fs::exists(site.path("state/compare")).unwrap());
}
