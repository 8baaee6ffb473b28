//! The host commands, from outside. They change only snapshots, never this machine.

use std::fs;
use std::process::Output;

use numasteer_testkit::{PLAIN, Site, assert_fails, complaint};
use serde_json::Value;

/// It has a snapshot of this machine in `host`.
fn with_snapshot() -> Site {
    let site = Site::new(PLAIN);
    site.ctl(&["snapshot", "host"]);
    site
}

fn words(line: &str) -> Vec<&str> {
    line.split(' ').collect()
}

fn printed(output: &Output) -> String {
    String::from_utf8_lossy(&output.stdout).into()
}

#[test]
fn a_snapshot_plans_like_the_host_that_it_is_from() {
    let site = with_snapshot();
    site.ctl(&words("snapshot host.tar.gz"));
    assert_eq!(site.try_ctl(&words("snapshot host.tar.gz")).status.code(), Some(2));
    let policy = "extends: postgres-analytics\nhost: {disks: all, cpu_latency: 9, hugepages: off}";
    site.write("p.yaml", policy);
    // A read-only mount changes a key's effect, and is not part of a snapshot.
    let rows = |plan: Value| {
        let all = ["changes", "unchanged", "unsupported"]
            .map(|list| plan[list].as_array().unwrap().clone());
        let mut rows: Vec<String> = all
            .concat()
            .iter()
            .map(|row| format!("{} {} {}", row["key"], row["current"], row["wanted"]))
            .collect();
        rows.sort();
        (rows, plan["pools"].clone(), plan["placement"].clone())
    };
    for root in ["host", "host.tar.gz"] {
        assert_eq!(
            site.json(&words(&format!("topology --root {root}"))),
            site.json(&words("topology"))
        );
        assert_eq!(
            rows(site.json(&words(&format!("plan p.yaml --root {root}")))),
            rows(site.json(&words("plan p.yaml")))
        );
    }
    let node = &site.json(&words("topology"))["nodes"][0];
    assert!(
        node["id"].is_u64() && node["cpus"][0].is_u64() && node["memory_bytes"].as_u64() > Some(0)
    );
    assert_eq!(site.try_ctl(&words("apply p.yaml --root host.tar.gz")).status.code(), Some(2));
    assert!(site.json(&words("doctor --root host.tar.gz"))["findings"].is_array());
}

#[test]
fn plan_apply_verify_and_rollback_agree() {
    let site = with_snapshot();
    let swappiness = site.path("host/proc/sys/vm/swappiness");
    fs::write(&swappiness, "61\n").unwrap();
    site.write("p.yaml", "host: {swappiness: 3}");
    let change = &site.json(&words("--root host plan p.yaml"))["changes"][0];
    assert_eq!(
        [&change["key"], &change["current"], &change["wanted"]],
        ["vm.swappiness", "61", "3"]
    );
    assert!(site.ctl(&words("--root host plan p.yaml")).contains("gives up page cache"));
    let differs = site.try_ctl(&words("--root host verify p.yaml"));
    assert!(differs.status.code() == Some(1) && printed(&differs).contains("DIFFERS"));

    site.ctl(&words("--root host apply p.yaml"));
    assert_eq!(site.json(&words("--root host verify p.yaml"))["rows"][0]["verdict"], "ok");
    assert!(!site.path("state/journal.json").exists(), "that name is for the live host");
    assert_eq!(site.json(&words("--root host rollback"))["restored"][0]["original"], "61");
    assert_eq!(fs::read_to_string(swappiness).unwrap(), "61\n");
    assert_eq!(site.ctl(&words("--root host rollback")), "Nothing to roll back.\n");
}

#[test]
fn a_plan_says_where_pools_go_by_cache() {
    let site = with_snapshot();
    for (by, line) in [("node", "Pools:      node"), ("cache", "each last-level cache of node")] {
        fs::write(site.path("p.yaml"), format!("pools: {{by: {by}}}")).unwrap();
        assert!(site.ctl(&words("--root host plan p.yaml")).contains(line));
    }
}

#[test]
fn a_bad_policy_exits_2_and_shows_its_line() {
    let site = with_snapshot();
    site.write("typo.yaml", "host:\n  swapiness: 3\n");
    site.write("node.yaml", "host: {swappiness: 3}\npools: {nodes: 999}\n");
    for command in ["check", "plan", "apply", "verify"] {
        for (file, cause) in
            [("typo.yaml", "2 |   swapiness: 3"), ("node.yaml", "no node 999"), ("gone", "no such")]
        {
            let output = site.try_ctl(&["--root", "host", command, file]);
            assert_fails(&output, 2, file);
            assert_fails(&output, 2, cause);
        }
    }
    assert!(!site.path("state").exists());
    assert_eq!(site.try_ctl(&words("--root nowhere topology")).status.code(), Some(2));
}

#[test]
fn an_imported_profile_and_each_printed_policy_pass_check() {
    let site = with_snapshot();
    site.write("tuned.conf", "[sysctl]\nvm.swappiness=3\n[audio]\ntimeout=10\n");
    let import = site.try_ctl(&["import-tuned", "tuned.conf"]);
    assert!(
        printed(&import).contains("swappiness: 3")
            && complaint(&import).contains("left out: [audio]")
    );
    let shipped = site.json(&words("policies"))["policies"].as_array().unwrap().clone();
    let policies = shipped.iter().map(|row| site.ctl(&["policies", row["name"].as_str().unwrap()]));
    for policy in policies.chain([printed(&import)]) {
        site.write("p.yaml", &policy);
        assert_eq!(site.json(&words("--root host check p.yaml"))["ok"], true);
    }
}

#[test]
fn thousands_of_keys_are_summed_up() {
    let site = with_snapshot();
    for queue in 0..4500 {
        let queue = site.path(&format!("host/sys/devices/many/queue{queue}"));
        fs::create_dir_all(&queue).unwrap();
        fs::write(queue.join("depth"), "1\n").unwrap();
    }
    let policy = "host: {swappiness: 199, sysfs: {/sys/devices/many/*/depth: 2}}";
    site.write("p.yaml", policy);
    for (command, total) in [
        ("plan p.yaml", "4501 to change"),
        ("apply p.yaml", "4501 changed"),
        ("verify p.yaml", "4501 ok"),
        ("rollback", "4501 restored"),
    ] {
        let stdout = site.ctl(&words(&format!("--root host {command}")));
        assert!(stdout.lines().count() < 40, "{command}: {stdout}");
        for words in [total, "vm.swappiness", "and 4490 more of /sys"] {
            assert!(stdout.contains(words), "no {words:?} in\n{stdout}");
        }
    }
}
