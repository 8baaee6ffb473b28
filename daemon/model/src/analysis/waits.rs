//! Samples of what busy sessions were doing, and their ranking.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::wait_class::WaitClass;
use crate::NodeId;

/// One session that was not idle, at one instant.
pub struct Sighting {
    /// `wait_event_type` and `wait_event`; `None` while it runs or could run.
    pub wait: Option<(String, String)>,
    /// Where it last ran.
    pub node: Option<NodeId>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct WaitProfile {
    /// How often the sessions were looked at.
    pub samples: u64,
    counts: Vec<Count>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Count {
    wait: Option<(String, String)>,
    node: Option<NodeId>,
    sightings: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct RankedWait {
    pub class: WaitClass,
    pub name: &'static str,
    /// Of all the time that sessions were not idle.
    pub share: f64,
    /// How many sessions were in this wait, on average.
    pub sessions: f64,
    /// The same by node. A session that ended before its node was read is in none.
    pub sessions_by_node: BTreeMap<NodeId, f64>,
    /// PostgreSQL's own names, the most frequent first.
    pub events: Vec<String>,
    pub remedy: &'static str,
}

impl WaitProfile {
    pub fn add_sample(&mut self, sessions: impl IntoIterator<Item = Sighting>) {
        self.samples += 1;
        for Sighting { wait, node } in sessions {
            match self.counts.iter_mut().find(|count| count.node == node && count.wait == wait) {
                Some(count) => count.sightings += 1,
                None => self.counts.push(Count { wait, node, sightings: 1 }),
            }
        }
    }

    /// The longest wait first.
    pub fn ranked(&self) -> Vec<RankedWait> {
        let mut classes: BTreeMap<WaitClass, Vec<&Count>> = BTreeMap::new();
        for count in self.counts.iter().filter(|count| count.sightings > 0) {
            let class = count.wait.as_ref().map(|(kind, event)| WaitClass::of(kind, event));
            classes.entry(class.unwrap_or(WaitClass::Cpu)).or_default().push(count);
        }
        let mut ranked: Vec<_> =
            classes.into_iter().map(|(class, counts)| self.sum_up(class, &counts)).collect();
        ranked.sort_by(|a, b| b.share.total_cmp(&a.share));
        ranked
    }

    fn sum_up(&self, class: WaitClass, counts: &[&Count]) -> RankedWait {
        let sessions_of = |count: &Count| count.sightings as f64 / self.samples.max(1) as f64;
        let mut sessions_by_node = BTreeMap::new();
        let mut events = BTreeMap::new();
        for count in counts {
            if let Some(node) = count.node {
                *sessions_by_node.entry(node).or_default() += sessions_of(count);
            }
            if let Some((kind, event)) = &count.wait {
                *events.entry(format!("{kind}:{event}")).or_insert(0.0) += sessions_of(count);
            }
        }
        let mut events: Vec<(String, f64)> = events.into_iter().collect();
        events.sort_by(|a, b| b.1.total_cmp(&a.1));
        let sessions: f64 = counts.iter().copied().map(sessions_of).sum();
        RankedWait {
            class,
            name: class.name(),
            share: sessions / self.counts.iter().map(sessions_of).sum::<f64>(),
            sessions,
            sessions_by_node,
            events: events.into_iter().map(|(event, _)| event).collect(),
            remedy: class.remedy(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn waiting(kind: &str, event: &str, node: u32) -> Sighting {
        Sighting { wait: Some((kind.into(), event.into())), node: Some(NodeId(node)) }
    }

    #[test]
    fn waits_are_ranked_by_class_and_split_by_node() {
        let mut profile = WaitProfile::default();
        profile.add_sample([waiting("Lock", "tuple", 0), waiting("Lock", "transactionid", 8)]);
        profile
            .add_sample([waiting("Lock", "transactionid", 8), Sighting { wait: None, node: None }]);
        let [locks, cpu] = &profile.ranked()[..] else { panic!("two classes were seen") };
        assert_eq!((locks.class, locks.share, locks.sessions), (WaitClass::RowLock, 0.75, 1.5));
        assert_eq!(locks.sessions_by_node, BTreeMap::from([(NodeId(0), 0.5), (NodeId(8), 1.0)]));
        assert_eq!(locks.events, ["Lock:transactionid", "Lock:tuple"]);
        assert_eq!((cpu.class, cpu.share), (WaitClass::Cpu, 0.25));
    }

    #[test]
    fn an_idle_server_has_no_waits() {
        let mut profile = WaitProfile::default();
        profile.add_sample([]);
        assert_eq!((profile.samples, profile.ranked()), (1, vec![]));
    }
}
