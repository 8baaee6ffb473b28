//! What happened, found by comparing each status with the one before.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::status::{WITHHELD, without_excerpt};
use crate::ClusterName;
use crate::policy::{Policy, may_hold_a_secret};
use crate::protocol::{Backends, ClusterStatus, HostState, JudgedDecision, Overview, Status};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Event {
    pub unix_time: u64,
    pub kind: EventKind,
    /// `None` for what is about the whole host.
    pub cluster: Option<ClusterName>,
    pub text: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub decision: Option<JudgedDecision>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum EventKind {
    Decision,
    Policy,
    Host,
    Engine,
    /// Also what a later release adds.
    #[serde(other)]
    Daemon,
}

/// Each statement that is true now, with the text of the event for when it stops being true.
type Facts = BTreeMap<(EventKind, Option<ClusterName>, String), Option<String>>;

#[derive(Default)]
pub struct ChangeDetector {
    facts: Facts,
    corrections: u64,
    policies: Option<Arc<Policy>>,
}

impl Event {
    pub fn new(unix_time: u64, kind: EventKind, text: String) -> Self {
        Self { unix_time, kind, cluster: None, text, decision: None }
    }

    pub fn of_decision(cluster: ClusterName, judged: JudgedDecision) -> Self {
        let (unix_time, text) = (judged.decision.unix_time, judged.decision.action.clone());
        let (kind, cluster, decision) = (EventKind::Decision, Some(cluster), Some(judged));
        Self { unix_time, kind, cluster, text, decision }
    }

    pub fn is_same_as(&self, other: &Self) -> bool {
        (self.unix_time, &self.cluster, &self.text)
            == (other.unix_time, &other.cluster, &other.text)
    }
}

impl ChangeDetector {
    /// The events since the last call. The first call describes the whole present state.
    pub fn detect(&mut self, overview: &Overview, policies: &Arc<Policy>, now: u64) -> Vec<Event> {
        let mut facts = of_host(&overview.status);
        facts.extend(overview.clusters.iter().flat_map(of_cluster));
        let earlier = std::mem::replace(&mut self.facts, facts);
        let is_ending = |text: &String| self.facts.values().flatten().all(|still| still != text);
        let ended = earlier.iter().filter(|(fact, _)| !self.facts.contains_key(fact));
        let ended = ended.filter_map(|((kind, cluster, _), ending)| {
            // A value that replaces another ends nothing.
            let ending = ending.as_ref().filter(|text| cluster.is_some() || is_ending(text))?;
            Some((*kind, cluster.clone(), ending.clone()))
        });
        let begun = self.facts.keys().filter(|fact| !earlier.contains_key(fact)).cloned();
        let mut found: Vec<_> = ended.chain(begun).collect();

        let corrections = overview.status.host.corrections;
        if std::mem::replace(&mut self.corrections, corrections) < corrections {
            found.push((EventKind::Host, None, "drifted host settings were corrected".into()));
        }
        let old = self.policies.replace(policies.clone()).filter(|old| !Arc::ptr_eq(old, policies));
        // Values are left out: those who read the history may have no right to the files.
        let sections = old.map(|old| policies.changed_sections(&old)).unwrap_or_default();
        if !sections.is_empty() {
            let text = format!("the running policy changed in {}", sections.join(", "));
            found.push((EventKind::Policy, None, text));
        }
        let event = |(kind, cluster, text)| Event { cluster, ..Event::new(now, kind, text) };
        found.into_iter().map(event).collect()
    }
}

fn of_host(status: &Status) -> Facts {
    use EventKind::{Host, Policy};
    let mut facts = vec![(Policy, format!("the policy is {}", status.policy_source), None)];
    facts.extend(status.overrides.iter().map(|(key, value)| {
        let value = if may_hold_a_secret(key) { WITHHELD } else { value };
        (Policy, format!("set {key} = {value}"), Some(format!("reset {key}")))
    }));
    facts.extend(status.last_reload_error.iter().map(|error| {
        let text = format!("the policy files were refused: {}", without_excerpt(error));
        (Policy, text, Some("the policy files load again".into()))
    }));
    facts.extend(status.host.drift.iter().map(|drift| {
        let (key, current) = (&drift.key, drift.current.as_deref().unwrap_or("unknown"));
        let text = format!("something set {key} to {current}; the policy wants {}", drift.wanted);
        (Host, text, Some(format!("{key} no longer drifts")))
    }));
    let state = match status.host.state {
        HostState::Unmanaged => None,
        HostState::Applied => Some("applied"),
        HostState::Failed => Some("not applied"),
        HostState::RolledBack => Some("rolled back"),
    };
    facts.extend(state.map(|state| (Host, format!("the host settings are {state}"), None)));
    facts.into_iter().map(|(kind, text, ending)| ((kind, None, text), ending)).collect()
}

fn of_cluster(cluster: &ClusterStatus) -> Facts {
    use EventKind::{Engine, Policy};
    let ClusterStatus { name, paused, pins, standby, classes, weights, report, .. } = cluster;
    let pid = report.engine.pid.map(|pid| format!(", pid {pid}")).unwrap_or_default();
    let state = format!("engine {:?}{pid}", report.engine.state).to_lowercase();
    let mut facts = vec![(Engine, state, None)];
    facts.extend(paused.then(|| (Policy, "paused".into(), Some("no longer paused".into()))));
    facts.extend(pins.iter().map(|pin| {
        let backends = Backends::from(pin);
        (Policy, format!("pin {backends} to node {}", pin.node), Some(format!("unpin {backends}")))
    }));
    facts.extend(standby.iter().map(|standby| {
        let readers = if standby.takes_readers { "readers" } else { "no readers" };
        (Engine, format!("the standby takes {readers}"), None)
    }));
    facts.extend(classes.first().map(|_| {
        let state = if weights.by.is_some() { "in force" } else { "not in force" };
        (Engine, format!("the classes' weights are {state}"), None)
    }));
    let fact = |(kind, text, ending)| ((kind, Some(name.clone()), text), ending);
    facts.into_iter().map(fact).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::{ClusterPolicy, Strategy};
    use crate::protocol::Drift;

    #[test]
    fn each_change_is_told_once_and_without_a_password() {
        let (mut changes, mut policy) = (ChangeDetector::default(), ClusterPolicy::default());
        let mut news = |overview: &Overview, policy: &ClusterPolicy| -> Vec<String> {
            let events = changes.detect(overview, &Arc::new(policy.clone().into()), 7);
            events.into_iter().map(|event| event.text).collect()
        };
        let mut overview = Overview { clusters: vec![Default::default()], ..Default::default() };
        overview.status.policy_source = "demo".into();
        assert_eq!(news(&overview, &policy), ["the policy is demo", "engine none"]);
        assert_eq!(news(&overview, &policy), [""; 0]);

        for value in ["1", "2"] {
            overview.status.overrides.insert("pools.reserve".into(), value.into());
            assert_eq!(news(&overview, &policy), [format!("set pools.reserve = {value}")]);
        }
        overview.status.overrides =
            [("engine.settings.x_password".into(), "hunter2".into())].into();
        let expected = ["reset pools.reserve", "set engine.settings.x_password = (value withheld)"];
        assert_eq!(news(&overview, &policy), expected);

        let drift = Drift { key: "vm.x".into(), current: Some("60".into()), wanted: "3".into() };
        (overview.status.host.drift, overview.clusters[0].paused) = (vec![drift], true);
        let expected = ["paused", "something set vm.x to 60; the policy wants 3"];
        assert_eq!(news(&overview, &policy), expected);
        (overview.status.host.drift, policy.placement.strategy) = (Vec::new(), Strategy::Off);
        let expected = ["vm.x no longer drifts", "the running policy changed in placement"];
        assert_eq!(news(&overview, &policy), expected);
    }
}
