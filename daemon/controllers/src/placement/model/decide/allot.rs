//! Which nodes each of several clusters gets. Whole clusters on separate nodes share nothing.
//!
//! A cluster gets as many nodes as its load fills and its segment needs, from those that its
//! operator allows: the least busy ones, nearest to its pages. More come within seconds. Fewer, or
//! others, come only once the load has lasted longer than the move will take.
//!
//! Strangers choose last, and the others choose as if they were not there.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::back_off::BackOff;
use crate::observation::{Cluster, Host};
use crate::placement::{Allotment, ClusterDemand, NewPools, Reason, Setting, Streak};
use crate::tunables::TUNABLES;
use crate::{Bytes, ClusterName, CpuSet, NodeId, PoolId, PoolSet};

pub(super) struct Claim<'a> {
    pub name: &'a ClusterName,
    pub cluster: &'a Cluster,
    pub setting: &'a Setting,
    pub standing: ClusterDemand,
    /// The pools that its standbys leave to it. It stays on those, and borrows what idles.
    pub beside_standby: Option<PoolSet>,
}

#[derive(Default)]
pub(super) struct Allotter {
    clusters: BTreeMap<ClusterName, Memory>,
    /// One cluster at a time changes places, and the rest wait to see what comes of it.
    no_swap_until: Duration,
    no_swap_of_strangers_until: Duration,
}

#[derive(Clone, Copy, Default)]
struct Memory {
    demand: Option<f64>,
    too_few: Streak,
    too_many: Streak,
    crowded: Streak,
    narrowed_at: Option<Duration>,
    back_off: BackOff,
}

/// The clusters as they stand, with the choices made so far in this second.
struct Round<'a> {
    host: &'a Host,
    claims: Vec<(Claim<'a>, f64)>,
    demand: f64,
    running: f64,
    mean_pressure: f64,
}

impl Allotter {
    /// Nothing for a cluster that has the host to itself: its own planner chooses.
    pub fn allot(
        &mut self,
        claims: Vec<Claim>,
        host: &Host,
        now: Duration,
    ) -> BTreeMap<ClusterName, Allotment> {
        self.clusters.retain(|name, _| claims.len() > 1 && claims.iter().any(|it| it.name == name));
        if claims.len() < 2 {
            return BTreeMap::new();
        }
        let smoothed = |claim: &Claim| {
            let latest = claim.cluster.demand();
            let demand =
                self.clusters.entry(claim.name.clone()).or_default().demand.get_or_insert(latest);
            *demand += TUNABLES.host.smoothing * (latest - *demand);
            *demand
        };
        let demands: Vec<f64> = claims.iter().map(smoothed).collect();
        let (strangers, vouched): (Vec<_>, Vec<_>) =
            claims.into_iter().zip(demands).partition(|(claim, _)| claim.cluster.is_stranger);
        let mut allotments = BTreeMap::new();
        let mut round = Round::new(vouched, host);
        if round.claims.len() > 1 {
            allotments.extend(self.let_choose(&mut round, false, now));
        }
        if !strangers.is_empty() {
            let mut round = Round::new(round.claims.into_iter().chain(strangers).collect(), host);
            allotments.extend(self.let_choose(&mut round, true, now));
        }
        allotments
    }

    fn let_choose(
        &mut self,
        round: &mut Round,
        strangers: bool,
        now: Duration,
    ) -> BTreeMap<ClusterName, Allotment> {
        let no_swap_until =
            if strangers { &mut self.no_swap_of_strangers_until } else { &mut self.no_swap_until };
        let mut allotments = BTreeMap::new();
        for at in 0..round.claims.len() {
            if round.claims[at].0.cluster.is_stranger != strangers {
                continue;
            }
            let name = round.claims[at].0.name;
            let memory = self.clusters.entry(name.clone()).or_default();
            let new_pools = round.reconsider(at, memory, no_swap_until, now);
            if let Some(new) = &new_pools {
                round.claims[at].0.standing.pools = new.pools.clone();
            }
            let held = |Claim { standing, setting, .. }: &Claim| {
                standing.pools.len() < setting.pools.len() || setting.layout.limits_cpus
            };
            let others = round.demand_beside(at, held);
            let is_near = memory.too_many.has_begun();
            allotments.insert(name.clone(), Allotment { new_pools, is_near, others });
        }
        allotments
    }
}

