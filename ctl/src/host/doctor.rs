//! `doctor`

use std::path::Path;

use anyhow::Result;
use numasteer_model::doctor::{Review, Severity, Unavailable};
use numasteer_model::text::printable;

use super::render::wrapped;
use super::session::Session;
use crate::{output, review};

pub fn run(session: &Session, data_dir: Option<&Path>) -> Result<()> {
    let review = review::examine(session.options, &session.root, data_dir)?.review;
    Ok(output::show(session.options, &review, text)?)
}

fn text(review: &Review) -> String {
    let mut text = String::new();
    for finding in &review.findings {
        let severity = if finding.severity == Severity::Warning { "WARNING" } else { "advice " };
        text += &format!("{severity}  {} ({})\n", finding.check, printable(&finding.subject));
        text += &wrapped("  ", finding.summary);
        text += &wrapped("  Evidence: ", &finding.evidence);
        let mut remedy = finding.remedy.lines();
        text += &wrapped("  Remedy:   ", remedy.next().unwrap_or_default().trim_end());
        // Neither wrapped nor indented, so that they can be pasted into a shell or a YAML file.
        text.extend(remedy.map(|line| printable(line) + "\n"));
        text += "\n";
    }
    for Unavailable { check, subject, reason } in &review.unavailable {
        text += &wrapped("Not checked: ", &format!("{check} ({subject}): {reason}"));
    }
    format!("{text}Findings: {}. Checks passed: {}.", review.findings.len(), review.passed.len())
}
