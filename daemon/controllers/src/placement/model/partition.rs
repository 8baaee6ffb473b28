//! Whether giving groups nodes of their own is worth it.

use std::time::Duration;

use super::change::Reason;
use super::evidence::Evidence;
use super::groups::{Group, Kind};
use super::situation::Situation;
use super::spreading;
use super::streak::Streak;
use crate::tunables::TUNABLES;

#[derive(Clone, Debug, Default)]
pub struct Partitioning {
    separable: Streak,
    inseparable: Streak,
}

impl Partitioning {
    /// The reason to start, if there is one. `is_cheapest` is the cost model's word, and must hold
    /// for as long as `after`.
    pub fn start(
        &mut self,
        situation: &Situation,
        evidence: &Evidence,
        groups: &[Group],
        (is_cheapest, after): (bool, Duration),
    ) -> Option<Reason> {
        let remote = situation.cluster.remote_share.unwrap_or(0.0);
        // Samples cannot see lines pass between caches, but tenants that run anywhere fill them all.
        let by_cache = situation.setting.has_cache_pools();
        let separable = is_cheapest
            && has_tenants(evidence, groups)
            && (by_cache
                || remote > TUNABLES.partitioning.remote
                || imbalance(situation, evidence) > TUNABLES.partitioning.imbalance);
        self.inseparable = Streak::default();
        self.separable.lasts(separable, situation.now, after).then(|| {
            let tenants = groups
                .iter()
                .filter(|group| group.kind != Kind::Rest && group.samples > 1.0)
                .count();
            match by_cache {
                true => Reason::ShareCaches { tenants },
                false => Reason::Separable { remote, tenants },
            }
        })
    }

    /// Whether a start is being waited for.
    pub fn is_near(&self) -> bool {
        self.separable.has_begun()
    }

    /// The reason to stop. A low remote share is none: that is the job done.
    pub fn stop(
        &mut self,
        situation: &Situation,
        evidence: &Evidence,
        groups: &[Group],
    ) -> Option<Reason> {
        let inseparable = smaller_tenants(evidence, groups)
            .is_some_and(|share| share < TUNABLES.partitioning.smaller_tenants.1);
        let long = TUNABLES
            .partitioning
            .stop_after
            .max(2 * situation.setting.time_to_move(situation.cluster.segment_bytes));
        self.separable = Streak::default();
        self.inseparable.lasts(inseparable, situation.now, long).then_some(Reason::Inseparable)
    }
}

/// Whether groups of backends are seen to use different data.
fn has_tenants(evidence: &Evidence, groups: &[Group]) -> bool {
    smaller_tenants(evidence, groups)
        .is_some_and(|it| it >= TUNABLES.partitioning.smaller_tenants.0)
}

/// Why nothing moves.
pub fn why_not(evidence: &Evidence, groups: &[Group]) -> &'static str {
    match smaller_tenants(evidence, groups) {
        None => "too few accesses are seen to tell tenants apart",
        Some(share) if share < TUNABLES.partitioning.smaller_tenants.0 => {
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
    (evidence.traffic >= TUNABLES.partitioning.traffic && all >= TUNABLES.partitioning.samples)
        .then(|| (tenants().sum::<f64>() - largest) / all)
}

/// The standard deviation of the accesses that each node's memory serves, over their mean.
fn imbalance(situation: &Situation, evidence: &Evidence) -> f64 {
    let nodes = &situation.setting.layout.memory_nodes;
    let mut served: std::collections::BTreeMap<_, f64> =
        nodes.iter().map(|node| (node, 0.0)).collect();
    for &(node, count) in evidence.members.iter().flat_map(|member| member.data_on.entries()) {
        *served.entry(node).or_default() += f64::from(count);
    }
    spreading::imbalance(&served.into_values().collect::<Vec<_>>())
}
