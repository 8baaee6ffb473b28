//! What is reported of classes.

use serde::{Deserialize, Serialize};

use super::Weight;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ClassStatus {
    pub name: String,
    pub weight: Weight,
    /// Parallel workers count too. Unknown while the server cannot be asked.
    pub backends: Option<usize>,
    /// Those that have more than its weight, because others need them to get on.
    pub lifted: usize,
    /// CPUs' worth of time that they ran, and waited to run, in the last second or so.
    pub running: Option<f64>,
    pub waiting: Option<f64>,
    /// The same since the daemon first had the class.
    pub cpu_seconds: Option<f64>,
    pub cpu_wait_seconds: Option<f64>,
}

/// Whether a cluster's classes have their weights.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct WeightsStatus {
    /// What carries them; `None` while they are not in force.
    pub by: Option<Weighing>,
    /// Why they are not.
    pub reason: Option<String>,
    /// Processes that keep the priority which the operator gave them.
    pub by_hand: usize,
    /// What keeps some class from having all that the policy gives it.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub warnings: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Weighing {
    /// The nice value of each backend's own scheduling group.
    Autogroup,
    Nice,
}
