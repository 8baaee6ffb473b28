//! Putting a tick's findings into the form that `status` shows.

use std::collections::BTreeMap;

use numasteer_model::layout::Pool;
use numasteer_model::placement::{Heat, Load, Setting, Snapshot, Subject, Tenant, range_of};
use numasteer_model::policy::Policy;
use numasteer_model::status::{
    NodeStatus, PlacementStatus, PoolStatus, RegionStatus, RelationStatus, Report, SegmentStatus,
    TenantStatus,
};
use numasteer_model::topology::Node;
use numasteer_model::{Bytes, NodeId, NodeSet, Pid};

use super::observe::observer::{HOTTEST_RELATIONS, Observer};
use super::observe::touches::Map;
use super::steering::Steering;
use super::watch::Watch;

const HOTTEST_REGIONS: usize = 8;
const FEW_SAMPLES: &str = "too few buffer accesses were sampled lately";
/// What the server allocates without giving it a name.
const UNNAMED_REGION: &str = "locks, process table and hash entries";

pub fn without_engine(steering: &Steering, policy: &Policy, why: String) -> Report {
    let layout = steering
        .machine
        .setting(policy, None)
        .map(|(setting, _)| setting.layout)
        .unwrap_or_default();
    let empty = |pool: Pool| PoolStatus {
        node: pool.node,
        cpus: pool.cpus,
        pids: Vec::new(),
        running: None,
        waiting: None,
    };
    Report {
        placement: PlacementStatus {
            strategy: policy.placement.strategy,
            reason: why.clone(),
            batches: steering.allowance.pacing.status().clone(),
            ..PlacementStatus::default()
        },
        nodes: nodes(steering, |_| None),
        pools: layout.pools.into_iter().map(empty).collect(),
        moved_bytes: steering.allowance.moved,
        remote_share_floor_reason: Some(why.clone()),
        private_local_share_reason: Some(why.clone()),
        remote_share_reason: Some(why),
        ..Report::default()
    }
}

pub fn with_engine(
    steering: &Steering,
    watch: &Watch,
    policy: &Policy,
    setting: &Setting,
    snapshot: &Snapshot,
) -> Report {
    let (observer, plan) = (&watch.observer, &watch.plan);
    let (remote_share, private) = (remote_share(observer), observer.private.share());
    let floor = match watch.mover().and_then(|mover| mover.floor(plan)) {
        _ if steering.paused => Err("steering is paused".to_owned()),
        // Both are estimates, and what has been reached can be reached.
        Some((floor, why)) => remote_share.clone().map(|share| (floor.min(share), why)),
        None if plan.reach.is_none() => remote_share.clone().and(Err(FEW_SAMPLES.into())),
        None => remote_share.clone().and(Err("it is known after a pass over the segment".into())),
    };
    Report {
        placement: PlacementStatus {
            strategy: policy.placement.strategy,
            shape: plan.shape,
            reason: match () {
                () if steering.paused => "paused: backends run anywhere, and pages stay".into(),
                () if setting.placement.strategy != policy.placement.strategy => {
                    "pages cannot be moved here".into()
                }
                () => plan.reason.clone(),
            },
            nodes: plan
                .pages
                .as_ref()
                .map(|pages| NodeSet::clone(&pages.spread))
                .unwrap_or_default(),
            pinning: watch.pinner.mechanism,
            settled: watch.is_settled(setting),
            sampling: observer.sampling.pace,
            batches: steering.allowance.pacing.status().clone(),
        },
        nodes: nodes(steering, |node| observer.survey.bytes_on(node)),
        pools: pools(steering, watch, setting, snapshot),
        segment: watch.mover().map(|mover| SegmentStatus {
            page_size_bytes: mover.page_size(),
            ..mover.segment().status()
        }),
        moved_bytes: steering.allowance.moved,
        remote_share: remote_share.as_ref().ok().copied(),
        remote_share_reason: remote_share.err(),
        remote_share_all: observer.accesses.remote_share_of_all(),
        remote_share_floor: floor.as_ref().ok().map(|(floor, _)| *floor),
        remote_share_floor_reason: Some(floor.map_or_else(|why| why, |(_, why)| why)),
        private_local_share: private.as_ref().ok().copied(),
        private_local_share_reason: private.err(),
        accesses: observer.accesses.routes(),
        relations: relations(watch),
        regions: regions(observer),
        tenants: tenants(watch),
        limitations: watch.limitations.clone(),
        ..Report::default()
    }
}

fn remote_share(observer: &Observer) -> Result<f64, String> {
    match (observer.sampling.failure(), &observer.map) {
        (Some(why), _) => Err(why.clone()),
        (_, Map::Ranges { .. }) => {
            Err("buffers cannot be told from the rest of the segment without SQL access".into())
        }
        _ => observer.accesses.remote_share_of_data().ok_or_else(|| {
            if observer.activity.is_idle() {
                "the server is idle, so it is not sampled"
            } else {
                FEW_SAMPLES
            }
            .into()
        }),
    }
}

fn nodes(steering: &Steering, segment_bytes: impl Fn(NodeId) -> Option<Bytes>) -> Vec<NodeStatus> {
    let machine = &steering.machine;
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

/// A backend that no pool holds is counted on the node where it last ran.
fn pools(
    steering: &Steering,
    watch: &Watch,
    setting: &Setting,
    snapshot: &Snapshot,
) -> Vec<PoolStatus> {
    let mut members: BTreeMap<NodeId, (Vec<Pid>, Load)> = BTreeMap::new();
    for backend in &snapshot.backends {
        let ran_on = || steering.machine.node_of(watch.observer.backends.last_cpu(backend.pid)?);
        if let Some(pool) = watch.pinner.pool_of(backend.pid).or_else(ran_on) {
            let (pids, load) = members.entry(pool).or_default();
            pids.push(backend.pid);
            *load += backend.load;
        }
    }
    let status = |pool: &Pool| {
        let (pids, load) = members.remove(&pool.node).unwrap_or_default();
        PoolStatus {
            node: pool.node,
            cpus: watch.pinner.cpus_of(pool.node).unwrap_or(&pool.cpus).clone(),
            pids,
            running: Some(load.running),
            waiting: watch.observer.backends.counts_waiting.then_some(load.waiting),
        }
    };
    setting.layout.pools.iter().map(status).collect()
}

fn relations(watch: &Watch) -> Vec<RelationStatus> {
    let observer = &watch.observer;
    let status = |heat: Heat<Subject>| RelationStatus {
        database: heat
            .of
            .database()
            .and_then(|database| observer.inquiry.databases.get(&database).cloned()),
        name: name_of(heat.of, observer),
        share: heat.share,
        remote_share: heat.remote_share,
        node: watch
            .plan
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
            .inquiry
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
    let Map::Buffers { layout, .. } = &observer.map else { return Vec::new() };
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

fn tenants(watch: &Watch) -> Vec<TenantStatus> {
    let status = |tenant: &Tenant| TenantStatus {
        name: match tenant.told_apart_by {
            Some(subject) => format!("{} ({})", tenant.name, name_of(subject, &watch.observer)),
            None => tenant.name.clone(),
        },
        nodes: tenant.nodes.clone(),
        backends: tenant.backends,
        running: tenant.running,
        best_port: None,
    };
    watch.plan.tenants.iter().map(status).collect()
}
