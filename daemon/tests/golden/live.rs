//! The JSON, the metrics and the wire format of a daemon that has one of everything.

use std::collections::BTreeSet;
use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::os::unix::net::UnixStream;

use numasteer_testkit::{Cluster, Place, Site, free_port, wait_until};
use serde_json::{Value, json};

use crate::expected::{self, Same, assert_has_every_line, assert_json};
use crate::stored;

const COMMANDS: [&[&str]; 10] = [
    &["topology"],
    &["check", "postgres-oltp"],
    &["plan", "observe-only"],
    &["status"],
    &["status", "--cluster", "reads"],
    &["history"],
    &["set", "placement.move_budget", "100MB/s"],
    &["pin", "--cluster", "main", "--database", "postgres", "--node", "0"],
    &["pause", "--cluster", "reads"],
    &["reload"],
];

const REQUESTS: [&str; 12] = [
    r#"{"version":1,"command":"status"}"#,
    r#"{"version":1,"command":"history","cluster":"main"}"#,
    r#"{"version":1,"command":"set","key":"pools.reserve","value":"0"}"#,
    r#"{"version":1,"command":"reset","key":"pools.reserve"}"#,
    r#"{"version":1,"command":"pin","cluster":"main","rule":{"role":"postgres","node":0}}"#,
    r#"{"version":1,"command":"unpin","cluster":"main","backends":{"role":"postgres"}}"#,
    r#"{"version":1,"command":"pause","cluster":"main"}"#,
    r#"{"version":1,"command":"resume","cluster":"main"}"#,
    r#"{"version":1,"command":"observations","from":null}"#,
    r#"{"version":1,"command":"engine","cluster":"absent","action":"start"}"#,
    r#"{"version":1,"command":"unknown"}"#,
    r#"{"version":2,"command":"status"}"#,
];

fn exchange(mut stream: impl Read + Write, request: &str) -> String {
    stream.write_all(request.as_bytes()).unwrap();
    let mut reply = String::new();
    stream.read_to_string(&mut reply).unwrap();
    reply
}

/// Each metric's type, and each series without its values.
fn series(address: SocketAddr) -> Vec<String> {
    let request = "GET /metrics HTTP/1.1\r\nHost: test\r\nConnection: close\r\n\r\n";
    let reply = exchange(TcpStream::connect(address).unwrap(), request);
    let describe = |line: &str| {
        if line.starts_with("# TYPE") {
            return Some(line.to_owned());
        }
        let series = line.split(' ').next().filter(|name| name.starts_with("numasteer_"))?;
        Some(series.split('"').step_by(2).collect())
    };
    // These need perf events, which not every machine that runs the tests allows.
    let is_sampled = |line: &String| ["_remote_", "_access_"].iter().any(|it| line.contains(it));
    let all: BTreeSet<String> = reply.lines().filter_map(describe).collect();
    all.into_iter().filter(|line| !is_sampled(line)).collect()
}

#[test]
fn a_running_daemon_answers_as_the_release_did() {
    let mut site = Site::new("version: 1");
    let mut primary = Cluster::create(&site, "primary", Place::Host, None, &[]);
    primary.configure("wal_level = replica\nmax_wal_senders = 10\nshared_buffers = 16MB");
    primary.start();
    let metrics = SocketAddr::from(([127, 0, 0, 1], free_port()));
    let policy = json!({
        "version": 1,
        "metrics": {"listen": metrics},
        "neighbours": [{"unit": "backup.service", "weight": 10}],
        "clusters": {
            "main": {
                "engine": {"mode": "attach", "data_dir": primary.data_dir},
                "pools": {"pooler": {"port": free_port()}},
                "classes": [{"name": "reports", "role": "postgres", "weight": 10}],
            },
            "reads": {"engine": {"standby_of": "main", "port": free_port()}},
        },
    });
    site.write("policy.yaml", &policy.to_string());
    site.start();
    site.wait_for("everything runs", |status| {
        let [main, reads] = [0, 1].map(|at| &status["clusters"][at]);
        main["poolers"][0]["pid"].is_u64()
            && main["classes"][0]["cpu_seconds"].is_number()
            && main["pools"][0]["waiting"].is_number()
            && reads["standby"]["takes_readers"] == true
    });
    if !expected::is_recording() {
        // A series is absent while its figure is unknown.
        let released = std::fs::read_to_string(expected::path("metrics.txt")).unwrap();
        let lacking = |now: Vec<String>| -> Vec<&str> {
            released.lines().filter(|line| !now.iter().any(|it| it == line)).collect()
        };
        let mut lost = lacking(series(metrics));
        wait_until(&format!("these are served: {lost:?}"), || {
            let now = lacking(series(metrics));
            lost.retain(|line| now.contains(line));
            lost.is_empty()
        });
    } else {
        assert_has_every_line("metrics.txt", &series(metrics));
    }

    let printed = COMMANDS.map(|words| (words.join(" "), site.json(words)));
    assert_json("commands.json", Same::Types, &Value::Object(printed.into_iter().collect()));

    let replies = REQUESTS.map(|request| {
        let socket = UnixStream::connect(site.path("socket")).unwrap();
        (request.into(), serde_json::from_str(&exchange(socket, &format!("{request}\n"))).unwrap())
    });
    let kind = |(_, reply): &(String, Value)| json!([reply["version"], reply["error"]["kind"]]);
    assert_json("reply-kinds.json", Same::Values, &replies.iter().map(kind).collect());
    assert_json("replies.json", Same::Types, &Value::Object(replies.into_iter().collect()));

    if expected::is_recording() {
        stored::keep(&mut site);
    }
}