impl<'a> Round<'a> {
    /// The busiest chooses first.
    fn new(mut claims: Vec<(Claim<'a>, f64)>, host: &'a Host) -> Self {
        claims.sort_by(|a, b| b.1.total_cmp(&a.1));
        let cpus: CpuSet =
            claims.iter().flat_map(|(it, _)| it.setting.layout.engine_cpus.iter()).collect();
        let demand: f64 = claims.iter().map(|(_, demand)| demand).sum();
        let running = claims.iter().map(|(it, _)| it.cluster.running()).sum();
        let mean_pressure = (demand / cpus.len() as f64).max(0.01);
        Self { host, claims, demand, running, mean_pressure }
    }

    fn reconsider(
        &self,
        at: usize,
        memory: &mut Memory,
        no_swap_until: &mut Duration,
        now: Duration,
    ) -> Option<NewPools> {
        let (Claim { cluster, setting, standing, beside_standby, .. }, demand) = &self.claims[at];
        let (present, all) = (&standing.pools, setting.all_pools());
        if !standing.is_movable || all.len() == 1 {
            *memory = Memory { demand: memory.demand, ..Memory::default() };
            return None;
        }
        let fits =
            |pools: &&PoolSet| self.holds_segment(at, pools, 1.0) && !standing.is_out_of_reach;
        if let Some(pools) = beside_standby.as_ref().filter(fits) {
            (memory.too_few, memory.too_many, memory.crowded) = Default::default();
            let is_due = pools != present && standing.takes_trials;
            return is_due
                .then(|| NewPools { pools: pools.clone(), reason: Reason::BesideStandby });
        }
        let share = Reason::ShareOfHost { demand: *demand, others: self.demand - demand };
        let (count, reason) = match self.pools_filled(at, *demand, TUNABLES.host.excess.1) {
            _ if standing.is_out_of_reach => (all.len(), Reason::OutOfReach),
            _ if !self.holds_segment(at, present, 1.0) => {
                (present.len() + 1, Reason::SegmentExceeds)
            }
            count => (count, share.clone()),
        };
        let needs_more = count.min(all.len()) > present.len();
        if memory.too_few.lasts(needs_more, now, TUNABLES.host.widen_after) {
            if memory.narrowed_at.is_some_and(|at| now < at + TUNABLES.confining.early) {
                memory.back_off.fail(now, TUNABLES.confining.back_off);
            }
            memory.too_few = Streak::default();
            return Some(NewPools { pools: self.choose(at, present.clone(), count), reason });
        }

        let may_move = standing.takes_trials
            && !standing.is_out_of_reach
            && *demand >= TUNABLES.confining.idle
            && memory.back_off.allows(now);
        let count = self.fewest_pools(at).min(present.len());
        let best = may_move.then(|| self.choose(at, PoolSet::new(), count));
        let is_fewer = best.as_ref().is_some_and(|best| best.len() < present.len());
        let relieves = best.as_ref().is_some_and(|best| {
            best.len() == present.len() && now >= *no_swap_until && self.relieves(at, best)
        });
        let staying =
            best.iter().flat_map(|best| setting.memory_of(best).iter().collect::<Vec<_>>());
        let moving =
            cluster.segment_bytes.saturating_sub(staying.map(|it| cluster.bytes_on(it)).sum());
        let moving = setting.time_to_move(moving);
        let long = TUNABLES.confining.narrow_after.max(2 * moving);
        let narrows = memory.too_many.lasts(is_fewer, now, long);
        if memory.crowded.lasts(relieves, now, long) {
            *no_swap_until = now + TUNABLES.rebalancing.shortest_rest.max(4 * moving);
        } else if !narrows {
            return None;
        }
        (memory.too_many, memory.crowded) = Default::default();
        memory.narrowed_at = Some(now);
        Some(NewPools { pools: best?, reason: share })
    }

    /// On a full host, a longer queue need not get more CPU time: cgroups' weights decide that.
    /// A cluster loses nothing on the nodes that its present time fills, if it may stay there.
    fn fewest_pools(&self, at: usize) -> usize {
        let (claim, demand) = &self.claims[at];
        let (to_be_given, to_stay) = TUNABLES.host.excess;
        let share_of_time = claim.cluster.running() / self.running.max(f64::MIN_POSITIVE);
        let served = demand.min(share_of_time * self.demand);
        self.pools_filled(at, served, to_be_given).max(self.pools_filled(at, *demand, to_stay))
    }

    /// Under overload a node's fair share is more than its CPUs.
    fn pools_filled(&self, at: usize, demand: f64, excess: f64) -> usize {
        let (claim, _) = &self.claims[at];
        let layout = &claim.setting.layout;
        let a_pool = layout.engine_cpus.len() as f64 / claim.setting.pools.len() as f64;
        let filled = demand / (a_pool * self.mean_pressure.max(TUNABLES.host.filled));
        ((filled - excess).ceil() as usize).max(1)
    }

    /// Adds the best nodes to `nodes` until there are `count`, and they hold the segment.
    fn choose(&self, at: usize, mut pools: PoolSet, count: usize) -> PoolSet {
        let (Claim { cluster, setting, .. }, demand) = &self.claims[at];
        let others = self.demand_beside(at, |_| true);
        let placed: Bytes = cluster.segment_on.values().copied().sum();
        let part = Bytes(cluster.segment_bytes.0 / count as u64);
        let (all, stay) = (setting.all_pools(), TUNABLES.allocating.stay_with_pages);
        while pools.len() < count || !self.holds_segment(at, &pools, TUNABLES.confining.memory) {
            let cost = |pool: PoolId| {
                let memory = setting.memory_node(pool);
                let farness = |other| f64::from(setting.distance(pool, other)) / 10.0 - 1.0;
                let apart = pools.iter().map(farness).sum::<f64>() / pools.len().max(1) as f64;
                let local = cluster.bytes_on(memory).0 as f64 / placed.0.max(1) as f64;
                let has_room =
                    part.0 as f64 <= TUNABLES.confining.memory * self.space(at, memory).0 as f64;
                let wanted = others.get(&pool).unwrap_or(&0.0) + demand / count as f64;
                wanted / setting.capacity(pool) / self.mean_pressure
                    + stay * (apart - local)
                    + if has_room { 0.0 } else { TUNABLES.host.no_room }
            };
            let costs = all.iter().filter(|&pool| !pools.contains(pool)).map(|it| (it, cost(it)));
            let Some((best, _)) = costs.min_by(|a, b| a.1.total_cmp(&b.1)) else { break };
            pools.insert(best);
        }
        pools
    }

    /// Whether its nodes are hot, and these would be clearly cooler.
    fn relieves(&self, at: usize, pools: &PoolSet) -> bool {
        let (Claim { setting, standing, .. }, demand) = &self.claims[at];
        let others = self.demand_beside(at, |_| true);
        let pressure = |pools: &PoolSet| {
            let theirs: f64 = pools.iter().filter_map(|pool| others.get(&pool)).sum();
            (theirs + demand) / setting.capacity_of(pools)
        };
        let (present, hot) = (pressure(&standing.pools), TUNABLES.allocating.hot);
        present >= hot.0.max(hot.1 * self.mean_pressure)
            && pressure(pools) < TUNABLES.allocating.worth_moving * present
    }

    /// What the other clusters that `count` want of each node.
    fn demand_beside(&self, at: usize, count: impl Fn(&Claim) -> bool) -> BTreeMap<PoolId, f64> {
        let (mut wanted, ours) = (BTreeMap::new(), self.claims[at].0.setting);
        for (Claim { setting, standing, .. }, demand) in self.beside(at).filter(|(it, _)| count(it))
        {
            let a_cpu = demand / setting.capacity_of(&standing.pools);
            for pool in standing.pools.iter().filter_map(|pool| setting.pool(pool)) {
                if ours.pool(pool.id).is_some() {
                    *wanted.entry(pool.id).or_default() += a_cpu * pool.cpus.len() as f64;
                    continue;
                }
                // One of the two has pools by cache.
                for pool in pool.cpus.iter().filter_map(|cpu| ours.pool_of_cpu(cpu)) {
                    *wanted.entry(pool).or_default() += a_cpu;
                }
            }
        }
        wanted
    }

    fn holds_segment(&self, at: usize, pools: &PoolSet, usable_share: f64) -> bool {
        let Claim { cluster, setting, .. } = &self.claims[at].0;
        let space: Bytes = setting.memory_of(pools).iter().map(|node| self.space(at, node)).sum();
        cluster.segment_bytes.0 as f64 <= usable_share * space.0 as f64
    }

    /// The most of its segment that a node could hold, once the clusters that are held to fewer
    /// nodes have brought their pages there or taken them away.
    fn space(&self, at: usize, node: NodeId) -> Bytes {
        let mut space = self.host.room_on(node) + self.claims[at].0.cluster.bytes_on(node);
        let mut promised = Bytes::ZERO;
        for (Claim { cluster, setting, standing, .. }, _) in self.beside(at) {
            if standing.pools.len() < setting.pools.len() {
                let homes = setting.memory_of(&standing.pools);
                space += cluster.bytes_on(node);
                if homes.contains(node) {
                    promised += Bytes(cluster.segment_bytes.0 / homes.len() as u64);
                }
            }
        }
        space.saturating_sub(promised)
    }

    fn beside(&self, at: usize) -> impl Iterator<Item = &(Claim<'a>, f64)> {
        self.claims[..at].iter().chain(&self.claims[at + 1..])
    }
}
