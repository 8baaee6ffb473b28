//! `doctor`'s review of a host and its servers: each finding has its evidence and a remedy.

mod finding;
mod host;
mod kernel;
mod safety;
mod server;
mod server_evidence;
mod small_pages;

use finding::Outcome;
pub use finding::{Finding, Severity, Unavailable};
pub use host::HostEvidence;
pub use kernel::Feature;
use serde::Serialize;
pub use server_evidence::{Checkpoints, InactiveSlot, ServerEvidence, Steered, WalWritten};
pub use small_pages::SmallPages;

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Review {
    /// Warnings first.
    pub findings: Vec<Finding>,
    /// Checks that found nothing.
    pub passed: Vec<String>,
    pub unavailable: Vec<Unavailable>,
}

impl Review {
    pub fn of(host: &HostEvidence, servers: &[ServerEvidence]) -> Self {
        let mut review = Self::default();
        for (check, judge) in host::CHECKS {
            review.add(check, "host", judge(host));
        }
        for server in servers {
            for (check, judge) in safety::CHECKS.into_iter().chain(server::CHECKS) {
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
