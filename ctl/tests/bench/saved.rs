//! Commands that read saved results.

use numasteer_testkit::{PLAIN, Site};
use serde_json::{Value, json};

use crate::{assert_says, expect, json_of, read};

/// A short sweep in format 1, with stand-ins for its host facts.
const FORMAT_1: &str = include_str!("../fixtures/sweep-v1.json");

fn site_with(change: impl FnOnce(&mut Value)) -> Site {
    let site = Site::new(PLAIN);
    let mut sweep: Value = serde_json::from_str(FORMAT_1).unwrap();
    change(&mut sweep);
    site.write("before.json", FORMAT_1);
    site.write("after.json", &sweep.to_string());
    site
}

fn each_run(sweep: &mut Value, mut change: impl FnMut(usize, f64) -> f64) {
    for point in sweep["points"].as_array_mut().unwrap() {
        for (index, run) in point["runs"].as_array_mut().unwrap().iter_mut().enumerate() {
            run["tps"] = change(index, run["tps"].as_f64().unwrap()).into();
        }
    }
}

#[test]
fn a_result_of_format_1_opens() {
    let (report, _) = expect(&site_with(|_| ()), 0, "bench report before.json");
    assert_says(&report, "peak of 460 tps at 4 clients; knee at 4 (2 × cores is 4). No collapse.");
}

#[test]
fn a_cliff_is_reported_with_what_it_is_made_of() {
    let site = site_with(|sweep| sweep["points"][2]["runs"] = json!([{"tps": 115.0, "failed": 0}]));
    let (report, _) = expect(&site, 0, "bench report after.json");
    assert_says(&report, "Collapse from 32, to 25% of the peak");
    assert_says(&report, "What the cliff is made of, at 32 direct clients:\n   87% row locks");
}

#[test]
fn a_fall_that_noise_could_explain_is_not_called_no_collapse() {
    let runs: Value =
        [40.0, 46.0, 430.0].iter().map(|tps| json!({"tps": tps, "failed": 0})).collect();
    let site = site_with(|sweep| sweep["points"][2]["runs"] = runs);
    let (report, _) = expect(&site, 0, "bench report after.json");
    assert_says(&report, "Inconclusive on a collapse: 10% of the peak at 32");
}

#[test]
fn client_counts_that_only_one_sweep_has_are_named() {
    let site = site_with(|sweep| {
        sweep["points"][2]["clients"] = 64.into();
        each_run(sweep, |_, tps| tps * 3.0);
    });
    let (report, _) = expect(&site, 0, "bench compare before.json after.json");
    assert_says(&report, "Not compared, since only one side has them: 32 direct, 64 direct.");
}

#[test]
fn runs_in_two_modes_are_pointed_out() {
    let runs = [158_905.0, 157_192.0, 370_757.0, 162_594.0, 372_170.0];
    let site = site_with(|sweep| each_run(sweep, |index, _| runs[index]));
    let (report, _) = expect(&site, 0, "bench report after.json");
    assert_says(&report, "two modes, 3 runs near 158,905 tps and 2 near 371,464");
}

#[test]
fn a_slower_kernel_is_a_regression_and_is_named() {
    let site = site_with(|sweep| {
        sweep["environment"]["host"]["kernel"] = "9.9-new".into();
        each_run(sweep, |_, tps| tps / 3.0);
    });
    let (report, _) = expect(&site, 1, "bench compare before.json after.json");
    for words in ["Verdict: regression", "host.kernel", "9.9-new", "0.33"] {
        assert_says(&report, words);
    }
    assert_eq!(json_of(&site, "bench compare after.json before.json")["verdict"], "improvement");
    let same = json_of(&site, "bench compare before.json before.json");
    assert_eq!((&same["verdict"], &same["differences"]), (&json!("no_difference"), &json!([])));
}

#[test]
fn two_noisy_runs_at_a_tenth_are_inconclusive_and_say_how_many_it_takes() {
    let site = Site::new(PLAIN);
    for (name, runs) in [("before.json", [700.0, 1300.0]), ("after.json", [130.0, 70.0])] {
        let mut sweep: Value = serde_json::from_str(FORMAT_1).unwrap();
        for point in sweep["points"].as_array_mut().unwrap() {
            point["runs"] = runs.iter().map(|tps| json!({"tps": tps, "failed": 0})).collect();
        }
        site.write(name, &sweep.to_string());
    }
    let (report, _) = expect(&site, 3, "bench compare before.json after.json");
    assert_says(&report, "Verdict: inconclusive");
    assert_says(&report, "--runs 3");
    assert!(!report.contains("no difference"), "{report}");
    let (found, _) = expect(&site, 3, "bench compare before.json after.json --json");
    let found: Value = serde_json::from_str(&found).unwrap();
    for part in [&found, &found["rows"][0]] {
        assert_eq!((&part["verdict"], &part["runs_needed"]), (&json!("inconclusive"), &json!(3)));
    }
}

#[test]
fn the_page_stands_alone_and_keeps_text_as_text() {
    let site = site_with(|sweep| {
        let markup = json!("</pre><script>\u{1b}");
        sweep["notes"] = json!([markup]);
        sweep["workload"]["name"] = markup.clone();
        sweep["workload"]["script"] = markup.clone();
        sweep["environment"]["server"]["cluster_name"] = markup;
    });
    let (report, _) = expect(&site, 0, "bench report after.json --html page.html");
    let page = read(&site, "page.html");
    assert_eq!(page.matches("<svg").count(), 2);
    assert_says(&page, "&lt;/pre&gt;&lt;script&gt;");
    for absent in ["<script", "src=", "href=", "url(", "\u{1b}"] {
        assert!(!page.contains(absent), "{absent}");
    }
    assert!(!report.contains('\u{1b}'));
}

#[test]
fn results_that_cannot_be_compared_exit_2_and_say_why() {
    let one_run = json!([{"tps": 1.0, "failed": 0}]);
    for (pointer, value, words) in [
        ("/version", json!(2), "newer numasteer"),
        ("/points", json!([]), "no client count in common"),
        ("/points", json!(7), "damaged"),
        ("/points/0/runs", one_run, "two runs on each side"),
        ("/workload/name", json!("commit"), "different workloads"),
        ("/format", json!("other"), "not one of each"),
    ] {
        let site = site_with(|sweep| *sweep.pointer_mut(pointer).unwrap() = value);
        assert_says(&expect(&site, 2, "bench compare before.json after.json").1, words);
    }
}

#[test]
fn bad_usage_exits_2_before_any_server_is_asked() {
    let site = Site::new(PLAIN);
    site.write("typo.yaml", "version: 1\nplacment: {}\n");
    for line in [
        "bench sweep -D none -c 0",
        "bench sweep -D none --duration 500ms",
        "bench sweep -D none --script absent.sql",
        "bench sweep -D none -o absent/out.json",
        "bench commit -D none --runs 1",
        "bench compare absent.json absent.json",
        "bench compare -D none --no-host typo.yaml observe-only",
        "bench report typo.yaml",
    ] {
        expect(&site, 2, line);
    }
    assert_says(&expect(&site, 1, "waits -D none").1, "no server runs in none");
}
