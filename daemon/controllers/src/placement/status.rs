//! Putting a tick's findings into the form that `status` shows.

use std::collections::BTreeMap;

use numasteer_model::observation::Cluster;
use numasteer_model::placement::decide::DesiredCluster;
use numasteer_model::placement::{Heat, Load, Plan, Pool, Setting, Subject, Tenant, range_of};
use numasteer_model::policy::ClusterPolicy;
use numasteer_model::status::{
    ClusterStatus, NodeStatus, Pace, PlacementStatus, PoolStatus, RegionStatus, RelationStatus,
    SegmentStatus, TenantStatus,
};
use numasteer_model::topology::Node;
use numasteer_model::{Bytes, NodeId, NodeSet, Pid, PoolId, bounds};

use super::observe::host::Machine;
use super::observe::sampling::Sampling;
use super::observe::server::{HOTTEST_RELATIONS, Observer};
use super::observe::touches::SegmentMap;
use super::reconcile::allowance::Allowance;
use super::server::Server;

const HOTTEST_REGIONS: usize = 8;
const FEW_SAMPLES: &str = "too few buffer accesses were sampled lately";
/// What the server allocates without giving it a name.
const UNNAMED_REGION: &str = "locks, process table and hash entries";

/// What all clusters have in common.
pub struct HostView<'a> {
    pub machine: &'a Machine,
    pub sampling: &'a Sampling,
    pub allowance: &'a Allowance,
}

pub fn without_engine(
    status: &mut ClusterStatus,
    host: &HostView,
    policy: &ClusterPolicy,
    why: String,
) {
    let pools = bounds::resolve(policy, &host.machine.topology, None)
        .map(|(setting, _)| setting.pools)
        .unwrap_or_default();
    let empty = |pool: Pool| PoolStatus {
        node: pool.node,
        cpus: pool.cpus,
        pids: Vec::new(),
        running: None,
        waiting: None,
    };
    status.placement = PlacementStatus {
        strategy: policy.placement.strategy,
        reason: why.clone(),
        away_from_packets_reason: Some(why.clone()),
        batches: host.allowance.pacing.status().clone(),
        ..PlacementStatus::default()
    };
    status.nodes = nodes(host.machine, |_| None);
    status.pools = pools.into_iter().map(empty).collect();
    status.remote_share_floor_reason = Some(why.clone());
    status.private_local_share_reason = Some(why.clone());
    status.remote_share_reason = Some(why);
    status.segment = None;
    status.remote_share = None;
    status.remote_share_all = None;
    status.remote_share_floor = None;
    status.private_local_share = None;
    status.accesses.clear();
    status.relations.clear();
    status.regions.clear();
    status.tenants.clear();
}

pub fn with_engine(
    status: &mut ClusterStatus,
    host: &HostView,
    policy: &ClusterPolicy,
    server: &Server,
    desired: &DesiredCluster,
    seen: &Cluster,
) {
    let (observer, DesiredCluster { plan, setting, .. }) = (&server.observer, desired);
    let (remote_share, private) = (remote_share(observer, host.sampling), observer.private.share());
    let floor = match server.mover().and_then(|mover| mover.moves.floor(plan)) {
        _ if seen.is_paused => Err("steering is paused".to_owned()),
        // Both are estimates, and what has been reached can be reached.
        Some((floor, why)) => remote_share.clone().map(|share| (floor.min(share), why)),
        None if plan.reach.is_none() => remote_share.clone().and(Err(FEW_SAMPLES.into())),
        None => remote_share.clone().and(Err("it is known after a pass over the segment".into())),
    };
    status.placement = PlacementStatus {
        strategy: policy.placement.strategy,
        shape: plan.shape,
        reason: match () {
            () if seen.is_paused => "paused: backends run anywhere, and pages stay".into(),
            () if setting.placement.strategy != policy.placement.strategy => {
                "pages cannot be moved here".into()
            }
            () => plan.reason.clone(),
        },
        nodes: plan.pages.as_ref().map(|pages| NodeSet::clone(&pages.spread)).unwrap_or_default(),
        pinning: server.pinner.mechanism(),
        settled: server.mover().is_none_or(|mover| mover.moves.sweep.is_settled()),
        sampling: if observer.activity.is_idle() { Pace::Off } else { host.sampling.pace },
        away_from_packets_share: plan.away_from_packets,
        away_from_packets_reason: plan.away_from_packets.is_none().then(|| {
            match &observer.connections.failure {
                _ if seen.is_paused => "steering is paused".into(),
                _ if !host.machine.has_distances() => {
                    "this machine has one node and one cache".into()
                }
                Some(why) => why.clone(),
                None => "no busy backend has a client on another host".into(),
            }
        }),
        batches: host.allowance.pacing.status().clone(),
    };
    status.nodes = nodes(host.machine, |node| observer.page_nodes.bytes_on(node));
    status.pools = pools(server, setting, seen);
    status.segment = server.mover().map(|mover| SegmentStatus {
        page_size_bytes: mover.page_size(),
        ..mover.segment().status()
    });
    status.remote_share = remote_share.as_ref().ok().copied();
    status.remote_share_reason = remote_share.err();
    status.remote_share_all = observer.accesses.remote_share_of_all();
    status.remote_share_floor = floor.as_ref().ok().map(|(floor, _)| *floor);
    status.remote_share_floor_reason = Some(floor.map_or_else(|why| why, |(_, why)| why));
    status.private_local_share = private.as_ref().ok().copied();
    status.private_local_share_reason = private.err();
    status.accesses = observer.accesses.routes();
    status.relations = relations(observer, plan);
    status.regions = regions(observer);
    status.tenants = tenants(observer, plan, setting);
}

