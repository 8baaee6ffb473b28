//! Kernel values: what is wanted, and when two spellings are the same value.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::policy::switch_word;

/// The ways in which the kernel's files say off and on.
const DIALECTS: [[&str; 2]; 3] = [["N", "Y"], ["false", "true"], ["off", "on"]];
/// The end of a file's path, a word that it takes, and the word that it then shows.
const ALIASES: [(&str, &str, &str); 1] = [("/queue/scheduler", "deadline", "mq-deadline")];

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Wanted {
    Exactly(String),
    /// A higher value is left alone.
    AtLeast(u64),
}

impl Wanted {
    pub fn is_zero(&self) -> bool {
        matches!(self, Self::Exactly(value) if value == "0")
    }

    /// With a switch spelt as the file spells its `current` value.
    pub fn spelt_like(&self, current: Option<&str>) -> Self {
        let Self::Exactly(value) = self else { return self.clone() };
        let digit = ["0", "1"].iter().position(|digit| digit == value);
        let Some(position) = switch_word(value).map(usize::from).or(digit) else {
            return self.clone();
        };
        let current = current.unwrap_or("0");
        let digits = number(current).map(|_| &["0", "1"]);
        let dialect = DIALECTS.iter().find(|dialect| dialect.contains(&current)).or(digits);
        dialect.map_or_else(|| self.clone(), |dialect| Self::Exactly(dialect[position].into()))
    }

    /// The kernel takes an alias, but offers and shows only the name that it stands for.
    pub(super) fn unaliased(self, path: &str, current: &str, offered: &[String]) -> Self {
        let offers = |word: &str| current == word || offered.iter().any(|offer| offer == word);
        let stands_for = ALIASES.iter().find(|(file, alias, name)| {
            path.ends_with(file) && self.value() == *alias && !offers(alias) && offers(name)
        });
        stands_for.map_or(self, |(_, _, name)| Self::Exactly((*name).into()))
    }

    pub fn is_met_by(&self, current: &str) -> bool {
        match self {
            Self::Exactly(value) => same(value, current),
            Self::AtLeast(floor) => number(current).is_some_and(|now| now >= i128::from(*floor)),
        }
    }

    /// What to write when it is not met.
    pub fn value(&self) -> String {
        match self {
            Self::Exactly(value) => value.clone(),
            Self::AtLeast(floor) => floor.to_string(),
        }
    }
}

impl fmt::Display for Wanted {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Exactly(value) => f.write_str(value),
            Self::AtLeast(floor) => write!(f, ">= {floor}"),
        }
    }
}

/// A file's content as it would be written back: the chosen word of a menu such as
/// `always [madvise] never`, and single spaces between fields.
pub fn normalise(content: &str) -> String {
    let mut words =
        content.split(|c: char| c.is_whitespace() || c == '\0').filter(|w| !w.is_empty());
    let chosen = words.clone().find_map(|word| word.strip_prefix('[')?.strip_suffix(']'));
    match chosen {
        Some(word) => word.into(),
        None => words.by_ref().collect::<Vec<_>>().join(" "),
    }
}

/// The words of a menu; nothing if the content is no menu.
pub fn menu(content: &str) -> Vec<String> {
    let words = content.split_whitespace().map(|word| word.trim_matches(['[', ']']).to_string());
    if content.contains('[') { words.collect() } else { Vec::new() }
}

/// Whether two normalised values are the same, field by field.
pub fn same(one: &str, other: &str) -> bool {
    let same_field =
        |(a, b): (&str, &str)| a == b || number(a).is_some_and(|a| number(b) == Some(a));
    one.split(' ').count() == other.split(' ').count()
        && one.split(' ').zip(other.split(' ')).all(same_field)
}

fn number(text: &str) -> Option<i128> {
    match text.strip_prefix("0x") {
        Some(digits) => i128::from_str_radix(digits, 16).ok(),
        None => text.parse().ok(),
    }
}
