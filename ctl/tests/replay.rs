//! The lab's scenarios, decided again from their recordings. docs/lab.md says how to renew them.

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use flate2::Compression;
use flate2::write::GzEncoder;
use numasteer_testkit::{assert_fails, complaint, program};
use serde_json::{Value, json};

fn recording(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("tests/recordings/{name}.rec"))
}

fn replay(file: &Path, policy: Option<&Path>) -> Output {
    let mut command = Command::new(program("numasteerctl"));
    command.args(["replay", "--json"]).arg(file).args(policy).output().unwrap()
}

fn replayed(name: &str, policy: Option<&str>) -> Value {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, policy.unwrap_or_default()).unwrap();
    let output = replay(&recording(name), policy.map(|_| file.path()));
    assert!(output.status.success(), "{}", complaint(&output));
    serde_json::from_slice(&output.stdout).unwrap()
}

fn column(rows: &Value, key: &str) -> Value {
    rows.as_array().unwrap().iter().map(|row| row[key].clone()).collect()
}

#[test]
fn tenants_are_separated_as_in_the_live_run() {
    for (name, nodes) in [("two-databases", 2), ("two-schemas", 2), ("four-databases", 4)] {
        let replayed = replayed(name, None);
        assert_eq!(replayed["decisions"], replayed["recorded_decisions"], "{name}");
        let cluster = &replayed["clusters"][0];
        assert_eq!(
            (&cluster["shape"], &cluster["pinned_backends"]),
            (&json!("partitioned"), &json!(4 * nodes))
        );
        let actions = column(&replayed["decisions"], "action").to_string();
        assert!((0..nodes).all(|node| actions.contains(&format!(" to node {node}"))), "{actions}");
    }
}

#[test]
fn two_clusters_get_a_node_each_as_in_the_live_run() {
    let replayed = replayed("two-clusters", None);
    assert_eq!(replayed["decisions"], replayed["recorded_decisions"]);
    let nodes = column(&replayed["clusters"], "nodes");
    assert!(nodes == json!([[0], [1]]) || nodes == json!([[1], [0]]), "{nodes}");
}

#[test]
fn another_policy_decides_otherwise_on_the_recorded_host() {
    assert_eq!(replayed("two-databases", Some("extends: observe-only"))["decisions"], json!([]));
    let ruled = "when: [{if: {nodes: 4}, pools: {rules: [{database: wiki, node: 3}]}}]";
    let actions = column(&replayed("four-databases", Some(ruled))["decisions"], "action");
    assert_eq!(actions[0], "assign database wiki to node 3");
    let one_off = "clusters: {shop-db: {placement: {strategy: interleave}}}";
    let shapes = column(&replayed("two-clusters", Some(one_off))["clusters"], "shape");
    assert_eq!(shapes, json!(["unmanaged", "interleaved"]));
}

#[test]
fn a_damaged_or_oversized_file_gets_a_clear_error() {
    let whole = fs::read(recording("two-clusters")).unwrap();
    let mut flipped = whole.clone();
    flipped[whole.len() / 2] ^= 0x10;
    let mut endless = GzEncoder::new(Vec::new(), Compression::fast());
    let header = r#"{"format":"numasteer recording","version":1,"release":"0","has_names":true,
        "facts":{"nodes":1,"memory":1,"is_virtual":false}}"#;
    writeln!(endless, "{}", header.replace('\n', "")).unwrap();
    endless.write_all(&vec![b' '; 33 << 20]).unwrap();

    let file = tempfile::NamedTempFile::new().unwrap();
    let assert_refused = |words: &str| assert_fails(&replay(file.path(), None), 2, words);
    for (content, words) in [
        (&b""[..], "not a recording"),
        (b"version: 1\n", "not a recording"),
        (&whole[..whole.len() / 2], "cut short after"),
        (&whole[..whole.len() - 3], "cut short after"),
        (&flipped, "damaged at observation"),
        (&endless.finish().unwrap(), "has over 32 MiB"),
    ] {
        fs::write(&file, content).unwrap();
        assert_refused(words);
    }
    file.as_file().set_len(2 << 30).unwrap();
    assert_refused("at most 1 GB");
}
