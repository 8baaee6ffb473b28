use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum EventKind {
    Decision,
    Policy,
    Host,
    Engine,
    Incident,
    /// Also what a later release adds.
    #[serde(other)]
    Daemon,
}
