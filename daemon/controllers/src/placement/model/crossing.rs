//! The cost model: the cache lines that would cross between pools in a second, under each shape.
//!
//! Its weights come from the lab's traffic meter. Only their ratios matter.

use std::collections::BTreeMap;

use super::evidence::Evidence;
use super::situation::Situation;
use crate::packets::SteeringState;
use crate::tunables::TUNABLES;
use crate::{PoolId, PoolSet};

pub struct Crossing<'a> {
    situation: &'a Situation<'a>,
    /// A second, from other hosts.
    packets: f64,
    /// A second, from the buffers or into them.
    blocks: f64,
    /// Those of them in which a row is changed.
    changed_blocks: f64,
    /// The share of the packets whose backends are away from them now.
    away: f64,
    /// The share of them that the card delivers to each pool. Empty if it follows the backend.
    arrivals: BTreeMap<PoolId, f64>,
    demand: f64,
}

impl<'a> Crossing<'a> {
    /// `None` with too few packets to matter. The samples of buffers then decide alone.
    pub fn estimate(situation: &'a Situation<'a>, evidence: &Evidence) -> Option<Self> {
        let flows = || evidence.busy_flows().map(|(_, flow)| flow);
        let packets: f64 = flows().map(|flow| flow.packets).sum();
        if packets < TUNABLES.packets.fewest {
            return None;
        }
        let mut arrivals = BTreeMap::new();
        let pools = &situation.setting.pools;
        for flow in flows().filter(|_| evidence.card.hashes) {
            let share = flow.packets / packets;
            match flow.arrives_in {
                Some(pool) => *arrivals.entry(pool).or_default() += share,
                None => pools.iter().for_each(|pool| {
                    *arrivals.entry(pool.id).or_default() += share / pools.len() as f64;
                }),
            }
        }
        Some(Self {
            situation,
            packets,
            blocks: situation.cluster.blocks.unwrap_or(TUNABLES.crossing.blocks_a_packet * packets),
            changed_blocks: situation.cluster.changed_blocks.unwrap_or(0.0),
            away: flows().filter(|it| it.is_away).map(|it| it.packets / packets).sum(),
            arrivals,
            demand: evidence.demand(),
        })
    }

    pub fn arriving_in(&self, pools: &PoolSet) -> f64 {
        pools.iter().filter_map(|pool| self.arrivals.get(&pool)).sum()
    }

    /// Backends that run anywhere in `pools`, as they are seen to.
    pub fn as_seen(&self, pools: &PoolSet) -> f64 {
        let by_node = !self.situation.setting.has_cache_pools();
        let remote = self.situation.cluster.remote_share.filter(|_| by_node);
        self.lines(pools, self.away * TUNABLES.crossing.packet, remote.unwrap_or(by_chance(pools)))
    }

    /// The same, for backends that are held now.
    pub fn left_alone(&self, pools: &PoolSet) -> f64 {
        self.lines(pools, self.missed(pools) * TUNABLES.crossing.packet, by_chance(pools))
    }

    pub fn confined(&self, pools: &PoolSet) -> f64 {
        self.lines(pools, self.missed(pools) * self.held_away(), by_chance(pools))
    }

    pub fn partitioned(&self, pools: &PoolSet) -> f64 {
        self.lines(pools, self.missed(pools) * self.held_away(), 0.0)
    }

    /// `None` if the card follows the backends, so that there is no place to hold them in.
    pub fn with_packets(&self, pools: &PoolSet) -> Option<f64> {
        let setting = self.situation.setting;
        let kept = |pool: PoolId| {
            let fair = setting.capacity(pool) / setting.capacity_of(pools);
            let fits = TUNABLES.backends.busy * setting.capacity(pool) / self.demand.max(1e-9);
            self.arrivals
                .get(&pool)
                .map_or(0.0, |it| it.min(fits.max(TUNABLES.packets.excess * fair)))
        };
        let spilled = 1.0 - pools.iter().map(kept).sum::<f64>();
        (!self.arrivals.is_empty() && pools.len() > 1)
            .then(|| self.lines(pools, spilled * TUNABLES.crossing.packet, by_chance(pools)))
    }

    /// The share of the packets that miss a backend whose place in `pools` they did not choose.
    fn missed(&self, pools: &PoolSet) -> f64 {
        match self.arrivals.is_empty() {
            true => 0.0,
            false => 1.0 - self.arriving_in(pools) / pools.len() as f64,
        }
    }

    /// The lines for each such packet, where it may be brought to a backend that data holds.
    fn held_away(&self) -> f64 {
        let Situation { setting, host, cluster, .. } = self.situation;
        let is_brought = setting.placement.steer_packets
            && !cluster.is_stranger
            && host.packet_steering != SteeringState::Unavailable;
        if is_brought { TUNABLES.crossing.brought_packet } else { TUNABLES.crossing.packet }
    }

    fn lines(&self, pools: &PoolSet, for_each_packet: f64, remote_share: f64) -> f64 {
        let weights = &TUNABLES.crossing;
        let for_each_block = weights.block * remote_share + weights.shared * by_chance(pools);
        let changes = self.changed_blocks * weights.changed_block * remote_share;
        self.packets * for_each_packet + self.blocks * for_each_block + changes
    }
}

/// Whether a shape that costs `lines` is worth changing to from one that costs `present`.
pub fn pays(lines: f64, present: f64) -> bool {
    lines < TUNABLES.crossing.worth_changing * present
}

fn by_chance(pools: &PoolSet) -> f64 {
    1.0 - 1.0 / pools.len().max(1) as f64
}
