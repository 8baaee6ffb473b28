//! The series and facts of the policy and the servers, which belong to no controller.

use numasteer_model::facts::{self, Fact};
use numasteer_model::history::{EventKind, WITHHELD, without_excerpt};
use numasteer_model::policy::may_hold_a_secret;
use numasteer_model::series::{self, Series, counter, gauge};
use numasteer_model::status::{ClusterStatus, EngineState, Status};

pub fn series(status: &Status) -> Vec<Series> {
    let pins = &status.first().pins;
    let other_pins = status.clusters.iter().flat_map(|it| &it.pins).filter(|it| !pins.contains(it));
    let mut all = vec![
        gauge("build_info", "The daemon's release.")
            .samples([(vec![("version", status.version.clone())], Some(1.0))]),
        gauge("policy_load_failed", "Whether the policy files were refused at the last reload.")
            .flag(status.last_reload_error.is_some()),
        gauge("overrides", "Overrides and pins in force.")
            .count(status.overrides.len() + pins.len() + other_pins.count()),
    ];
    all.extend(series::per_cluster(status, cluster_series));
    all
}

fn cluster_series(
    ClusterStatus { paused, limitations, engine, .. }: &ClusterStatus,
) -> Vec<Series> {
    use EngineState::{Failed, Prewarming, Running, Starting, Stopped, Stopping};
    let states = [EngineState::None, Stopped, Starting, Prewarming, Running, Stopping, Failed];
    vec![
        gauge("paused", "Whether steering is paused.").flag(*paused),
        gauge("limitations", "Things that status lists as not possible here.")
            .count(limitations.len()),
        gauge("engine_state", "The engine's state.").one_of("state", states, engine.state),
        counter("engine_restarts", "Restarts of a launched engine that had died.")
            .value(f64::from(engine.restarts)),
        gauge("engine_pending_restart", "Policy keys that wait for an engine restart.")
            .count(engine.pending_restart.len()),
    ]
}

pub fn facts(status: &Status) -> Vec<Fact> {
    let of_policy = |text| Fact::new(EventKind::Policy, text);
    let mut all = vec![of_policy(format!("the policy is {}", status.policy_source))];
    all.extend(status.overrides.iter().map(|(key, value)| {
        let value = if may_hold_a_secret(key) { WITHHELD } else { value };
        of_policy(format!("set {key} = {value}")).until(format!("reset {key}"))
    }));
    all.extend(status.last_reload_error.iter().map(|error| {
        of_policy(format!("the policy files were refused: {}", without_excerpt(error)))
            .until("the policy files load again")
    }));
    all.extend(facts::per_cluster(status, |ClusterStatus { engine, paused, .. }| {
        let pid = engine.pid.map(|pid| format!(", pid {pid}")).unwrap_or_default();
        let state = format!("engine {:?}{pid}", engine.state).to_lowercase();
        let paused =
            paused.then(|| Fact::new(EventKind::Policy, "paused").until("no longer paused"));
        paused.into_iter().chain([Fact::new(EventKind::Engine, state)]).collect()
    }));
    all
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use numasteer_model::history::ChangeDetector;
    use numasteer_model::policy::{ClusterPolicy, Strategy};
    use numasteer_model::status::Drift;

    #[test]
    fn each_change_is_told_once_and_without_a_password() {
        let (mut watcher, mut policy) = (ChangeDetector::default(), ClusterPolicy::default());
        let mut news = |status: &Status, policy: &ClusterPolicy| -> Vec<String> {
            let events = watcher.detect(crate::facts(status), &Arc::new(policy.clone().into()), 7);
            events.into_iter().map(|event| event.text).collect()
        };
        let mut status = Status { clusters: vec![Default::default()], ..Default::default() };
        status.policy_source = "demo".into();
        assert_eq!(news(&status, &policy), ["the policy is demo", "engine none"]);
        assert_eq!(news(&status, &policy), [""; 0]);

        for value in ["1", "2"] {
            status.overrides.insert("pools.reserve".into(), value.into());
            assert_eq!(news(&status, &policy), [format!("set pools.reserve = {value}")]);
        }
        status.overrides = [("engine.settings.x_password".into(), "hunter2".into())].into();
        let expected = ["reset pools.reserve", "set engine.settings.x_password = (value withheld)"];
        assert_eq!(news(&status, &policy), expected);

        let drift = Drift { key: "vm.x".into(), current: Some("60".into()), wanted: "3".into() };
        (status.host.drift, status.clusters[0].paused) = (vec![drift], true);
        let expected = ["paused", "something set vm.x to 60; the policy wants 3"];
        assert_eq!(news(&status, &policy), expected);
        (status.host.drift, policy.placement.strategy) = (Vec::new(), Strategy::Off);
        let expected = ["vm.x no longer drifts", "the running policy changed in placement"];
        assert_eq!(news(&status, &policy), expected);
    }
}
