//! An imaginary host for the tests of what is shown.

use numasteer_model::poolers::PoolerStatus;
use numasteer_model::status::{Access, NodeStatus, PoolStatus, RelationStatus, Status};
use numasteer_model::{Bytes, CpuId, CpuSet, NodeId, Pid};

pub fn status(nodes: u32) -> Status {
    let mut status = Status::default();
    status.overrides.insert("pools.reserve".into(), "1".into());
    let cluster = status.first_mut();
    cluster.remote_share = Some(0.04);
    cluster.placement.reason = "a reason that is far too long for one line ".repeat(3);
    for id in 0..nodes {
        let node = NodeId(id);
        let cpus: CpuSet = (id * 16..id * 16 + 16).map(CpuId).collect();
        cluster.nodes.push(NodeStatus {
            id: node,
            cpus: cpus.clone(),
            busy: Some(0.8),
            memory_bytes: Bytes::gib(256),
            free_bytes: Some(Bytes::gib(100)),
            segment_bytes: Some(Bytes::gib(64)),
        });
        let pids = vec![Pid(100 + id)];
        cluster.pools.push(PoolStatus { node, cpus, pids, running: Some(12.5), waiting: None });
        let share = 0.96 / f64::from(nodes);
        cluster.accesses.push(Access { cpu_node: node, memory_node: node, share });
    }
    cluster.relations.push(RelationStatus {
        database: Some("shop".into()),
        name: "public.orders".into(),
        share: 0.6,
        remote_share: 0.02,
        node: Some(NodeId(0)),
    });
    let watch = serde_json::json!({"now": {
        "time": {"running": 1.5, "lock": 6},
        "sessions": [{"who": {"database": "shop", "role": "web"}, "time": {"lock": 6}}],
        "waits": {"Lock:tuple": 6},
        "transactions_per_second": 1234,
        "backend_memory_bytes": 80 << 20,
        "disk": {"name": "nvme0n1", "latency": 0.004},
    }});
    cluster.sections.set(numasteer_model::watch::NAME, &watch);
    status
}

pub fn closed_pooler() -> PoolerStatus {
    let (pid, reason) = (Some(Pid(7)), Some("stale rules".into()));
    PoolerStatus { node: NodeId(0), port: 6432, pid, reason, restarts: 0 }
}
