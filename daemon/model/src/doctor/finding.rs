//! What a check can say.

use serde::Serialize;

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Finding {
    pub check: &'static str,
    /// `host`, or a cluster's data directory.
    pub subject: String,
    pub severity: Severity,
    pub summary: &'static str,
    pub evidence: String,
    /// A sentence. Any further lines are to be run, or added to the policy, exactly as they are.
    pub remedy: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Severity {
    Warning,
    /// It costs on some loads only.
    Advice,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Unavailable {
    pub check: &'static str,
    pub subject: String,
    pub reason: String,
}

pub(super) enum Outcome {
    Passed,
    Found { severity: Severity, summary: &'static str, evidence: String, remedy: String },
    Unavailable(String),
}

impl Severity {
    pub(super) fn found(
        self,
        summary: &'static str,
        evidence: String,
        remedy: impl Into<String>,
    ) -> Outcome {
        Outcome::Found { severity: self, summary, evidence, remedy: remedy.into() }
    }
}

/// A remedy that is one key of the policy. `set` works whatever the policy's files say.
pub(super) fn set(key_and_value: &str) -> String {
    format!("With numasteerd running:\nnumasteerctl set {key_and_value}")
}
