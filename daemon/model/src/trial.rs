//! Two policies that take turns, on a lease. The daemon saves nothing of it, and
//! goes back to its own policy when the lease is no longer renewed.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::ClusterName;
use crate::policy::{ClusterPolicy, EngineMode, EnginePolicy, HugePages, Policy};

/// How long a lease lasts unless it is renewed.
pub const TERM: Duration = Duration::from_secs(8);

/// Each variant names the type of its reply.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "step", rename_all = "snake_case")]
pub enum Step {
    /// [`Lease`]. Loads and checks both, each an absolute path or a shipped name.
    Begin {
        sources: [String; 2],
        /// For a comparison under pgbench. They are then taken whole, with their engines and
        /// poolers, and `engine restart` does not end the trial. Otherwise they must [`fit`].
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        is_benchmark: bool,
    },
    /// Whether that was a change. Puts one in force, and renews the lease.
    Hold { lease: u64, side: Side },
    /// Nothing
    End { lease: u64 },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Side {
    A,
    B,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Lease {
    pub id: u64,
    /// Whether a switch makes the daemon place backends or pages anew.
    pub changes_placement: bool,
    /// What is not as the two policies say.
    pub notes: Vec<String>,
}

impl Lease {
    pub fn new(id: u64, [a, b]: [&Policy; 2], notes: Vec<String>) -> Self {
        let placing = |policy: &Policy| {
            Vec::from_iter(policy.each().map(|it| (it.pools.clone(), it.placement.clone())))
        };
        Self { id, changes_placement: placing(a) != placing(b), notes }
    }
}

/// `candidate` for the servers that run under `running`, which it may neither stop nor swap. One
/// without `clusters` is for each of them.
pub fn fit(candidate: &Policy, running: &Policy) -> Result<Policy, String> {
    // `transparent` asks nothing of a running server, so the running policy's choice can stay.
    let pool =
        |it: &Policy| it.defaults.host.hugepages.clone().filter(|it| *it != HugePages::Transparent);
    if pool(candidate) != pool(running) {
        return Err(needs_restart("host.hugepages"));
    }
    let other_clusters = || "its `clusters` are not those of the running policy".to_owned();
    let is_new = |(name, _): &(ClusterName, _)| running.of(name).is_none();
    if candidate.has_clusters && candidate.named.iter().any(is_new) {
        return Err(other_clusters());
    }
    let for_any =
        candidate.others.as_ref().or((!candidate.has_clusters).then_some(&candidate.defaults));
    let mut fitted = candidate.clone();
    (fitted.has_clusters, fitted.named) = (running.has_clusters, Vec::new());
    for (name, _) in
        running.named.iter().chain(candidate.named.iter().filter(|_| candidate.has_clusters))
    {
        let wanted = candidate.of(name).filter(|_| candidate.has_clusters).or(for_any);
        let (wanted, present) = wanted.zip(running.of(name)).ok_or_else(other_clusters)?;
        if wanted.engine.standby_of != present.engine.standby_of {
            return Err(needs_restart("engine.standby_of"));
        } else if fitted.named.iter().all(|(known, _)| known != name) {
            fitted.named.push((name.clone(), on_server_of(present, wanted)?));
        }
    }
    let others = |present| on_server_of(present, for_any.ok_or_else(other_clusters)?);
    fitted.others = running.others.as_ref().map(others).transpose()?;
    fitted.defaults.engine = running.defaults.engine.clone();
    fitted.defaults.host.hugepages = running.defaults.host.hugepages.clone();
    fitted.defaults.memory = running.defaults.memory.clone();
    fitted.metrics = running.metrics.clone();
    Ok(fitted)
}

fn on_server_of(present: &ClusterPolicy, wanted: &ClusterPolicy) -> Result<ClusterPolicy, String> {
    let port = |policy: &ClusterPolicy| policy.pools.pooler.as_ref().map(|pooler| pooler.port);
    if let Some(key) = engine_difference(&wanted.engine, &present.engine) {
        return Err(needs_restart(key));
    } else if port(wanted) != port(present) {
        let why = "its `pools.pooler` differs from the running policy's, so clients would have to \
                   connect elsewhere";
        return Err(why.into());
    }
    // Huge pages cannot be switched back and forth, so both sides have the running policy's.
    let mut fitted = wanted.clone();
    fitted.engine = present.engine.clone();
    fitted.memory = present.memory.clone();
    fitted.host.hugepages = present.host.hugepages.clone();
    Ok(fitted)
}

/// An engine that is only attached to, or not named at all, is whichever runs.
fn engine_difference(wanted: &EnginePolicy, present: &EnginePolicy) -> Option<&'static str> {
    let launches = wanted.mode == EngineMode::Launch;
    let differs = |is_stated: bool, is_same: bool| (launches || is_stated) && !is_same;
    let has_dirs = wanted.data_dir.is_some() && present.data_dir.is_some();
    let keys = [
        ("engine.mode", differs(false, wanted.mode == present.mode)),
        ("engine.data_dir", differs(has_dirs, wanted.data_dir == present.data_dir)),
        (
            "engine.settings",
            differs(!wanted.settings.is_empty(), wanted.settings == present.settings),
        ),
        ("engine.prewarm", differs(!wanted.prewarm.is_empty(), wanted.prewarm == present.prewarm)),
        (
            "engine",
            differs(
                false,
                *wanted == EnginePolicy { sql_user: wanted.sql_user.clone(), ..present.clone() },
            ),
        ),
    ];
    keys.into_iter().find(|(_, differs)| *differs).map(|(key, _)| key)
}

fn needs_restart(key: &str) -> String {
    format!("its `{key}` differs from the running policy's, and that needs a restart")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::{Document, Draft, Facts, Strategy};

    fn policy(yaml: &str) -> Policy {
        let facts = Facts::default();
        let mut draft = Draft::new(&facts);
        draft.merge(&Document::parse("policy.yaml", yaml).unwrap()).unwrap();
        draft.finish().unwrap()
    }

    #[test]
    fn a_policy_that_names_no_server_is_for_each_that_runs() {
        for running in [
            "engine: {mode: launch, settings: {work_mem: 8MB}}",
            "clusters: all",
            "clusters: {a: {engine: {data_dir: /a}}, b: {engine: {mode: launch}}}",
        ] {
            let running = policy(running);
            let candidate = policy("{engine: {mode: attach}, placement: {strategy: confine}}");
            let fitted = fit(&candidate, &running).unwrap();
            assert!(fitted.each().map(|it| &it.engine).eq(running.each().map(|it| &it.engine)));
            assert!(fitted.each().all(|it| it.placement.strategy == Strategy::Confine));
            assert_eq!(fit(&running, &running), Ok(running));
        }
    }

    #[test]
    fn a_comparison_leaves_transparent_huge_pages_as_they_are() {
        let running = policy("memory: {huge_pages: off}");
        assert_eq!(fit(&policy("host: {hugepages: transparent}"), &running), Ok(running));
    }

    #[test]
    fn what_would_stop_a_server_or_its_clients_is_named() {
        let running = policy("engine: {mode: launch, settings: {work_mem: 8MB}}");
        for (candidate, words) in [
            ("engine: {mode: launch}", "`engine.settings` differs"),
            ("engine: {mode: launch, port: 5999, settings: {work_mem: 8MB}}", "`engine` differs"),
            ("host: {hugepages: auto}", "`host.hugepages` differs"),
            ("{engine: {mode: attach}, pools: {pooler: {port: 6432}}}", "connect elsewhere"),
            ("clusters: {other: {engine: {data_dir: /other}}}", "its `clusters`"),
        ] {
            let why = fit(&policy(candidate), &running).unwrap_err();
            assert!(why.contains(words), "{candidate}: {why}");
        }
    }
}
