//! From a source and the operator's adjustments to a policy that fits this machine.

use std::path::PathBuf;

use numasteer_linux::tuning::{Root, TuningError, policy_files, topology};
use numasteer_model::layout::Layout;
use numasteer_model::policy::{Policy, shipped};
use numasteer_model::protocol::{Backends, Refusal, RefusalKind};

use crate::saved::Adjustments;
use crate::watch::{Fingerprint, Sources};

#[derive(Clone, Debug)]
pub struct Loaded {
    /// An absolute path or a shipped name.
    pub source: String,
    pub adjustments: Adjustments,
    pub policy: Policy,
    pub sources: Sources,
    pub fingerprint: Fingerprint,
}

impl Loaded {
    pub fn is_adjusted(&self) -> bool {
        self.adjustments != Adjustments::default()
    }
}

pub fn refusal(error: TuningError) -> Refusal {
    if error.is_bad_policy() { RefusalKind::BadInput } else { RefusalKind::Failed }.because(error)
}

pub fn load_plain(source: &str) -> Result<Loaded, Refusal> {
    load(source, Adjustments::default())
}

pub fn load(source: &str, adjustments: Adjustments) -> Result<Loaded, Refusal> {
    load_noting(source, adjustments, &mut Vec::new())
}

/// Adds the files that it looks for to `sought`, whether or not it succeeds.
pub fn load_noting(
    source: &str,
    adjustments: Adjustments,
    sought: &mut Vec<PathBuf>,
) -> Result<Loaded, Refusal> {
    let root = Root::live();
    let source = match (shipped::text(source), std::path::absolute(source)) {
        (None, Ok(path)) if path.exists() => path.display().to_string(),
        _ => source.into(),
    };
    let overrides: Vec<_> = adjustments.overrides.clone().into_iter().collect();
    let policy_files::Loaded { mut policy, files, drop_in_dir } =
        policy_files::load_trusted_noting(&source, &root, &overrides, sought).map_err(refusal)?;
    let sources = Sources { files, drop_in_dir };
    let fingerprint = sources.fingerprint();
    let topology = topology::read(&root).map_err(|error| refusal(error.into()))?;
    let layout = Layout::resolve(&policy, &topology.without_our_limits());
    let pools = layout.map_err(|error| refusal(error.into()))?.pool_nodes();
    if let Some(pin) = adjustments.pins.iter().find(|pin| !pools.contains(pin.node)) {
        return Err(RefusalKind::BadInput.because(format!(
            "the pin of {}: node {} has no pool; the pools are on nodes {pools}",
            Backends::from(pin),
            pin.node
        )));
    }
    policy.pools.rules.splice(..0, adjustments.pins.iter().cloned());
    Ok(Loaded { source, adjustments, policy, sources, fingerprint })
}

/// Lays on as many of the saved adjustments as still fit: the files, or the machine, may have
/// changed since they were made.
pub fn salvage(plain: Loaded, saved: Adjustments, complaints: &mut Vec<String>) -> Loaded {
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
    for pin in saved.pins.iter().rev() {
        attempt(&|adjustments| adjustments.pin(pin.clone()));
    }
    best
}
