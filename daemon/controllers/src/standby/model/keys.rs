//! What a policy must hold to for `engine.standby_of`.

use crate::ClusterName;
use crate::policy::error::hint;
use crate::policy::{ClusterPolicy, EngineMode, Policy, Result};

const KEY: &str = "engine.standby_of";

/// Nothing becomes a standby by inheriting a default.
pub(crate) fn check_top_level(top: &ClusterPolicy) -> Result<()> {
    let why = "a standby is a cluster of its own; give `standby_of` under its name in `clusters`";
    top.engine.standby_of.as_ref().map_or(Ok(()), |_| Err(top.origins.error(KEY, why)))
}

pub(crate) fn check(policies: &Policy) -> Result<()> {
    for (name, policy) in &policies.named {
        let Some(primary) = &policy.engine.standby_of else { continue };
        if let Some(why) = objection(policies, name, policy, primary) {
            return Err(policy.origins.error(KEY, why));
        }
    }
    Ok(())
}

fn objection(
    policies: &Policy,
    name: &ClusterName,
    ClusterPolicy { engine, .. }: &ClusterPolicy,
    primary: &ClusterName,
) -> Option<String> {
    let Some(theirs) = policies.of(primary).map(|policy| &policy.engine) else {
        let names: Vec<&str> = policies.named.iter().map(|(name, _)| name.as_str()).collect();
        return Some(format!(
            "no cluster is called `{primary}`; {}",
            hint(primary.as_str(), &names)
        ));
    };
    Some(match () {
        () if primary == name => format!("`{name}` cannot be a standby of itself"),
        () if theirs.standby_of.is_some() => {
            format!("`{primary}` is a standby too; name its primary")
        }
        () if theirs.mode == EngineMode::None => format!("`{primary}` has `engine.mode: none`"),
        () if engine.mode != EngineMode::Launch => {
            format!("numasteer makes and runs the standby, so `{name}` needs `engine.mode: launch`")
        }
        () if engine.port.is_none() || engine.port == theirs.port => {
            format!("the standby `{name}` needs an `engine.port` of its own")
        }
        () => return None,
    })
}
