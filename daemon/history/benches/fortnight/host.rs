//! The made-up host. Every figure is noise around a level, so little of it compresses.
//!
//! Four clusters span all 16 nodes with 400 backends each; the others have a node and 100 each.

use std::cell::Cell;
use std::hash::{DefaultHasher, Hash, Hasher};

use numasteer_model::history::{ClusterFigures, Event, EventKind, Figures, Mean, Span};
use numasteer_model::status::{ClusterStatus, Status};
use numasteer_model::{Bytes, ClusterName};
use serde_json::{Value, from_value, json};

const NODES: u64 = 16;
const CLUSTERS: u64 = 20;
const WIDE_CLUSTERS: u64 = 4;
/// For each cluster.
const DECIDES_EVERY: u64 = 1800;
const GB: u64 = 1 << 30;

struct Noise(Cell<u64>);

impl Noise {
    fn below(&self, limit: u64) -> u64 {
        let mut hasher = DefaultHasher::new();
        self.0.get().hash(&mut hasher);
        self.0.set(hasher.finish());
        self.0.get() % limit
    }

    fn around(&self, level: f64) -> f64 {
        level * (0.5 + self.below(1 << 20) as f64 / f64::from(1 << 20))
    }
}

fn name(number: u64) -> ClusterName {
    format!("postgresql@15-shop{number}").parse().unwrap()
}

pub fn status(time: u64) -> Status {
    let noise = Noise(time.into());
    let node = |id: u64| {
        json!({"id": id, "cpus": cpus(id), "busy": noise.around(0.6), "memory_bytes": 96 * GB,
            "free_bytes": noise.below(GB >> 8) << 12})
    };
    let nodes: Vec<Value> = (0..NODES).map(node).collect();
    let clusters: Vec<_> = (0..CLUSTERS).map(|number| cluster(number, &nodes, &noise)).collect();
    Status { has_clusters: true, clusters, ..Status::default() }
}

fn cpus(node: u64) -> Vec<u64> {
    (node * 32..(node + 1) * 32).collect()
}

fn cluster(number: u64, nodes: &[Value], noise: &Noise) -> ClusterStatus {
    let is_wide = number < WIDE_CLUSTERS;
    let own: Vec<u64> = if is_wide { (0..NODES).collect() } else { vec![number % NODES] };
    let (share, mut nodes) = (1.0 / own.len() as f64, nodes.to_vec());
    for (id, node) in (0..).zip(&mut nodes) {
        node["segment_bytes"] = json!(if own.contains(&id) { noise.below(2048) << 21 } else { 0 });
    }
    let pool = |node: u64| {
        let load = |level| if own.contains(&node) { noise.around(level) } else { 0.0 };
        let count = if is_wide { 25 } else { 100 * u64::from(own.contains(&node)) };
        let first = noise.below(4_000_000);
        let pids: Vec<u64> = (0..count).map(|n| first + 64 * n + noise.below(64)).collect();
        json!({"node": node, "cpus": cpus(node), "pids": pids, "running": load(4.0), "waiting": load(0.4)})
    };
    let access = |from: u64, to: u64| {
        let level = if from == to { 0.8 * share } else { 0.2 * share * share };
        json!({"cpu_node": from, "memory_node": to, "share": noise.around(level)})
    };
    let relation = |n: u64| {
        json!({"database": format!("tenant{}", n % 4), "name": format!("public.orders_{}", noise.below(99)),
            "share": noise.around(0.08), "remote_share": noise.around(0.1), "node": own[n as usize % own.len()]})
    };
    let region = |n| json!({"name": format!("Shared structure {n}"), "share": noise.around(0.1), "remote_share": noise.around(0.5)});
    let tenant = |node: &u64| json!({"name": format!("tenant{node}"), "nodes": [node], "backends": 25, "running": noise.around(4.0)});
    let class = |name| {
        json!({"name": name, "weight": 20, "backends": noise.below(99), "running": noise.around(2.0),
            "waiting": noise.around(0.5), "cpu_seconds": noise.around(1e6), "cpu_wait_seconds": noise.around(1e5)})
    };
    let accesses = own.iter().flat_map(|&from| own.iter().map(move |&to| access(from, to)));
    let status = json!({
        "name": name(number),
        "engine": {"mode": "attach", "state": "running", "pid": 1000 + number, "major_version": 15,
            "data_dir": format!("/srv/pg/shop{number}"), "port": 5432 + number},
        "placement": {"shape": "partitioned", "reason": "54% of accesses were remote", "settled": true},
        "nodes": nodes,
        "pools": Vec::from_iter((0..NODES).map(pool)),
        "segment": {"size_bytes": 32 * GB, "page_size_bytes": 2 << 20, "huge_pages": true},
        "moved_bytes": noise.below(1 << 20) << 21,
        "remote_share": noise.around(0.1),
        "remote_share_all": noise.around(0.3),
        "remote_share_floor": noise.around(0.05),
        "private_local_share": noise.around(0.6),
        "accesses": Vec::from_iter(accesses),
        "relations": Vec::from_iter((0..12).map(relation)),
        "regions": Vec::from_iter((0..8).map(region)),
        "tenants": Vec::from_iter(own.iter().map(tenant)),
        "watch": watch(noise),
        "classes": (["reports", "upkeep", "other"].map(class)),
    });
    from_value(status).unwrap()
}

