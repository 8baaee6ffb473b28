//! Giving each group its pools.
//!
//! A pool's *pressure* is the CPU demand on it over its CPUs. A group keeps the pools that it has.
//! One without any, the busiest first, takes as many as its demand fills, choosing for low pressure,
//! then for where its pages already are, for room, and for nearness to its other pools.
//! When a pool stays well above the rest, the groups that relieve it most for the fewest bytes move.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::evidence::Evidence;
use super::groups::{Group, Kind};
use super::samples::Identity;
use super::situation::Situation;
use crate::tunables::TUNABLES;
use crate::{Bytes, NodeId, PoolId, PoolSet};

const MOST_REMEMBERED: usize = 4096;

/// The homes of tenants by who they connect as, for when all of their backends have gone.
#[derive(Clone, Debug, Default)]
pub struct Remembered(BTreeMap<Identity, Arc<PoolSet>>);

/// A group, by its place in the list, and its new pools.
pub type Relocation = (usize, Arc<PoolSet>);

pub struct Allocator<'a> {
    situation: &'a Situation<'a>,
    evidence: &'a Evidence,
    active: &'a Arc<PoolSet>,
    demand: BTreeMap<PoolId, f64>,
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
                self.0.insert(identity.clone(), group.pools.clone());
            }
        }
    }
}

impl<'a> Allocator<'a> {
    pub fn new(
        situation: &'a Situation<'a>,
        evidence: &'a Evidence,
        active: &'a Arc<PoolSet>,
    ) -> Self {
        let mean_pressure = (evidence.demand() / situation.setting.capacity_of(active)).max(0.01);
        let demand = active.iter().map(|pool| (pool, 0.0)).collect();
        Self { situation, evidence, active, demand, promised: BTreeMap::new(), mean_pressure }
    }

    /// Fills in every group's pools, and returns the groups that had none before.
    pub fn settle(&mut self, groups: &mut [Group], remembered: &Remembered) -> Vec<usize> {
        let mut homeless = Vec::new();
        for (at, group) in groups.iter_mut().enumerate() {
            if group.is_movable() {
                let Some(pools) = self.present_home(group, remembered) else {
                    homeless.push(at);
                    continue;
                };
                group.pools = pools;
            }
            self.add(&group.pools, group.demand);
        }
        for &at in &homeless {
            groups[at].pools =
                self.choose(&groups[at], self.pools_filled(&groups[at]).round() as usize);
        }
        homeless
    }

