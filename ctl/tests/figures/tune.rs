//! `tune --apply` beside a real server: what it writes, and what it leaves when it is cut short.

use std::fs;
use std::process::{Child, Command, Stdio};

use nix::sys::signal::Signal;
use numasteer_linux::steering::affinity;
use numasteer_linux::steering::process::{self, Process};
use numasteer_model::Pid;
use numasteer_testkit::{Cluster, Site, assert_fails, send, wait_until};
use serde_json::Value;

use crate::{observed, pgbench};

const TUNED: &str = "policy.d/tuned.yaml";
const SCANNER: &str = "it's \"long\": #1";

/// A server on one CPU, with a scan beside short queries. They end when it stops.
fn crowded(settings: &str) -> (Site, Cluster, [Child; 2]) {
    let mut taskset = Command::new("taskset");
    taskset.args(["-c", &affinity::get(Pid(0)).unwrap().first().unwrap().to_string()]);
    let (site, cluster) = observed(settings, taskset);
    let endless = "SELECT count(*) FROM (SELECT generate_series(1, 1e12::int8)) AS endless";
    let clients = [(SCANNER, endless, "-t1"), ("web", "SELECT 1", "-R50 -T600")]
        .map(|(name, sql, options)| pgbench(&site, &cluster, name, sql, options));
    wait_until("it is crowded", || {
        site.ctl(&["doctor", "--data-dir", "theirs/data"]).contains("crowding (")
    });
    (site, cluster, clients)
}

fn words(line: &str) -> Vec<&str> {
    line.split(' ').collect()
}

fn has_class(status: &Value) -> bool {
    status["clusters"][0]["classes"][0]["name"] == "long-queries"
}

/// Returns once the class is on trial, in a comparison that would take hours.
fn begin(site: &Site) -> Child {
    let start = || {
        let mut ctl = site.ctl_command();
        ctl.args(words("tune --apply --duration 1s --turn 1s --warm-up 1s --runs 1000"));
        ctl.env("TMPDIR", site.path(""))
            .stdout(Stdio::null())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap()
    };
    let mut tuning = start();
    wait_until("the class is on trial", || {
        // On a busy machine, one second's look can miss the crowding.
        if tuning.try_wait().unwrap().is_some() {
            tuning = start();
        }
        has_class(&site.status())
    });
    tuning
}

#[test]
fn however_it_is_cut_short_the_policy_is_as_it_was() {
    let (mut site, mut cluster, clients) = crowded("");
    let assert_as_it_was = |site: &Site| {
        assert!(!has_class(&site.status()) && !site.path("policy.d").exists());
        assert_eq!(site.status()["overrides"], serde_json::json!({}));
    };

    let tuning = begin(&site);
    send(tuning.id().into(), Signal::SIGINT);
    assert_fails(&tuning.wait_with_output().unwrap(), 1, "the policy is as it was");
    assert_as_it_was(&site);

    let tuning = begin(&site);
    site.stop(Signal::SIGKILL);
    site.start();
    assert_fails(&tuning.wait_with_output().unwrap(), 1, "the policy is as it was");
    site.wait_for("the server is seen", |status| status["segment"].is_object());
    assert_as_it_was(&site);

    // With its worker killed, nothing is left to end the lease.
    let mut tuning = begin(&site);
    let worker = process::children(Pid(tuning.id())).unwrap()[0];
    Process::find(worker).unwrap().signal(Signal::SIGKILL).unwrap();
    tuning.wait().unwrap();
    site.wait_for("the lease has lapsed", |status| !has_class(status));
    assert_as_it_was(&site);

    cluster.stop();
    for mut client in clients {
        client.wait().unwrap();
    }
}

#[test]
fn the_operators_classes_are_never_replaced() {
    let (site, mut cluster, clients) = crowded("");
    fs::create_dir(site.path("policy.d")).unwrap();
    site.write(
        "policy.d/mine.yaml",
        "{weights: on, classes: [{name: mine, role: etl, weight: 5}]}",
    );
    site.write("policy.d/off.yaml", "# placement: {strategy: confine}\n");
    site.ctl(&["reload"]);
    wait_until("the class is left to the operator", || {
        let applied = site.json(&words("tune --apply --duration 1s --only classes"));
        assert!(applied["written"].is_null() && applied["attempts"][0].is_null(), "{applied}");
        let action = &applied["actions"][0];
        action["name"] == "classes"
            && action["effect"] == "by_hand"
            && action["remedy"].as_str().unwrap().contains("mine.yaml:1")
    });
    cluster.stop();
    for mut client in clients {
        client.wait().unwrap();
    }
}

#[test]
fn only_apply_writes_and_only_its_own_file() {
    let (mut site, _cluster) = observed("shared_buffers = 300MB", Command::new("env"));
    let apply = words("tune --apply --duration 1s");
    let listed = site.json(&words("tune --duration 1s -D theirs/data"));
    assert!(!site.path("policy.d").exists());
    let huge_pages =
        listed["actions"].as_array().unwrap().iter().find(|it| it["name"] == "huge_pages");
    if huge_pages.is_none_or(|action| action["apply"] != "on_evidence") {
        return eprintln!("skipped: this host has a huge page pool, or cannot do without one");
    }

    let applied = site.json(&apply);
    assert_eq!(applied["attempts"][0]["fate"], "not_compared", "{applied}");
    let text = fs::read_to_string(site.path(TUNED)).unwrap();
    assert!(text.contains("not compared") && text.contains("  hugepages: transparent\n"), "{text}");
    assert!(site.log().contains("reloaded"), "{}", site.log());
    assert!(site.json(&apply)["written"].is_null(), "a second run has nothing to add");
    assert_eq!(fs::read_to_string(site.path(TUNED)).unwrap(), text);

    let edited = text.clone() + "history: off\n";
    site.write(TUNED, &edited);
    assert_fails(&site.try_ctl(&apply), 2, "has been edited");
    assert_eq!(fs::read_to_string(site.path(TUNED)).unwrap(), edited);
    assert_fails(&site.try_ctl(&words("tune --apply -o policy.yaml")), 2, "not written by `tune`");
    assert_fails(&site.try_ctl(&words("tune --apply -o absent/tuned.yaml")), 2, "cannot write in");

    // With no daemon, and with a key that the operator has set since.
    site.stop(Signal::SIGTERM);
    site.write(TUNED, &text);
    site.write("policy.d/mine.yaml", "memory: {huge_pages: off}");
    let shown =
        site.ctl(&[&apply[..], &words("--policy policy.yaml -D theirs/data --no-host")].concat());
    assert!(shown.contains("once numasteerd runs") && shown.contains("mine.yaml:1"), "{shown}");
    assert!(!fs::read_to_string(site.path(TUNED)).unwrap().contains("huge_pages: auto"));
}
