//! From a source and the operator's adjustments to a policy that fits this machine.

use std::path::PathBuf;

use numasteer_controllers::host::keeper::refusal;
use numasteer_linux::tuning::policy_files::{Loaded, Loader, Writers};
use numasteer_linux::tuning::{Root, topology};
use numasteer_model::layout::Layout;
use numasteer_model::placement::Backends;
use numasteer_model::policy::{ClusterPolicy, Policy, Rule, shipped};
use numasteer_model::protocol::{Refusal, RefusalKind};
use numasteer_model::topology::Topology;
use numasteer_model::trial;

use super::files::{Fingerprint, Sources};
use super::saved::Adjustments;

/// A policy that fits this machine, with the operator's adjustments in it.
#[derive(Clone, Debug)]
pub struct CheckedPolicy {
    /// An absolute path or a shipped name.
    pub source: String,
    pub adjustments: Adjustments,
    pub policy: Policy,
    pub sources: Sources,
    pub fingerprint: Fingerprint,
}

impl CheckedPolicy {
    pub fn is_adjusted(&self) -> bool {
        self.adjustments != Adjustments::default()
    }
}

pub fn load_plain(source: &str) -> Result<CheckedPolicy, Refusal> {
    load(source, Adjustments::default())
}

pub fn load(source: &str, adjustments: Adjustments) -> Result<CheckedPolicy, Refusal> {
    load_noting(source, adjustments, &mut Vec::new())
}

/// For a trial: it keeps the servers of the `running` policy.
pub fn load_beside(
    source: &str,
    adjustments: &Adjustments,
    running: &Policy,
) -> Result<CheckedPolicy, Refusal> {
    let loaded = read(source, adjustments.clone(), &mut Vec::new())?;
    let refuse =
        |why| RefusalKind::BadInput.because(format!("{source} cannot be tried live: {why}"));
    with_pins(CheckedPolicy {
        policy: trial::fit(&loaded.policy, running).map_err(refuse)?,
        ..loaded
    })
}

/// Adds the files that it looks for to `sought`, whether or not it succeeds.
pub fn load_noting(
    source: &str,
    adjustments: Adjustments,
    sought: &mut Vec<PathBuf>,
) -> Result<CheckedPolicy, Refusal> {
    with_pins(read(source, adjustments, sought)?)
}

fn read(
    source: &str,
    adjustments: Adjustments,
    sought: &mut Vec<PathBuf>,
) -> Result<CheckedPolicy, Refusal> {
    let root = Root::live();
    let source = match (shipped::text(source), std::path::absolute(source)) {
        (None, Ok(path)) if path.exists() => path.display().to_string(),
        _ => source.into(),
    };
    let mut loader = Loader::new(adjustments.overrides.clone(), Writers::Trusted);
    let loaded = loader.load(&source, &root);
    sought.append(&mut loader.sought);
    let Loaded { policy, files, drop_in_dir } = loaded.map_err(refusal)?;
    let sources = Sources { files, drop_in_dir };
    let fingerprint = sources.fingerprint();
    Ok(CheckedPolicy { source, adjustments, policy, sources, fingerprint })
}

fn with_pins(mut loaded: CheckedPolicy) -> Result<CheckedPolicy, Refusal> {
    let CheckedPolicy { adjustments, policy, .. } = &mut loaded;
    let topology =
        topology::read(&Root::live()).map_err(|error| refusal(error.into()))?.without_our_limits();
    policy.neighbours_on(&topology).map_err(|error| refusal(error.into()))?;
    for name in adjustments.cluster_pins.keys() {
        policy.entry(name);
    }
    for (name, policy) in &mut policy.named {
        merge_pins(policy, adjustments.pins_of(name), &topology)?;
    }
    policy
        .others
        .iter_mut()
        .try_for_each(|it| merge_pins(it, adjustments.pins.iter(), &topology))?;
    Ok(loaded)
}

fn merge_pins<'a>(
    policy: &mut ClusterPolicy,
    pins: impl Iterator<Item = &'a Rule>,
    topology: &Topology,
) -> Result<(), Refusal> {
    let pools =
        Layout::resolve(policy, topology).map_err(|error| refusal(error.into()))?.pool_nodes();
    let pins: Vec<Rule> = pins.cloned().collect();
    if let Some(pin) = pins.iter().find(|pin| !pools.contains(pin.node)) {
        return Err(RefusalKind::BadInput.because(format!(
            "the pin of {}: node {} has no pool; the pools are on nodes {pools}",
            Backends::from(pin),
            pin.node
        )));
    }
    policy.pools.rules.splice(..0, pins);
    Ok(())
}

/// Lays on as many of the saved adjustments as still fit: the files, or the machine, may have
/// changed since they were made.
pub fn salvage(
    plain: CheckedPolicy,
    saved: Adjustments,
    complaints: &mut Vec<String>,
) -> CheckedPolicy {
    if saved == plain.adjustments {
        return plain;
    } else if let Ok(whole) = load(&plain.source, saved.clone()) {
        return whole;
    }
    let mut best = plain;
    let mut attempt = |change: &dyn Fn(&mut Adjustments)| {
        let mut adjustments = best.adjustments.clone();
        change(&mut adjustments);
        match load(&best.source, adjustments) {
            Ok(loaded) => best = loaded,
            Err(why) => complaints.push(format!("a saved adjustment is not in force: {why}")),
        }
    };
    for (key, value) in &saved.overrides {
        attempt(&|adjustments| adjustments.set(key, value));
    }
    let of_clusters = saved.cluster_pins.iter().map(|(cluster, pins)| (Some(cluster), pins));
    for (cluster, pins) in of_clusters.chain([(None, &saved.pins)]) {
        for pin in pins.iter().rev() {
            attempt(&|adjustments| adjustments.pin(cluster, pin.clone()));
        }
    }
    best
}
