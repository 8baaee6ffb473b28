use serde::{Deserialize, Serialize};

use crate::CpuSet;
use crate::classes::Weight;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct NeighbourStatus {
    pub unit: String,
    /// Unknown while systemd is not asked.
    pub is_running: Option<bool>,
    /// What the kernel shows for it while it runs.
    pub weight: Option<Weight>,
    pub cpus: Option<CpuSet>,
    /// Why it has not all that the policy gives it.
    pub reason: Option<String>,
}
