//! The shipped dashboard asks only for what the daemon serves.

use serde_json::{Value, json};

use super::series::{Format, render};

/// From a host on which every figure is known.
fn scraped() -> String {
    let cluster = json!({
        "name": "reads",
        "standby": {"lag_seconds": 1, "lag_bytes": 1},
        "classes": [{"name": "web", "weight": 1, "lifted": 0,
            "backends": 1, "cpu_seconds": 1, "cpu_wait_seconds": 1}],
        "nodes": [{"id": 0, "cpus": [0], "busy": 1, "memory_bytes": 1, "free_bytes": 1, "segment_bytes": 1}],
        "pools": [{"node": 0, "cpus": [0], "pids": [], "running": 1, "waiting": 1}],
        "poolers": [{"node": 0, "port": 1, "restarts": 0}],
        "watch": {"now": {"transactions_per_second": 1, "backend_memory_bytes": 1, "disk": {"latency": 1}}},
        "remote_share": 1,
        "remote_share_floor": 1,
    });
    let status = json!({
        "host": {"state": "applied"}, "nodes": cluster["nodes"], "has_clusters": true, "clusters": [cluster],
    });
    render(serde_json::from_value(status).unwrap(), Format::Text).unwrap()
}

/// What stands between each `open` and the next `close`.
fn between<'a>(text: &'a str, open: &'a str, close: &'a str) -> impl Iterator<Item = &'a str> {
    text.split(open).skip(1).filter_map(move |rest| rest.split(close).next())
}

#[test]
fn every_series_in_the_dashboard_exists_with_the_labels_that_it_is_asked_by() {
    let dashboard: Value =
        serde_json::from_str(include_str!("../../../units/dashboard.json")).unwrap();
    let list = |value: &Value| value.as_array().cloned().unwrap_or_default();
    let targets = list(&dashboard["panels"]).into_iter().flat_map(|panel| list(&panel["targets"]));
    let variables =
        list(&dashboard["templating"]["list"]).into_iter().filter(|it| it["type"] == "query");
    let (scraped, mut checked) = (scraped(), 0);
    for target in targets.chain(variables) {
        let query = target["expr"].as_str().or(target["query"].as_str()).unwrap();
        let rest = query.split_once("numasteer_").unwrap().1;
        let name = rest.split(['{', ',']).next().unwrap();
        let matchers = between(rest, "{", "}").flat_map(|all| all.split(", "));
        // Prometheus adds `instance`.
        let matchers = matchers.filter(|it| !it.starts_with("instance="));
        let matchers = matchers.map(|it| it.split("~\"$").next().unwrap().to_owned());
        let legend = target["legendFormat"].as_str().unwrap_or_default();
        let labels = between(query, "by (", ")").chain(between(legend, "{{", "}}"));
        let wanted: Vec<String> = matchers.chain(labels.map(|label| format!("{label}="))).collect();
        let is_served = |sample: &str| {
            sample.split(['{', ' ']).next() == Some(&format!("numasteer_{name}"))
                && wanted.iter().all(|label| sample.contains(label))
        };
        assert!(!rest.contains("numasteer_"), "only one series of {query} would be checked");
        assert!(scraped.lines().any(is_served), "{query} finds nothing in\n{scraped}");
        checked += 1;
    }
    assert!(checked > 20);
}