pub fn limitations(host: &HostView, server: &Server, desired: &DesiredCluster) -> Vec<String> {
    let unsampled = host.sampling.failure().map(|why| format!("accesses are not sampled: {why}"));
    let decided = desired.limitations.iter().map(ToString::to_string);
    decided
        .chain(unsampled)
        .chain(server.limitations.clone())
        .chain(server.pinner.by_hand.describe())
        .collect()
}

fn remote_share(observer: &Observer, sampling: &Sampling) -> Result<f64, String> {
    match (sampling.failure(), &observer.map) {
        (Some(why), _) => Err(why.clone()),
        (_, SegmentMap::Ranges { .. }) => {
            Err("buffers cannot be told from the rest of the segment without SQL access".into())
        }
        _ => observer.accesses.remote_share_of_data().ok_or_else(|| {
            if observer.activity.is_idle() {
                "the backends use too little CPU time to be sampled"
            } else {
                FEW_SAMPLES
            }
            .into()
        }),
    }
}

fn nodes(machine: &Machine, segment_bytes: impl Fn(NodeId) -> Option<Bytes>) -> Vec<NodeStatus> {
    let status = |node: &Node| NodeStatus {
        id: node.id,
        cpus: node.cpus.clone(),
        busy: machine
            .idle(&node.cpus)
            .filter(|_| !node.cpus.is_empty())
            .map(|idle| 1.0 - idle / node.cpus.len() as f64),
        memory_bytes: node.memory_bytes,
        free_bytes: machine.free(node.id),
        segment_bytes: segment_bytes(node.id),
    };
    machine.topology.nodes.iter().map(status).collect()
}

/// A backend that no pool holds is counted in the one where it last ran.
fn pools(server: &Server, setting: &Setting, seen: &Cluster) -> Vec<PoolStatus> {
    let mut members: BTreeMap<PoolId, (Vec<Pid>, Load)> = BTreeMap::new();
    for backend in &seen.backends {
        let ran_on = || setting.pool_of_cpu(server.observer.backends.last_cpu(backend.pid)?);
        if let Some(pool) =
            server.pinner.held.members.get(&backend.pid).map(|place| place.pool).or_else(ran_on)
        {
            let (pids, load) = members.entry(pool).or_default();
            pids.push(backend.pid);
            *load += backend.load;
        }
    }
    let status = |pool: &Pool| {
        let id = pool.id;
        let (pids, load) = members.remove(&id).unwrap_or_default();
        PoolStatus {
            node: pool.node,
            cpus: server.pinner.held.pools.get(&id).map_or(&pool.cpus, |cpus| cpus).clone(),
            pids,
            running: Some(load.running),
            waiting: server.observer.backends.counts_waiting.then_some(load.waiting),
        }
    };
    setting.pools.iter().map(status).collect()
}

fn relations(observer: &Observer, plan: &Plan) -> Vec<RelationStatus> {
    let status = |heat: Heat<Subject>| RelationStatus {
        database: heat
            .of
            .database()
            .and_then(|database| observer.sql.databases.get(&database).cloned()),
        name: name_of(heat.of, observer),
        share: heat.share,
        remote_share: heat.remote_share,
        node: plan
            .pages
            .as_ref()
            .map(|pages| pages.home_of(heat.of))
            .filter(|home| home.len() == 1)
            .and_then(|home| home.first()),
    };
    observer.accesses.hottest_subjects(HOTTEST_RELATIONS).into_iter().map(status).collect()
}

fn name_of(subject: Subject, observer: &Observer) -> String {
    match (subject, &observer.segment) {
        (Subject::Relation(relation), _) => observer
            .sql
            .name_of(relation)
            .map_or_else(|| format!("file {}", relation.file), String::from),
        (Subject::Range(number), Some(segment)) => {
            let (_, length) = range_of(0, segment.size(), segment.page_size);
            format!("{length} at offset {}", Bytes(u64::from(number) * length.0))
        }
        (Subject::Range(number), None) => format!("range {number}"),
    }
}

fn regions(observer: &Observer) -> Vec<RegionStatus> {
    let SegmentMap::Buffers { layout, .. } = &observer.map else { return Vec::new() };
    let status = |heat: Heat<Option<usize>>| RegionStatus {
        name: heat
            .of
            .and_then(|at| layout.regions.get(at))
            .map_or(UNNAMED_REGION, |region| &region.name)
            .into(),
        share: heat.share,
        remote_share: heat.remote_share,
    };
    observer.accesses.hottest_regions(HOTTEST_REGIONS).into_iter().map(status).collect()
}

fn tenants(observer: &Observer, plan: &Plan, setting: &Setting) -> Vec<TenantStatus> {
    let status = |tenant: &Tenant| TenantStatus {
        name: match tenant.told_apart_by {
            Some(subject) => format!("{} ({})", tenant.name, name_of(subject, observer)),
            None => tenant.name.clone(),
        },
        nodes: setting.nodes_of_pools(&tenant.pools),
        backends: tenant.backends,
        running: tenant.running,
        best_port: None,
    };
    plan.tenants.iter().map(status).collect()
}
