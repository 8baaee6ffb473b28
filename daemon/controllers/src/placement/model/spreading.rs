//! Whether spreading the pages that have no home would gain anything.
//!
//! Data that every node uses is as remote in one place as in another. So it moves only if it is
//! further from its backends than an even spread would be, or one node's memory serves most of it.

use std::collections::BTreeMap;

use super::change::Reason;
use super::pages::PagePlan;
use super::samples::Target;
use super::situation::Situation;
use super::streak::Streak;
use crate::tunables::TUNABLES;
use crate::{NodeId, NodeSet};

#[derive(Clone, Debug, Default)]
pub struct Spreading {
    /// Recent samples on data with no home, from a CPU's node to the memory's.
    routes: BTreeMap<(NodeId, NodeId), f64>,
    pays: Streak,
}

impl Spreading {
    /// The reason to start, if there is one. `may` is false while a better move is in sight.
    pub fn start(
        &mut self,
        situation: &Situation,
        pages: &PagePlan,
        demand: f64,
        may: bool,
    ) -> Option<Reason> {
        self.routes.values_mut().for_each(|count| *count *= TUNABLES.spreading.fading);
        for touch in &situation.cluster.touches {
            if matches!(touch.target, Target::Data(subject) if *pages.home_of(subject) == pages.spread)
            {
                *self.routes.entry((touch.cpu_node, touch.memory_node)).or_default() += 1.0;
            }
        }
        let pools = situation.setting.all_pools();
        let heavy = demand
            >= TUNABLES.spreading.heavy * situation.setting.capacity_of(&pools)
                / pools.len() as f64;
        let reason = may.then(|| gain(&self.routes, &pages.spread, heavy)).flatten();
        let lasted =
            self.pays.lasts(reason.is_some(), situation.now, TUNABLES.spreading.spread_after);
        reason.filter(|_| lasted)
    }
}

fn gain(routes: &BTreeMap<(NodeId, NodeId), f64>, spread: &NodeSet, heavy: bool) -> Option<Reason> {
    let all =
        Some(routes.values().sum::<f64>()).filter(|all| *all >= TUNABLES.spreading.samples)?;
    let share = |counts: &dyn Fn(NodeId, NodeId) -> bool| {
        let counted = routes.iter().filter(|((cpu, memory), _)| counts(*cpu, *memory));
        counted.map(|(_, count)| count).sum::<f64>() / all
    };
    let remote = share(&|cpu, memory| cpu != memory);
    let expected = 1.0 - share(&|cpu, _| spread.contains(cpu)) / spread.len() as f64;
    if remote - expected > TUNABLES.spreading.closer {
        return Some(Reason::Nearer { remote, expected });
    }
    let served: Vec<f64> = spread.iter().map(|node| share(&|_, memory| memory == node)).collect();
    (heavy
        && imbalance(&served) > TUNABLES.spreading.lopsided
        && expected <= remote + TUNABLES.spreading.further)
        .then(|| Reason::Lopsided { served: served.iter().copied().fold(0.0, f64::max) })
}

/// Whether the segment is on these nodes, in about equal parts.
pub fn lies_evenly(situation: &Situation, spread: &NodeSet) -> bool {
    let held: Vec<f64> =
        spread.iter().map(|node| situation.cluster.bytes_on(node).0 as f64).collect();
    let all: f64 = situation.cluster.segment_on.values().map(|bytes| bytes.0 as f64).sum();
    held.iter().sum::<f64>() >= 0.9 * all && imbalance(&held) <= TUNABLES.spreading.lopsided
}

/// The standard deviation over the mean.
pub fn imbalance(counts: &[f64]) -> f64 {
    let mean = counts.iter().sum::<f64>() / counts.len() as f64;
    let squares: f64 = counts.iter().map(|count| (count - mean).powi(2)).sum();
    (squares / counts.len() as f64).sqrt() / mean.max(1e-9)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Samples from node 0 to 0 and 1, then from node 1 to 0 and 1.
    fn pays(counts: [f64; 4], spread: &str, heavy: bool) -> bool {
        let route = |at: u32| ((NodeId(at / 2), NodeId(at % 2)), counts[at as usize]);
        gain(&(0..4).map(route).collect(), &spread.parse().unwrap(), heavy).is_some()
    }

    #[test]
    fn pages_that_are_spread_or_local_already_stay() {
        assert!(!pays([120.0, 80.0, 110.0, 90.0], "0-1", true));
        assert!(!pays([400.0, 0.0, 0.0, 0.0], "0-1", true));
        assert!(!pays([200.0, 0.0, 0.0, 200.0], "0-1", true));
    }

    #[test]
    fn one_node_is_relieved_only_under_a_heavy_load_and_on_enough_samples() {
        assert!(pays([200.0, 0.0, 200.0, 0.0], "0-1", true));
        assert!(!pays([200.0, 0.0, 200.0, 0.0], "0-1", false));
        assert!(!pays([20.0, 0.0, 20.0, 0.0], "0-1", true));
    }

    #[test]
    fn pages_follow_a_server_that_is_limited_to_another_node() {
        assert!(pays([0.0, 0.0, 200.0, 200.0], "1", false));
    }
}
