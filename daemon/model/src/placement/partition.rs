//! Whether giving groups nodes of their own is worth it.

use std::time::Duration;

use super::evidence::Evidence;
use super::groups::{Group, Kind};
use super::spreading;
use super::streak::{Streak, seconds};
use super::world::World;

/// Below this remote share there is little to gain, unless one node serves too much of the data.
const REMOTE: f64 = 0.20;
const IMBALANCE: f64 = 0.35;
/// Data samples a second, and samples in hand, below which nothing is concluded.
const TRAFFIC: f64 = 5.0;
const SAMPLES: f64 = 60.0;
/// The share of the samples that tenants other than the largest must have, to start and to go on.
const SMALLER_TENANTS: (f64, f64) = (0.05, 0.01);
const START_AFTER: Duration = seconds(3);
const STOP_AFTER: Duration = seconds(60);

#[derive(Clone, Debug, Default)]
pub struct Partitioning {
    separable: Streak,
    inseparable: Streak,
}

impl Partitioning {
    /// The reason to start, if there is one.
    pub fn start(
        &mut self,
        world: &World,
        evidence: &Evidence,
        groups: &[Group],
    ) -> Option<String> {
        let remote = world.snapshot.remote_share.unwrap_or(0.0);
        let separable = smaller_tenants(evidence, groups)
            .is_some_and(|share| share >= SMALLER_TENANTS.0)
            && (remote > REMOTE || imbalance(world, evidence) > IMBALANCE);
        self.inseparable = Streak::default();
        self.separable.lasts(separable, world.now, START_AFTER).then(|| {
            let tenants = groups.iter().filter(|group| group.kind != Kind::Rest && group.samples > 1.0).count();
            format!("{:.0}% of accesses were remote, and {tenants} groups of backends use different data", 100.0 * remote)
        })
    }

    /// Whether a start is being waited for.
    pub fn is_near(&self) -> bool {
        self.separable.has_begun()
    }

    /// The reason to stop. A low remote share is none: that is the job done.
    pub fn stop(&mut self, world: &World, evidence: &Evidence, groups: &[Group]) -> Option<String> {
        let inseparable =
            smaller_tenants(evidence, groups).is_some_and(|share| share < SMALLER_TENANTS.1);
        let long = STOP_AFTER.max(2 * world.setting.time_to_move(world.snapshot.segment_bytes));
        self.separable = Streak::default();
        self.inseparable
            .lasts(inseparable, world.now, long)
            .then(|| "all busy backends use the same data".into())
    }
}

/// Why nothing moves.
pub fn why_not(evidence: &Evidence, groups: &[Group]) -> &'static str {
    match smaller_tenants(evidence, groups) {
        None => "too few accesses are seen to tell tenants apart",
        Some(share) if share < SMALLER_TENANTS.0 => {
            "all busy backends use the same data, so no move would gain anything"
        }
        Some(_) => "tenants use different data, but separating them has not paid yet",
    }
}

fn smaller_tenants(evidence: &Evidence, groups: &[Group]) -> Option<f64> {
    let tenants =
        || groups.iter().filter(|group| group.kind != Kind::Rest).map(|group| group.samples);
    let all = groups.iter().map(|group| group.samples).sum::<f64>() + evidence.transient.total();
    let largest = tenants().fold(0.0, f64::max);
    (evidence.traffic >= TRAFFIC && all >= SAMPLES)
        .then(|| (tenants().sum::<f64>() - largest) / all)
}

/// The standard deviation of the accesses that each node's memory serves, over their mean.
fn imbalance(world: &World, evidence: &Evidence) -> f64 {
    let nodes = &world.setting.layout.memory_nodes;
    let mut served: std::collections::BTreeMap<_, f64> =
        nodes.iter().map(|node| (node, 0.0)).collect();
    for &(node, count) in evidence.members.iter().flat_map(|member| member.data_on.entries()) {
        *served.entry(node).or_default() += f64::from(count);
    }
    spreading::imbalance(&served.into_values().collect::<Vec<_>>())
}
