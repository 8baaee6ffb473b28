//! `doctor`'s review of a host and its servers: each finding has its evidence and a remedy.

mod host;
mod kernel;
mod server;

pub use host::HostEvidence;
pub use kernel::Feature;
use serde::Serialize;
pub use server::{Checkpoints, ServerEvidence, Steered, WalWritten};

use crate::classes::crowding::Crowding;

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Review {
    /// Warnings first.
    pub findings: Vec<Finding>,
    /// Checks that found nothing.
    pub passed: Vec<String>,
    pub unavailable: Vec<Unavailable>,
}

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

enum Outcome {
    Passed,
    Found { severity: Severity, summary: &'static str, evidence: String, remedy: String },
    Unavailable(String),
}

impl Severity {
    fn found(self, summary: &'static str, evidence: String, remedy: impl Into<String>) -> Outcome {
        Outcome::Found { severity: self, summary, evidence, remedy: remedy.into() }
    }
}

impl Review {
    pub fn of(host: &HostEvidence, servers: &[ServerEvidence]) -> Self {
        let mut review = Self::default();
        for (check, judge) in host::CHECKS {
            review.add(check, "host", judge(host));
        }
        for server in servers {
            for (check, judge) in server::CHECKS {
                review.add(check, &server.name, judge(server, host));
            }
        }
        review.findings.sort_by_key(|finding| finding.severity);
        review
    }

    /// For a server's check that lacked part of its evidence: what it found stands, but it has
    /// not passed.
    pub fn withdraw(&mut self, missing: Unavailable) {
        let Unavailable { check, subject, .. } = &missing;
        self.passed.retain(|passed| *passed != format!("{check} ({subject})"));
        self.unavailable.push(missing);
    }

    /// `None` where long queries crowd nobody out.
    pub fn add_crowding(
        &mut self,
        server: &ServerEvidence,
        crowding: Option<&Crowding>,
        cpus: usize,
    ) {
        let outcome = crowding.map_or(Outcome::Passed, |it| server::crowding(it, server, cpus));
        self.add("crowding", &server.name, outcome);
    }

    pub fn add_kernel(&mut self, missing: &[Feature]) {
        self.add("kernel_features", "host", kernel::features(missing));
    }

    fn add(&mut self, check: &'static str, subject: &str, outcome: Outcome) {
        let subject = subject.to_string();
        match outcome {
            Outcome::Passed if subject == "host" => self.passed.push(check.into()),
            Outcome::Passed => self.passed.push(format!("{check} ({subject})")),
            Outcome::Found { severity, summary, evidence, remedy } => {
                self.findings.push(Finding { check, subject, severity, summary, evidence, remedy });
            }
            Outcome::Unavailable(reason) => {
                self.unavailable.push(Unavailable { check, subject, reason })
            }
        }
    }
}

/// A remedy that is one key of the policy. `set` works whatever the policy's files say.
fn set(key_and_value: &str) -> String {
    format!("With numasteerd running:\nnumasteerctl set {key_and_value}")
}
