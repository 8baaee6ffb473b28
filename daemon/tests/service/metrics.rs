use std::env;
use std::fs::File;
use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use numasteer_testkit::{PLAIN, Site, complaint};
use serde_json::{Value, json};

fn get(address: SocketAddr, path: &str) -> std::io::Result<String> {
    get_accepting(address, path, "*/*")
}

fn get_accepting(address: SocketAddr, path: &str, types: &str) -> std::io::Result<String> {
    let mut stream = TcpStream::connect(address)?;
    write!(stream, "GET {path} HTTP/1.1\r\nHost: test\r\nAccept: {types}\r\n\r\n")?;
    let mut response = String::new();
    stream.read_to_string(&mut response).map(|_| response)
}

#[test]
fn metrics_are_served_only_while_the_policy_asks() {
    let site = Site::running(PLAIN);
    let squatter = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = squatter.local_addr().unwrap();
    let reply = site.ctl(&["set", "metrics.listen", &address.to_string()]);
    assert!(reply.contains("no metrics at"), "{reply}");
    drop(squatter);
    site.wait_for("the port is ours", |status| !status.to_string().contains("no metrics at"));

    let mut silent = TcpStream::connect(address).unwrap();
    site.ctl(&["pause"]);
    let response = get(address, "/metrics").unwrap();
    assert!(response.starts_with("HTTP/1.1 200") && response.ends_with("# EOF\n"), "{response}");
    assert!(response.contains("\nnumasteer_paused 1.0\n"), "{response}");
    assert!(!response.contains("numasteer_remote_ratio"), "{response}");
    assert!(get(address, "/").unwrap().starts_with("HTTP/1.1 404"));
    assert!(get(address, "/metrics?debug=1").unwrap().starts_with("HTTP/1.1 200"));
    assert!(get(address, "/metrics and more").unwrap().starts_with("HTTP/1.1 400"));
    let oversized = get_accepting(address, "/metrics", &"x".repeat(9000));
    assert_eq!(oversized.unwrap_or_default(), "");
    assert_eq!(silent.read(&mut [0]).unwrap(), 0, "a client that sends nothing is cut off");

    site.ctl(&["reset"]);
    assert!(TcpListener::bind(address).is_ok(), "the daemon still listens");
}

/// The one that `scripts/install-packages metrics` unpacks, or else the one on PATH.
fn promtool(arguments: &[&str], input: impl Into<Stdio>) {
    let cache = env::var_os("XDG_CACHE_HOME").filter(|dir| !dir.is_empty()).map(PathBuf::from);
    let cache = cache.or_else(|| Some(env::home_dir()?.join(".cache")));
    let own = cache.map(|cache| cache.join("numasteer-lab/promtool")).filter(|own| own.exists());
    let mut command = Command::new(own.as_deref().unwrap_or(Path::new("promtool")));
    let output = command.args(arguments).stdin(input).output();
    let output = output.expect("promtool is missing: run `scripts/install-packages metrics`");
    assert!(output.status.success(), "{}", complaint(&output));
}

#[test]
fn promtool_passes_the_metrics_and_the_alerts() {
    let site = Site::running("version: 1\nneighbours: [{unit: backup, weight: 5}]");
    let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    site.ctl(&["set", "metrics.listen", &address.to_string()]);
    let response = get(address, "/metrics").unwrap();
    let (head, body) = response.split_once("\r\n\r\n").unwrap();
    assert!(body.contains("numasteer_neighbour_limited{unit=\"backup.service\"} 0"), "{body}");
    site.write("scraped", body);
    promtool(&["check", "metrics"], File::open(site.path("scraped")).unwrap());
    assert!(head.contains("text/plain; version=0.0.4"), "{head}");
    let alerts = concat!(env!("CARGO_MANIFEST_DIR"), "/../units/alerts.yaml");
    promtool(&["check", "rules", alerts], Stdio::null());

    let as_prometheus = "application/openmetrics-text;version=1.0.0,text/plain;version=0.0.4;q=0.5";
    let open = get_accepting(address, "/metrics", as_prometheus).unwrap();
    assert!(open.contains("Content-Type: application/openmetrics-text"), "{open}");
    let counter = "# TYPE numasteer_moved_bytes counter\nnumasteer_moved_bytes_total 0.0\n";
    assert!(open.contains(counter) && body.contains(&counter.replacen(" c", "_total c", 1)));
}

#[test]
fn each_alert_fires_as_its_test_says_and_the_dashboards_queries_parse() {
    let units = Path::new(env!("CARGO_MANIFEST_DIR")).join("../units");
    let read = |name| std::fs::read_to_string(units.join(name)).unwrap();
    promtool(&["test", "rules", units.join("alerts.test.yaml").to_str().unwrap()], Stdio::null());
    let tests = read("alerts.test.yaml");
    for alert in read("alerts.yaml").lines().filter_map(|it| it.trim().strip_prefix("- alert: ")) {
        assert!(tests.contains(&format!("alertname: {alert}\n")), "{alert} has no test");
    }

    let dashboard = read("dashboard.json").replace("$__rate_interval", "5m");
    let dashboard: Value = serde_json::from_str(&dashboard).unwrap();
    let panels = dashboard["panels"].as_array().unwrap().iter();
    let targets = panels.filter_map(|panel| panel["targets"].as_array()).flatten().enumerate();
    let rules = targets.map(|(at, it)| json!({"record": format!("q{at}"), "expr": it["expr"]}));
    let site = Site::new(PLAIN);
    site.write(
        "rules",
        &json!({"groups": [{"name": "g", "rules": Vec::from_iter(rules)}]}).to_string(),
    );
    promtool(&["check", "rules", site.path("rules").to_str().unwrap()], Stdio::null());
}
