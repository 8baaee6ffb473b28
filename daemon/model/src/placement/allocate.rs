//! Giving each group its nodes.
//!
//! A pool's *pressure* is the CPU demand on it over its CPUs. A group keeps the nodes that it has.
//! One without any, the busiest first, takes as many as its demand fills, choosing for low pressure,
//! then for where its pages already are, for room, and for nearness to its other nodes.
//! When a pool stays well above the rest, the groups that relieve it most for the fewest bytes move.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::evidence::Evidence;
use super::groups::{Group, Kind};
use super::situation::Situation;
use super::snapshot::Identity;
use crate::tunables::TUNABLES;
use crate::{Bytes, NodeId, NodeSet};

const MOST_REMEMBERED: usize = 4096;

/// The homes of tenants by who they connect as, for when all of their backends have gone.
#[derive(Clone, Debug, Default)]
pub struct Remembered(BTreeMap<Identity, Arc<NodeSet>>);

/// A group, by its place in the list, and its new nodes.
pub type Relocation = (usize, Arc<NodeSet>);

pub struct Allocator<'a> {
    situation: &'a Situation<'a>,
    evidence: &'a Evidence,
    active: &'a Arc<NodeSet>,
    demand: BTreeMap<NodeId, f64>,
    /// Bytes promised to each node by this round's choices.
    promised: BTreeMap<NodeId, Bytes>,
    mean_pressure: f64,
}

impl Remembered {
    pub fn record(&mut self, groups: &[Group], evidence: &Evidence) {
        if self.0.len() > MOST_REMEMBERED {
            self.0.clear();
        }
        for group in groups.iter().filter(|group| group.is_movable()) {
            let identity = &evidence.members[group.members[0]].identity;
            if identity.database.is_some() {
                self.0.insert(identity.clone(), group.nodes.clone());
            }
        }
    }
}

impl<'a> Allocator<'a> {
    pub fn new(
        situation: &'a Situation<'a>,
        evidence: &'a Evidence,
        active: &'a Arc<NodeSet>,
    ) -> Self {
        let mean_pressure = (evidence.demand() / situation.setting.capacity_of(active)).max(0.01);
        let demand = active.iter().map(|node| (node, 0.0)).collect();
        Self { situation, evidence, active, demand, promised: BTreeMap::new(), mean_pressure }
    }

    /// Fills in every group's nodes, and returns the groups that had none before.
    pub fn settle(&mut self, groups: &mut [Group], remembered: &Remembered) -> Vec<usize> {
        let mut homeless = Vec::new();
        for (at, group) in groups.iter_mut().enumerate() {
            if group.is_movable() {
                let Some(nodes) = self.present_home(group, remembered) else {
                    homeless.push(at);
                    continue;
                };
                group.nodes = nodes;
            }
            self.add(&group.nodes, group.demand);
        }
        for &at in &homeless {
            groups[at].nodes =
                self.choose(&groups[at], self.nodes_filled(&groups[at]).round() as usize);
        }
        homeless
    }

    /// The moves that would even out the pools. The allocator then counts them as made.
    pub fn rebalance(&mut self, groups: &[Group]) -> Vec<Relocation> {
        let mut moves: Vec<Relocation> = Vec::new();
        for (at, group) in groups.iter().enumerate().filter(|(_, group)| group.is_movable()) {
            let filled = self.nodes_filled(group);
            if (filled - group.nodes.len() as f64).abs() > 0.6 {
                self.add(&group.nodes, -group.demand);
                moves.push((at, self.choose(group, filled.round() as usize)));
            }
        }
        for node in self.active.iter() {
            while let Some(relocation) = self.relieve(node, groups, &moves) {
                moves.push(relocation);
            }
        }
        moves
    }

    pub fn size_of(&self, group: &Group) -> Bytes {
        group
            .subjects(self.evidence)
            .into_keys()
            .map(|subject| self.evidence.size_of(subject))
            .sum()
    }

    /// Where most of its weight lives now.
    fn present_home(&self, group: &Group, remembered: &Remembered) -> Option<Arc<NodeSet>> {
        let mut weights: Vec<(&Arc<NodeSet>, f64)> = Vec::new();
        for member in group.each(self.evidence) {
            let Some(home) = &member.home else { continue };
            let weight = member.demand + TUNABLES.allocating.least_demand;
            match weights.iter_mut().find(|(known, _)| *known == home) {
                Some((_, total)) => *total += weight,
                None => weights.push((home, weight)),
            }
        }
        let heaviest = weights.into_iter().max_by(|a, b| a.1.total_cmp(&b.1)).map(|(home, _)| home);
        // A cluster with samples goes by where its pages are: its identity may be another tenant's too.
        let by_name = || {
            let unsampled = matches!(group.kind, Kind::Named(_));
            group
                .each(self.evidence)
                .filter(|_| unsampled)
                .find_map(|member| remembered.0.get(&member.identity))
        };
        heaviest.or_else(by_name).filter(|home| home.is_subset(self.active)).cloned()
    }

