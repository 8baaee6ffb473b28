//! Noticing the backends whose CPUs someone else has set, at a bounded cost a tick.

use std::collections::{BTreeMap, BTreeSet};

use numasteer_model::{CpuSet, Pid};

const CHECKS_A_TICK: usize = 128;
const MOST_NAMED: usize = 4;

#[derive(Default)]
pub struct ByHand {
    masks: BTreeMap<Pid, CpuSet>,
    /// Those on which a pin of ours was replaced. Even if that was by all CPUs, it stands.
    overruled: BTreeSet<Pid>,
    last_checked: Option<Pid>,
}

impl ByHand {
    /// Forgets those that have ended, and returns the next to check. `backends` is in pid order.
    pub fn due<'a>(&mut self, backends: &'a [Pid]) -> impl Iterator<Item = Pid> + use<'a> {
        self.masks.retain(|pid, _| backends.binary_search(pid).is_ok());
        self.overruled.retain(|pid| self.masks.contains_key(pid));
        let next = backends.partition_point(|&pid| Some(pid) <= self.last_checked);
        let (done, waiting) = backends.split_at(next);
        let due = waiting.iter().chain(done).copied().take(CHECKS_A_TICK);
        self.last_checked = due.clone().last();
        due
    }

    pub fn note(&mut self, pid: Pid, seen: CpuSet, expected: &CpuSet, pinned: bool) {
        if seen != *expected && pinned {
            self.overruled.insert(pid);
        }
        if seen != *expected || self.overruled.contains(&pid) {
            self.masks.insert(pid, seen);
        } else {
            self.masks.remove(&pid);
        }
    }

    pub fn masks(&self) -> &BTreeMap<Pid, CpuSet> {
        &self.masks
    }

    pub fn contains(&self, pid: Pid) -> bool {
        self.masks.contains_key(&pid)
    }

    /// For `status`.
    pub fn describe(&self) -> Option<String> {
        let named = self.masks.iter().take(MOST_NAMED);
        let mut parts: Vec<String> =
            named.map(|(pid, cpus)| format!("{pid} on CPUs {cpus}")).collect();
        if self.masks.len() > MOST_NAMED {
            parts.push("and more".into());
        }
        (!parts.is_empty())
            .then(|| format!("backends keep the CPUs that the operator set: {}", parts.join(", ")))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pin_by_hand_lasts_until_it_is_lifted_unless_it_replaced_ours() {
        let [all, node, one] = ["0-3", "0-1", "1"].map(|cpus| cpus.parse::<CpuSet>().unwrap());
        let mut by_hand = ByHand::default();
        by_hand.note(Pid(1), one, &all, false);
        by_hand.note(Pid(2), all.clone(), &node, true);
        assert!(by_hand.describe().unwrap().ends_with("1 on CPUs 1, 2 on CPUs 0-3"));
        by_hand.note(Pid(1), all.clone(), &all, false);
        by_hand.note(Pid(2), all.clone(), &all, false);
        assert_eq!((by_hand.contains(Pid(1)), by_hand.contains(Pid(2))), (false, true));
    }

    #[test]
    fn every_backend_has_its_turn() {
        let (mut by_hand, backends) = (ByHand::default(), (1..=300).map(Pid).collect::<Vec<_>>());
        let checked: BTreeSet<Pid> = (0..3).flat_map(|_| by_hand.due(&backends)).collect();
        assert_eq!(checked.len(), 300);
    }
}
