//! When a key that `set` accepts does nothing, and what would make it act.

use numasteer_controllers::clusters::Switches;
use numasteer_model::ClusterName;
use numasteer_model::policy::{ClusterPolicy, EngineMode, Policy, Strategy};

/// Words to follow "this has no effect".
pub fn why_no_effect(key: &str, policy: &Policy, switches: Switches) -> Option<&'static str> {
    let (clusters, key): (Vec<&ClusterPolicy>, _) = match ClusterName::split_key(key) {
        Some((name, key)) => (vec![policy.of(&name.parse().ok()?)?], key?),
        None => (policy.each().collect(), key),
    };
    let all = |holds: fn(&ClusterPolicy) -> bool| {
        !clusters.is_empty() && clusters.iter().all(|policy| holds(policy))
    };
    let section = key.split('.').next().unwrap_or(key);
    // Poolers run through a rollback.
    let is_pooler = key.starts_with("pools.pooler");
    Some(match section {
        "classes" | "neighbours" if !policy.weights.is_on() => {
            "while the policy has `weights: off`; run `numasteerctl set weights on`"
        }
        "classes" | "neighbours" | "weights" | "pools" | "placement"
            if switches.is_rolled_back && !is_pooler =>
        {
            "after a rollback, until `numasteerctl reload`"
        }
        "neighbours" if switches.has_no_host => "while the daemon runs with --no-host",
        "classes" | "pools" | "placement" if all(|it| it.engine.mode == EngineMode::None) => {
            "while the policy names no server; run `numasteerctl set engine.mode attach`"
        }
        "placement"
            if key == "placement.move_budget"
                && all(|it| it.placement.strategy == Strategy::Off) =>
        {
            "while no page is moved; run `numasteerctl set placement.strategy adaptive`"
        }
        _ => return None,
    })
}
