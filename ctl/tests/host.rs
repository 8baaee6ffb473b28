//! The host commands, from outside. They change only snapshots, never this machine.

use std::fs;
use std::process::Command;

use serde_json::Value;
use tempfile::TempDir;

struct Ran {
    status: i32,
    stdout: String,
    stderr: String,
}

/// A directory with a snapshot of this machine in `host`.
fn with_snapshot() -> TempDir {
    let dir = tempfile::tempdir().unwrap();
    assert_eq!(ctl(&dir, "snapshot host").status, 0);
    dir
}

fn ctl(dir: &TempDir, arguments: &str) -> Ran {
    let mut command = Command::new(env!("CARGO_BIN_EXE_numasteerctl"));
    command.current_dir(dir).args(["--socket", "none.sock", "--state-dir", "state"]);
    let output = command.args(arguments.split(' ')).output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    Ran {
        status: output.status.code().unwrap(),
        stdout: text(output.stdout),
        stderr: text(output.stderr),
    }
}

fn json(dir: &TempDir, arguments: &str) -> Value {
    let ran = ctl(dir, &format!("{arguments} --json"));
    assert_eq!(ran.status, 0, "{}", ran.stderr);
    serde_json::from_str(&ran.stdout).unwrap()
}

#[test]
fn a_snapshot_plans_like_the_host_that_it_is_from() {
    let dir = with_snapshot();
    assert_eq!(ctl(&dir, "snapshot host.tar.gz").status, 0);
    assert_eq!(ctl(&dir, "snapshot host.tar.gz").status, 2);
    let policy = "extends: postgres-analytics\nhost: {disks: all, cpu_latency: 9, hugepages: off}";
    fs::write(dir.path().join("p.yaml"), policy).unwrap();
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
        assert_eq!(json(&dir, &format!("topology --root {root}")), json(&dir, "topology"));
        assert_eq!(
            rows(json(&dir, &format!("plan p.yaml --root {root}"))),
            rows(json(&dir, "plan p.yaml"))
        );
    }
    let node = &json(&dir, "topology")["nodes"][0];
    assert!(
        node["id"].is_u64() && node["cpus"][0].is_u64() && node["memory_bytes"].as_u64() > Some(0)
    );
    assert_eq!(ctl(&dir, "apply p.yaml --root host.tar.gz").status, 2);
    assert!(json(&dir, "doctor --root host.tar.gz")["findings"].is_array());
}

#[test]
fn plan_apply_verify_and_rollback_agree() {
    let dir = with_snapshot();
    let swappiness = dir.path().join("host/proc/sys/vm/swappiness");
    fs::write(&swappiness, "61\n").unwrap();
    fs::write(dir.path().join("p.yaml"), "host: {swappiness: 3}").unwrap();
    let change = &json(&dir, "--root host plan p.yaml")["changes"][0];
    assert_eq!(
        [&change["key"], &change["current"], &change["wanted"]],
        ["vm.swappiness", "61", "3"]
    );
    assert!(ctl(&dir, "--root host plan p.yaml").stdout.contains("gives up page cache"));
    let differs = ctl(&dir, "--root host verify p.yaml");
    assert!(differs.status == 1 && differs.stdout.contains("DIFFERS"));

    assert_eq!(ctl(&dir, "--root host apply p.yaml").status, 0);
    assert_eq!(json(&dir, "--root host verify p.yaml")["rows"][0]["verdict"], "ok");
    assert!(!dir.path().join("state/journal.json").exists(), "that name is for the live host");
    assert_eq!(json(&dir, "--root host rollback")["restored"][0]["original"], "61");
    assert_eq!(fs::read_to_string(swappiness).unwrap(), "61\n");
    assert_eq!(ctl(&dir, "--root host rollback").stdout, "Nothing to roll back.\n");
}

#[test]
fn a_plan_says_where_pools_go_by_cache() {
    let dir = with_snapshot();
    for (by, line) in [("node", "Pools:      node"), ("cache", "each last-level cache of node")] {
        fs::write(dir.path().join("p.yaml"), format!("pools: {{by: {by}}}")).unwrap();
        assert!(ctl(&dir, "--root host plan p.yaml").stdout.contains(line));
    }
}

#[test]
fn a_bad_policy_exits_2_and_shows_its_line() {
    let dir = with_snapshot();
    fs::write(dir.path().join("typo.yaml"), "host:\n  swapiness: 3\n").unwrap();
    fs::write(dir.path().join("node.yaml"), "host: {swappiness: 3}\npools: {nodes: 999}\n")
        .unwrap();
    for command in ["check", "plan", "apply", "verify"] {
        for (file, cause) in
            [("typo.yaml", "2 |   swapiness: 3"), ("node.yaml", "no node 999"), ("gone", "no such")]
        {
            let ran = ctl(&dir, &format!("--root host {command} {file}"));
            assert!(
                ran.status == 2 && ran.stderr.contains(file) && ran.stderr.contains(cause),
                "{}",
                ran.stderr
            );
        }
    }
    assert!(!dir.path().join("state").exists());
    assert_eq!(ctl(&dir, "--root nowhere topology").status, 2);
}

#[test]
fn an_imported_profile_and_each_printed_policy_pass_check() {
    let dir = with_snapshot();
    fs::write(dir.path().join("tuned.conf"), "[sysctl]\nvm.swappiness=3\n[audio]\ntimeout=10\n")
        .unwrap();
    let import = ctl(&dir, "import-tuned tuned.conf");
    assert!(import.stdout.contains("swappiness: 3") && import.stderr.contains("left out: [audio]"));
    let shipped = json(&dir, "policies")["policies"].as_array().unwrap().clone();
    let printed =
        shipped.iter().map(|row| ctl(&dir, &format!("policies {}", row["name"].as_str().unwrap())));
    for ran in printed.chain([import]) {
        fs::write(dir.path().join("p.yaml"), ran.stdout).unwrap();
        assert_eq!(json(&dir, "--root host check p.yaml")["ok"], true);
    }
}

#[test]
fn thousands_of_keys_are_summed_up() {
    let dir = with_snapshot();
    for queue in 0..4500 {
        let queue = dir.path().join(format!("host/sys/devices/many/queue{queue}"));
        fs::create_dir_all(&queue).unwrap();
        fs::write(queue.join("depth"), "1\n").unwrap();
    }
    let policy = "host: {swappiness: 199, sysfs: {/sys/devices/many/*/depth: 2}}";
    fs::write(dir.path().join("p.yaml"), policy).unwrap();
    for (command, total) in [
        ("plan p.yaml", "4501 to change"),
        ("apply p.yaml", "4501 changed"),
        ("verify p.yaml", "4501 ok"),
        ("rollback", "4501 restored"),
    ] {
        let Ran { status, stdout, stderr } = ctl(&dir, &format!("--root host {command}"));
        assert!(status == 0 && stdout.lines().count() < 40, "{command}: {stderr}");
        for words in [total, "vm.swappiness", "and 4490 more of /sys"] {
            assert!(stdout.contains(words), "no {words:?} in\n{stdout}");
        }
    }
}