fn watch(noise: &Noise) -> Value {
    let time = |level: f64| {
        json!({"running": noise.around(level), "queued": noise.around(level / 10.0), "lock": noise.around(level / 20.0),
            "lwlock": noise.around(level / 20.0), "disk": noise.around(level / 4.0), "client": noise.around(level / 2.0)})
    };
    let session = |n: u64| {
        let query = Noise(noise.below(40).into()).below(i64::MAX as u64);
        json!({"who": {"database": format!("tenant{}", n % 4), "role": "app", "application": "web", "query_id": query},
            "time": time(1.5)})
    };
    json!({"seconds": time(1e7), "now": {
        "time": time(12.0), "sessions": Vec::from_iter((0..8).map(session)),
        "waits": {"Client:ClientRead": noise.around(6.0), "IO:WALSync": noise.around(1.0), "LWLock:WALWrite": noise.around(2.0)},
        "transactions_per_second": noise.around(9000.0), "connections": 90 + noise.below(20), "connection_limit": 497,
        "backend_memory_bytes": noise.below(1 << 18) << 12, "checkpointing": noise.around(0.1),
        "disk": {"name": "nvme0n1", "latency": noise.around(0.002), "read": noise.around(1e7), "written": noise.around(1e8)},
    }})
}

/// One an hour in each cluster.
fn incidents(within: Span) -> Vec<Event> {
    const PACE: u64 = 3600 / CLUSTERS;
    let incident = |time: u64| {
        let words = |length: usize| "so many words ".repeat(length / 14);
        let incident = json!({"start": time, "end": time + 30, "felt": words(100), "cause": "lock", "summary": words(70),
            "culprit": {"pid": time % 99_999, "database": "tenant1", "role": "app", "application": "web"},
            "evidence": [words(90), words(90), words(90)], "remedy": {"text": words(180)}});
        Event {
            cluster: Some(name(time / PACE % CLUSTERS)),
            incident: Some(from_value(incident).unwrap()),
            ..Event::new(time, EventKind::Incident, "an incident began".into())
        }
    };
    (within.since..within.until).filter(|time| time % PACE == 0).map(incident).collect()
}

pub fn observed(time: u64) -> Figures {
    let noise = Noise(time.into());
    let one = |number| {
        let mut figures = ClusterFigures::default();
        [figures.running, figures.waiting, figures.tps] =
            [12.0, 1.0, 9000.0].map(|level| Mean::of(noise.around(level), 1.0));
        (name(number), figures)
    };
    Figures((0..CLUSTERS).map(one).collect())
}

pub fn moved(time: u64, status: &ClusterStatus) -> Bytes {
    let seed = time + u64::from(status.engine.port.unwrap_or(0));
    Bytes(Noise(seed.into()).below(8) << 21)
}

/// Decisions and incidents.
pub fn events(within: Span) -> Vec<Event> {
    let pace = DECIDES_EVERY / CLUSTERS;
    let decision = |time: u64| {
        let (noise, cluster) = (Noise(time.into()), name(time / pace % CLUSTERS));
        let measures = || json!({"remote_share": noise.around(0.2), "tps": noise.around(9000.0)});
        let decision = json!({
            "unix_time": time, "cluster": cluster, "undone": false, "before": measures(), "after": measures(),
            "action": format!("move tenant{} to node {}", noise.below(NODES), noise.below(NODES)),
            "reason": "its pool waited for CPUs while another had some to spare",
            "effects": {"remote_share": {"verdict": "changed", "before": 0.3, "after": noise.around(0.1)}},
        });
        Event::of_decision(cluster, from_value(decision).unwrap())
    };
    let decisions = (within.since..within.until).filter(|time| time % pace == 0).map(decision);
    decisions.chain(incidents(within)).collect()
}
