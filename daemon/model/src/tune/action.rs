//! One thing that could be done.

use serde::Serialize;

use super::keys::Keys;

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Action {
    pub name: &'static str,
    /// `host`, or a cluster's data directory.
    pub subject: String,
    pub effect: Effect,
    pub summary: String,
    /// What was seen on this host.
    pub evidence: String,
    /// Never a measurement of this server.
    pub expected: String,
    /// The keys to add, if any.
    pub policy: Keys,
    /// What is left to the operator: a sentence, then any lines to run exactly as they are.
    pub remedy: Option<String>,
    /// What `tune --apply` does with it.
    pub apply: Method,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Effect {
    Live,
    NeedsRestart,
    ByHand,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Method {
    /// It is kept only if it wins a live comparison.
    Compare,
    /// It cannot be switched back and forth.
    OnEvidence,
    Leave,
}
