//! How many nodes to use: the fewest and nearest that hold both the load and the memory.
//!
//! On one node nothing is remote, whatever the access pattern. So this goes by CPU load, not by
//! samples. Widening takes seconds; narrowing waits until it has paid to.

use std::time::Duration;

use super::evidence::Evidence;
use super::streak::{BackOff, Streak, seconds};
use super::world::World;
use crate::policy::Strategy;
use crate::{Bytes, NodeId, NodeSet};

/// Nodes are chosen so that the load fills no more than this share of their CPUs.
const LIGHT: f64 = 0.55;
/// Above this share, or when workers wait for this one, more nodes are taken.
const FULL: f64 = 0.85;
const WAITING: f64 = 0.25;
/// In CPUs. An idle server is not worth moving a page for.
const IDLE: f64 = 0.02;
const WIDEN_AFTER: Duration = seconds(2);
const NARROW_AFTER: Duration = seconds(10);

#[derive(Clone, Debug, Default)]
pub struct Confinement {
    light: Streak,
    full: Streak,
    narrowed_at: Duration,
    back_off: BackOff,
}

pub struct Change {
    pub nodes: NodeSet,
    pub reason: String,
}

impl Confinement {
    /// Whether a narrowing is being waited for.
    pub fn is_near(&self) -> bool {
        self.light.has_begun()
    }

    pub fn widen(
        &mut self,
        world: &World,
        evidence: &Evidence,
        active: &NodeSet,
    ) -> Option<Change> {
        let (load, capacity) = (evidence.load(), world.setting.capacity_of(active));
        let is_full = load.demand() > FULL * capacity || load.waiting > WAITING * capacity;
        let can_widen = active.len() < world.setting.layout.pools.len();
        let strays = world.setting.placement.strategy == Strategy::Adaptive
            && mostly_out_of_reach(world, evidence);
        let no_room = !holds_memory(world, active, 1.0);
        if !self.full.lasts(can_widen && (is_full || strays || no_room), world.now, WIDEN_AFTER) {
            return None;
        }
        self.full = Streak::default();
        if world.now < self.narrowed_at + seconds(300) {
            self.back_off.fail(world.now, seconds(30));
        }
        let wider = |nodes: &NodeSet| {
            nodes.len() > active.len() && !strays && fits(world, nodes, load.demand())
        };
        let reason = if is_full {
            format!("backends want {:.1} CPUs of the {capacity} that they have", load.demand())
        } else if strays {
            "most work is done by connections too short to pin, or pinned by hand".into()
        } else {
            "the segment no longer fits".into()
        };
        Some(Change { nodes: grow(world, active.clone(), wider), reason })
    }

    pub fn narrow(
        &mut self,
        world: &World,
        evidence: &Evidence,
        active: &NodeSet,
    ) -> Option<Change> {
        let demand = evidence.demand().max(evidence.load().demand());
        let worthwhile = (IDLE..LIGHT * world.setting.capacity_of(active)).contains(&demand)
            && !mostly_out_of_reach(world, evidence)
            && self.back_off.allows(world.now);
        let fewer =
            worthwhile.then(|| fewest(world, demand)).filter(|nodes| nodes.len() < active.len());
        // A lull must outlast the moving that it causes.
        let elsewhere = |nodes| world.snapshot.segment_bytes.saturating_sub(held_by(world, nodes));
        let moving = world.setting.time_to_move(fewer.as_ref().map_or(Bytes::ZERO, elsewhere));
        let long = NARROW_AFTER.max(2 * moving);
        if !self.light.lasts(fewer.is_some(), world.now, long) {
            return None;
        }
        (self.light, self.narrowed_at) = (Streak::default(), world.now);
        fewer.map(|nodes| {
            let capacity = world.setting.capacity_of(&nodes);
            Change {
                nodes,
                reason: format!(
                    "the load of {demand:.2} CPUs fits on {capacity}, and so does the segment"
                ),
            }
        })
    }
}

/// Of equally few and equally near nodes, those that hold most of the segment already.
pub fn fewest(world: &World, demand: f64) -> NodeSet {
    (world.setting.pool_nodes().iter())
        .map(|seed| grow(world, NodeSet::single(seed), |nodes| fits(world, nodes, demand)))
        .min_by_key(|nodes| {
            let memory = world.setting.memory_of(nodes);
            let reach: u32 = nodes.iter().map(|node| distance_to(world, node, &memory)).sum();
            (nodes.len(), reach, std::cmp::Reverse(held_by(world, nodes)))
        })
        .unwrap_or_default()
}

/// How much of the segment is in these pools' memory.
fn held_by(world: &World, pools: &NodeSet) -> Bytes {
    world.setting.memory_of(pools).iter().map(|node| world.node(node).segment_bytes).sum()
}

/// Adds the nearest pools, one at a time, until `enough` or there are no more.
fn grow(world: &World, mut nodes: NodeSet, enough: impl Fn(&NodeSet) -> bool) -> NodeSet {
    let mut others: Vec<NodeId> = world.setting.pool_nodes().difference(&nodes).iter().collect();
    others.sort_by_cached_key(|&node| distance_to(world, node, &nodes));
    for node in others {
        if enough(&nodes) {
            break;
        }
        nodes.insert(node);
    }
    nodes
}

fn distance_to(world: &World, from: NodeId, nodes: &NodeSet) -> u32 {
    nodes.iter().map(|to| world.setting.topology.distance(from, to)).sum()
}

fn fits(world: &World, nodes: &NodeSet, demand: f64) -> bool {
    // The rest of a node is for the backends' own memory and the page cache.
    demand <= LIGHT * world.setting.capacity_of(nodes) && holds_memory(world, nodes, 0.8)
}

fn holds_memory(world: &World, nodes: &NodeSet, usable_share: f64) -> bool {
    let space: Bytes = world.setting.memory_of(nodes).iter().map(|node| world.space_on(node)).sum();
    world.snapshot.segment_bytes.0 as f64 <= usable_share * space.0 as f64
}

/// Connections that end within a second run on every node, wherever the memory is, and backends
/// that are pinned by hand stay where they are.
fn mostly_out_of_reach(world: &World, evidence: &Evidence) -> bool {
    let by_hand = evidence.members.iter().filter(|member| member.by_hand.is_some());
    let by_hand: f64 = by_hand.map(|member| member.demand).sum();
    let ours = evidence.demand() - by_hand;
    world.snapshot.transient_load > ours.max(0.25) || by_hand > ours.max(IDLE)
}
