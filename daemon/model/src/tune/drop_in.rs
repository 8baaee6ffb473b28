//! The file that `tune --apply` writes. A later run reads it back, and adds to it.

use super::keys::Keys;
use super::search::{Attempt, Fate, Search};
use crate::analysis::live::Findings;
use crate::policy::Policy;
use crate::text::printable;

const MARK: &str = "# Written by `numasteerctl tune --apply`";
/// The number is the format's version.
const HEADER: &str =
    "# Written by `numasteerctl tune --apply` (format 1). Delete this file to undo it.
# Once it is edited it is yours, and `tune` no longer rewrites it.
";
const DETAIL: &str = "#   ";
const KEYS: &str = "#   Keys: ";

#[derive(Clone, Debug, Default, PartialEq)]
pub struct DropIn {
    /// The oldest first.
    pub entries: Vec<Entry>,
}

/// An action that was kept.
#[derive(Clone, Debug, PartialEq)]
pub struct Entry {
    pub title: String,
    pub evidence: Vec<String>,
    pub keys: Keys,
}

/// Why a file is not ours to replace.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Foreign {
    #[error("was not written by `tune`")]
    NotOurs,
    #[error("has been edited, or was written by a later release")]
    Edited,
}

impl DropIn {
    pub fn parse(text: &str) -> Result<Self, Foreign> {
        if text.trim().is_empty() {
            return Ok(Self::default());
        } else if !text.contains(MARK) {
            return Err(Foreign::NotOurs);
        }
        let mut found = Self::default();
        for part in text.strip_prefix(HEADER).ok_or(Foreign::Edited)?.split("\n\n") {
            found.entries.extend(Entry::parse(part.trim_start()));
        }
        if found.text() == text { Ok(found) } else { Err(Foreign::Edited) }
    }

    pub fn keys(&self) -> Keys {
        self.entries.iter().map(|entry| entry.keys.clone()).collect()
    }

    pub fn text(&self) -> String {
        let comments = String::from_iter(self.entries.iter().map(Entry::comment));
        format!("{HEADER}{comments}\nversion: 1\n{}", self.keys().yaml())
    }

    /// Without the keys that the operator has set since, in `policy`.
    pub fn left_by(&self, policy: &Policy) -> Self {
        let left = |entry: &Entry| Entry { keys: entry.keys.left_by(policy), ..entry.clone() };
        Self { entries: self.entries.iter().map(left).filter(|it| !it.keys.is_empty()).collect() }
    }

    /// With what `search` has kept, which ended at `time`.
    pub fn with(mut self, search: &Search, time: &str) -> Self {
        let confirmation = search.confirmation.as_ref();
        self.entries.extend(search.kept().map(|attempt| Entry::of(attempt, confirmation, time)));
        self
    }
}

impl Entry {
    fn of(attempt: &Attempt, confirmation: Option<&Findings>, time: &str) -> Self {
        let Attempt { name, action, fate, reason, comparison } = attempt;
        let mut evidence = vec![format!("Seen: {}", action.evidence)];
        let how = if *fate == Fate::Kept {
            evidence.extend(measured("Measured", comparison.as_ref()));
            evidence.extend(measured(
                "Confirmed afresh, together with any other winners",
                confirmation,
            ));
            format!("kept, since {reason}")
        } else {
            evidence.push(format!("Expected: {}", action.expected));
            format!("applied on its evidence and not compared, since {reason}")
        };
        Self {
            title: one_line(&format!("{name}, {time}: {how}")),
            evidence: evidence.iter().map(|line| one_line(line)).collect(),
            keys: action.policy.clone(),
        }
    }

    fn comment(&self) -> String {
        let evidence = String::from_iter(self.evidence.iter().map(|it| format!("{DETAIL}{it}\n")));
        format!("\n# {}\n{evidence}{KEYS}{}\n", self.title, self.keys.line())
    }

    fn parse(comment: &str) -> Option<Self> {
        let mut lines = comment.lines();
        let title = lines.next()?.strip_prefix("# ")?.into();
        let keys = Keys::from_line(lines.next_back()?.strip_prefix(KEYS)?)?;
        let evidence = lines.map(|line| line.strip_prefix(DETAIL).map(String::from));
        Some(Self { title, evidence: evidence.collect::<Option<_>>()?, keys })
    }
}

fn measured(lead: &str, findings: Option<&Findings>) -> Vec<String> {
    let Some(findings) = findings else { return Vec::new() };
    let rows = findings.measures.iter().filter_map(|row| {
        let ratio = row.ratio?;
        let name = row.measure.name();
        Some(format!("  {name}: {:.2} ({:.2} to {:.2})", ratio.estimate, ratio.low, ratio.high))
    });
    let heading =
        format!("{lead}, in {} blocks; with over without, and its interval:", findings.blocks);
    [heading].into_iter().chain(rows).collect()
}

/// Nothing in it can end a comment, or make YAML refuse the file.
fn one_line(text: &str) -> String {
    let odd = ['\u{2028}', '\u{2029}', '\u{feff}', '\u{fffe}', '\u{ffff}'];
    let shown = |c: char| if odd.contains(&c) { c.escape_default().to_string() } else { c.into() };
    printable(text).chars().map(shown).collect()
}
