//! What `status` says of the host settings.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct HostStatus {
    pub state: HostState,
    /// Why the host is in this state, where that needs saying.
    pub detail: Option<String>,
    /// How many settings the last apply left as the policy says.
    pub settings: usize,
    /// Settings that this host lacks or forbids, each with its reason.
    pub skipped: Vec<String>,
    /// Settings that something else changed after they were applied.
    pub drift: Vec<Drift>,
    /// Times that the daemon corrected drift.
    pub corrections: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum HostState {
    /// The daemon was told to leave the host alone.
    #[default]
    Unmanaged,
    Applied,
    Failed,
    RolledBack,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Drift {
    pub key: String,
    pub current: Option<String>,
    pub wanted: String,
}
