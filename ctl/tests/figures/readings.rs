//! `status`, and the stored history.

use std::process::Command;
use std::time::UNIX_EPOCH;

use numasteer_history::Reader;
use numasteer_model::history::Span;
use numasteer_testkit::{PLAIN, Site, assert_fails, complaint, wait_for};

use crate::{observed, pgbench};

fn now() -> u64 {
    UNIX_EPOCH.elapsed().unwrap().as_secs()
}

/// Each record that has a throughput, with its transactions.
fn transactions(site: &Site) -> Vec<(Span, f64)> {
    let mut records = Vec::new();
    let reader = Reader::open(&site.path("state")).unwrap();
    let always = Span { since: 0, until: now() + 60 };
    let read = reader.figures(always, |span, figures| {
        records.extend(figures.0.values().filter_map(|it| Some((span, it.tps.total()?))));
    });
    read.map(|()| records).unwrap()
}

#[test]
fn transactions_are_stored_for_the_time_in_which_they_ran() {
    let (site, cluster) = observed("", Command::new("env"));
    let began = now();
    // A backend that reads no table adds to the server's count only when it ends.
    let load = pgbench(&site, &cluster, "load", "TABLE pg_am", "-R1000 -t10000").wait();
    assert!(load.unwrap().success());
    let ended = now();
    let records = wait_for("the load, and a quiet time after it, are stored", || {
        let is_stored = site.path("state/history/history.db").exists();
        let records = Some(()).filter(|()| is_stored).map(|()| transactions(&site))?;
        // One busy transaction has the counter read, so the test need not wait 2 minutes.
        if now() > ended + 25 {
            cluster.sql("DO $$BEGIN WHILE clock_timestamp() < now() + '3s' LOOP END LOOP; END$$");
        }
        records.iter().any(|(span, _)| span.since > ended + 15).then_some(records)
    });
    let within = |since, until| -> f64 {
        let its = records.iter().filter(|(span, _)| span.until > since && span.since < until);
        its.map(|(_, transactions)| transactions).sum()
    };
    assert!((10_000.0..10_500.0).contains(&within(0, u64::MAX)), "{records:?}");
    assert!(within(began, ended + 1) > 8000.0, "{began} to {ended}: {records:?}");
    let mut quiet = records.iter().filter(|(span, _)| span.since > ended + 15);
    assert!(quiet.all(|(_, count)| *count < 100.0), "{began} to {ended}: {records:?}");
    site.wait_for("an idle server has no remote share", |status| status["remote_share"].is_null());
}

#[test]
fn each_line_of_status_says_one_thing() {
    let (site, _cluster) = observed("shared_buffers = 1GB", Command::new("env"));
    site.wait_for("pages are found", |status| status["nodes"][0]["segment_bytes"].is_u64());
    let text = site.ctl(&["status"]);
    assert!(text.contains("Placement  off: the policy moves no page\n"), "{text}");
    assert!(text.contains("MB of it resident") && text.contains("RESIDENT"), "{text}");
    assert!(!text.contains("SEGMENT"), "{text}");
}

#[test]
fn a_time_from_the_servers_log_is_read_in_its_zone() {
    let site = Site::running(PLAIN);
    site.ctl(&["pause"]);
    let at = |zone: &str| {
        let mut status = site.ctl_command();
        status.env("TZ", "UTC").args(["status", "--at", &format!("2026-03-01 03:10:02 {zone}")]);
        status.output().unwrap()
    };
    site.wait_for("it is stored", |_| complaint(&at("UTC")).contains("nearest record"));
    for (zone, utc) in [("CET", "03-01T02"), ("GMT", "03-01T03"), ("+04", "02-28T23")] {
        assert_fails(&at(zone), 1, &format!("nothing was recorded at 2026-{utc}:10:02Z"));
    }
    assert_fails(&at("CST"), 2, "the zone CST is ambiguous");
}
