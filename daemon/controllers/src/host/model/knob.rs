//! One kernel file that a policy wants set, as it was found.

use super::catalog::{Kind, SETTINGS, SMT_CONTROL};
use super::report::{Effect, Row};
use super::{Target, Wanted, sysctls, value};
use crate::policy::nearest;

pub const ONE_WAY: &str = "rollback cannot undo it: the kernel keeps this value until a reboot";

#[derive(Clone, Debug, PartialEq)]
pub struct Knob {
    pub target: Target,
    /// The target's name, and which of its files this is: `disk_readahead[sda]`.
    pub key: String,
    /// From the root, such as `proc/sys/vm/swappiness`.
    pub path: String,
    pub wanted: Wanted,
    pub reading: Reading,
    pub note: Option<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Reading {
    Value {
        current: String,
        /// What it may be set to, where the kernel says.
        offered: Vec<String>,
        /// Why it cannot be written, if that is plain beforehand.
        forbidden: Option<String>,
    },
    /// This host does not have it.
    Absent(String),
    /// We may not read it.
    Hidden(String),
    /// Reading failed in a way that no kernel should.
    Broken(String),
}

impl Knob {
    pub fn new(
        target: &Target,
        key: String,
        path: String,
        wanted: &Wanted,
        reading: Reading,
    ) -> Self {
        let current = match &reading {
            Reading::Value { current, .. } => Some(current.as_str()),
            _ => None,
        };
        let is_word = matches!(target.kind(), Kind::Choice(_) | Kind::Word);
        let wanted = if is_word { wanted.clone() } else { wanted.spelt_like(current) };
        let wanted = match &reading {
            Reading::Value { current, offered, .. } => wanted.unaliased(&path, current, offered),
            _ => wanted,
        };
        Self { target: target.clone(), key, path, wanted, reading, note: None }
    }

    pub fn absent(target: &Target, wanted: &Wanted, why: impl Into<String>) -> Self {
        Self::new(target, target.to_string(), String::new(), wanted, Reading::Absent(why.into()))
    }

    pub fn row(&self) -> Row {
        let mut row = Row::new(&self.key, &self.wanted, self.target.why());
        row.path = (!self.path.is_empty()).then(|| format!("/{}", self.path));
        row.note.clone_from(&self.note);
        match &self.reading {
            Reading::Absent(why) => row.because(Effect::Unsupported, why),
            Reading::Hidden(why) | Reading::Broken(why) => row.because(Effect::Unknown, why),
            Reading::Value { current, offered, forbidden } => {
                if !self.wanted.is_met_by(current) && !self.is_offered(offered) {
                    let why =
                        format!("this host offers only {}; it uses {current}", offered.join(", "));
                    return row.because(Effect::Unsupported, why);
                }
                row.current = Some(current.clone());
                match forbidden {
                    _ if self.wanted.is_met_by(current) => Row { effect: Effect::Unchanged, ..row },
                    Some(why) => row.because(Effect::Unsupported, why),
                    None if self.cannot_be_undone() => row.because(self.effect(), ONE_WAY),
                    None => Row { effect: self.effect(), ..row },
                }
            }
        }
    }

    /// Whether setting it is a step that the kernel does not let anybody take back.
    pub fn cannot_be_undone(&self) -> bool {
        matches!(&self.reading, Reading::Value { current, forbidden: None, .. }
            if !self.wanted.is_met_by(current) && sysctls::is_one_way(&self.path, &self.wanted.value()))
    }

    /// What the policy probably meant, if its value is a near miss of one on offer.
    pub fn misspelt_choice(&self) -> Option<&String> {
        let Reading::Value { offered, .. } = &self.reading else { return None };
        let wanted = self.wanted.value();
        let alike = offered.iter().filter(|word| word.len().abs_diff(wanted.len()) <= 1);
        nearest(&wanted, alike).filter(|_| !self.is_offered(offered))
    }

    /// Where it comes in an apply: in the catalogue's order, with the rest before `smt`, which
    /// takes the files of some CPUs away.
    pub fn rank(&self) -> (bool, usize) {
        let position = SETTINGS.iter().position(|row| row.sets(&self.target));
        (self.path.ends_with(SMT_CONTROL), position.unwrap_or(usize::MAX))
    }

    fn is_offered(&self, offered: &[String]) -> bool {
        let wanted = self.wanted.value();
        let is_number = wanted.parse::<u64>().is_ok();
        offered.is_empty() || is_number || offered.iter().any(|word| value::same(word, &wanted))
    }

    /// A listening socket keeps the limit that it was opened with, and a segment its pages.
    fn effect(&self) -> Effect {
        let read_at_start = ["net/core/somaxconn", "transparent_hugepage/shmem_enabled"];
        let waits = read_at_start.iter().any(|end| self.path.ends_with(end));
        if waits { Effect::NeedsRestart } else { Effect::Live }
    }
}