    /// Under overload a node's fair share is more than its CPUs.
    fn nodes_filled(&self, group: &Group) -> f64 {
        let a_node = self.situation.setting.capacity_of(self.active) / self.active.len() as f64;
        (group.demand / (a_node * self.mean_pressure.max(0.7))).clamp(1.0, self.active.len() as f64)
    }

    fn choose(&mut self, group: &Group, count: usize) -> Arc<NodeSet> {
        let part = group.demand.max(TUNABLES.allocating.least_demand) / count as f64;
        let bytes = Bytes(self.size_of(group).0 / count as u64);
        let nearness = self.nearness_to_pages(group);
        let mut nodes = NodeSet::new();
        while nodes.len() < count {
            let cost = |node: NodeId| {
                let apart: f64 = nodes.iter().map(|chosen| self.farness(node, chosen)).sum();
                self.pressure_with(node, part) / self.mean_pressure
                    - TUNABLES.allocating.stay_with_pages * nearness[&node]
                    + TUNABLES.allocating.stay_with_pages * apart / nodes.len().max(1) as f64
                    + if self.has_room(node, bytes) { 0.0 } else { 1.0 }
            };
            let costs = self
                .active
                .iter()
                .filter(|&node| !nodes.contains(node))
                .map(|node| (node, cost(node)));
            let Some((best, _)) = costs.min_by(|a, b| a.1.total_cmp(&b.1)) else { break };
            *self.promised.entry(self.memory_node(best)).or_default() += bytes;
            nodes.insert(best);
        }
        self.add(&nodes, group.demand.max(TUNABLES.allocating.least_demand));
        Arc::new(nodes)
    }

    fn relieve(
        &mut self,
        hot: NodeId,
        groups: &[Group],
        made: &[Relocation],
    ) -> Option<Relocation> {
        let pressure = self.pressure_with(hot, 0.0);
        if pressure < TUNABLES.allocating.hot.0.max(TUNABLES.allocating.hot.1 * self.mean_pressure)
        {
            return None;
        }
        let coolest = |demand: f64| {
            let pressures = self.active.iter().map(|node| (node, self.pressure_with(node, demand)));
            pressures
                .min_by(|a, b| a.1.total_cmp(&b.1))
                .filter(|(_, after)| *after < TUNABLES.allocating.worth_moving * pressure)
        };
        let candidates = groups.iter().enumerate().filter(|(at, group)| {
            let matters = group.demand > 0.02 * self.demand[&hot];
            let here = group.nodes.len() == 1 && group.nodes.contains(hot);
            group.is_movable() && here && matters && made.iter().all(|(moved, _)| moved != at)
        });
        let (at, target, bytes, _) = candidates
            .filter_map(|(at, group)| {
                let (target, _) = coolest(group.demand)?;
                let bytes = self.size_of(group);
                let relief_a_byte = group.demand / (bytes + Bytes::mib(64)).0 as f64;
                self.has_room(target, bytes).then_some((at, target, bytes, relief_a_byte))
            })
            .max_by(|a, b| a.3.total_cmp(&b.3))?;
        let nodes = Arc::new(NodeSet::single(target));
        self.add(&groups[at].nodes, -groups[at].demand);
        self.add(&nodes, groups[at].demand);
        *self.promised.entry(self.memory_node(target)).or_default() += bytes;
        Some((at, nodes))
    }

    /// For each pool, from 1 if the group's data is all local to 0 if it is all far away.
    fn nearness_to_pages(&self, group: &Group) -> BTreeMap<NodeId, f64> {
        let mut data_on: BTreeMap<NodeId, f64> = BTreeMap::new();
        for &(node, count) in group.each(self.evidence).flat_map(|member| member.data_on.entries())
        {
            *data_on.entry(node).or_default() += f64::from(count);
        }
        let total = data_on.values().sum::<f64>().max(1.0);
        let nearness = |pool| {
            data_on
                .iter()
                .map(|(&node, count)| count * (1.0 - self.farness(pool, node)))
                .sum::<f64>()
        };
        self.active.iter().map(|pool| (pool, nearness(pool) / total)).collect()
    }

    /// 0 for local memory, and 1 for memory at twice that distance.
    fn farness(&self, from: NodeId, to: NodeId) -> f64 {
        f64::from(self.situation.setting.distance(from, to)) / 10.0 - 1.0
    }

    fn has_room(&self, pool: NodeId, bytes: Bytes) -> bool {
        let node = self.memory_node(pool);
        self.promised.get(&node).copied().unwrap_or_default() + bytes
            <= self.situation.space_on(node)
    }

    fn memory_node(&self, pool: NodeId) -> NodeId {
        self.situation.setting.pool(pool).map_or(pool, |pool| pool.memory_node)
    }

    fn pressure_with(&self, node: NodeId, more: f64) -> f64 {
        (self.demand[&node] + more) / self.situation.setting.capacity(node)
    }

    fn add(&mut self, nodes: &NodeSet, demand: f64) {
        for node in nodes.iter() {
            *self.demand.entry(node).or_default() += demand / nodes.len() as f64;
        }
    }
}