    /// The moves that would even out the pools. The allocator then counts them as made.
    pub fn rebalance(&mut self, groups: &[Group]) -> Vec<Relocation> {
        let mut moves: Vec<Relocation> = Vec::new();
        for (at, group) in groups.iter().enumerate().filter(|(_, group)| group.is_movable()) {
            let filled = self.pools_filled(group);
            if (filled - group.pools.len() as f64).abs() > 0.6 {
                self.add(&group.pools, -group.demand);
                moves.push((at, self.choose(group, filled.round() as usize)));
            }
        }
        for pool in self.active.iter() {
            while let Some(relocation) = self.relieve(pool, groups, &moves) {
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
    fn present_home(&self, group: &Group, remembered: &Remembered) -> Option<Arc<PoolSet>> {
        let mut weights: Vec<(&Arc<PoolSet>, f64)> = Vec::new();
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
    fn pools_filled(&self, group: &Group) -> f64 {
        let a_pool = self.situation.setting.capacity_of(self.active) / self.active.len() as f64;
        (group.demand / (a_pool * self.mean_pressure.max(0.7))).clamp(1.0, self.active.len() as f64)
    }

    fn choose(&mut self, group: &Group, count: usize) -> Arc<PoolSet> {
        let part = group.demand.max(TUNABLES.allocating.least_demand) / count as f64;
        let bytes = Bytes(self.size_of(group).0 / count as u64);
        let nearness = self.nearness_to_pages(group);
        let scale = self.mean_pressure.max(TUNABLES.allocating.light_pressure);
        let mut pools = PoolSet::new();
        while pools.len() < count {
            let cost = |pool: PoolId| {
                let apart: f64 = pools.iter().map(|chosen| self.farness(pool, chosen)).sum();
                self.pressure_with(pool, part) / scale
                    - TUNABLES.allocating.stay_with_pages * nearness[&pool]
                    + TUNABLES.allocating.stay_with_pages * apart / pools.len().max(1) as f64
                    + if self.has_room(pool, bytes) { 0.0 } else { 1.0 }
            };
            let costs = self
                .active
                .iter()
                .filter(|&pool| !pools.contains(pool))
                .map(|pool| (pool, cost(pool)));
            let Some((best, _)) = costs.min_by(|a, b| a.1.total_cmp(&b.1)) else { break };
            *self.promised.entry(self.situation.setting.memory_node(best)).or_default() += bytes;
            pools.insert(best);
        }
        self.add(&pools, group.demand.max(TUNABLES.allocating.least_demand));
        Arc::new(pools)
    }

    fn relieve(
        &mut self,
        hot: PoolId,
        groups: &[Group],
        made: &[Relocation],
    ) -> Option<Relocation> {
        let pressure = self.pressure_with(hot, 0.0);
        if pressure < TUNABLES.allocating.hot.0.max(TUNABLES.allocating.hot.1 * self.mean_pressure)
        {
            return None;
        }
        let coolest = |demand: f64| {
            let pressures = self.active.iter().map(|pool| (pool, self.pressure_with(pool, demand)));
            pressures
                .min_by(|a, b| a.1.total_cmp(&b.1))
                .filter(|(_, after)| *after < TUNABLES.allocating.worth_moving * pressure)
        };
        let candidates = groups.iter().enumerate().filter(|(at, group)| {
            let matters = group.demand > 0.02 * self.demand[&hot];
            let here = group.pools.len() == 1 && group.pools.contains(hot);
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
        let pools = Arc::new(PoolSet::single(target));
        self.add(&groups[at].pools, -groups[at].demand);
        self.add(&pools, groups[at].demand);
        *self.promised.entry(self.situation.setting.memory_node(target)).or_default() += bytes;
        Some((at, pools))
    }

    /// For each pool, from 1 if the group's data is all local to 0 if it is all far away.
    fn nearness_to_pages(&self, group: &Group) -> BTreeMap<PoolId, f64> {
        let mut data_on: BTreeMap<NodeId, f64> = BTreeMap::new();
        for &(node, count) in group.each(self.evidence).flat_map(|member| member.data_on.entries())
        {
            *data_on.entry(node).or_default() += f64::from(count);
        }
        let total = data_on.values().sum::<f64>().max(1.0);
        let nearness = |pool| {
            data_on
                .iter()
                .map(|(&node, count)| count * (1.0 - self.farness(pool, PoolId::Node(node))))
                .sum::<f64>()
        };
        self.active.iter().map(|pool| (pool, nearness(pool) / total)).collect()
    }

    /// 0 for local memory, and 1 for memory at twice that distance.
    fn farness(&self, from: PoolId, to: PoolId) -> f64 {
        f64::from(self.situation.setting.distance(from, to)) / 10.0 - 1.0
    }

    fn has_room(&self, pool: PoolId, bytes: Bytes) -> bool {
        let node = self.situation.setting.memory_node(pool);
        self.promised.get(&node).copied().unwrap_or_default() + bytes
            <= self.situation.space_on(node)
    }

    fn pressure_with(&self, pool: PoolId, more: f64) -> f64 {
        (self.demand[&pool] + more) / self.situation.setting.capacity(pool)
    }

    fn add(&mut self, pools: &PoolSet, demand: f64) {
        for pool in pools.iter() {
            *self.demand.entry(pool).or_default() += demand / pools.len() as f64;
        }
    }
}
