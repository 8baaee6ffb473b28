//! A decision, and what was measured around it.

use serde::{Deserialize, Serialize};

use crate::ClusterName;
use crate::analysis::effect::Effects;

/// One entry of `history`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Decision {
    pub unix_time: u64,
    pub action: String,
    pub reason: String,
    pub before: Measures,
    /// Filled in once the change has had time to show.
    pub after: Option<Measures>,
    /// Whether the guard took it back.
    pub undone: bool,
    /// Unlike `before` and `after`, it allows for noise. `None` until there are readings from after.
    #[serde(default)]
    pub effects: Option<Effects>,
    /// Given under a policy that has `clusters`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cluster: Option<ClusterName>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Measures {
    pub remote_share: Option<f64>,
    /// Transactions a second, from the server's own statistics.
    pub tps: Option<f64>,
    /// CPUs' worth of time that backends waited to run.
    pub cpu_wait: Option<f64>,
}
