//! Reads one value, in any of the spellings that people and their tools produce.

use std::path::PathBuf;

use serde::de::DeserializeOwned;

use super::error::hint;
use super::yaml::{Entry, Node, Value};
use super::{Facts, Result, Selection};
use crate::Bytes;
use crate::idset::{Id, IdSet};

const LONGEST_VALUE: usize = 4095;

/// `on`, `true` and `yes`, and their opposites, in any letter case.
pub(crate) fn switch_word(text: &str) -> Option<bool> {
    match text.trim().to_ascii_lowercase().as_str() {
        "on" | "true" | "yes" => Some(true),
        "off" | "false" | "no" => Some(false),
        _ => None,
    }
}

pub(super) fn switch(text: &str) -> Option<bool> {
    switch_word(text).or(whole(text).filter(|number| *number <= 1).map(|number| number == 1))
}

/// Also `6.7108864e+07`, `3.0` and `1_000`, which templates make of whole numbers.
pub(super) fn whole(text: &str) -> Option<u64> {
    const LARGEST_EXACT_FLOAT: f64 = (1u64 << 53) as f64;
    let text = text.trim();
    if !text.starts_with(|c: char| c.is_ascii_digit() || c == '+') {
        return None;
    }
    let digits = text.replace('_', "");
    digits.parse().ok().or_else(|| {
        let number: f64 = digits.parse().ok()?;
        (number.fract() == 0.0 && number <= LARGEST_EXACT_FLOAT).then_some(number as u64)
    })
}

impl Node {
    pub fn is_nothing(&self) -> bool {
        matches!(self.value, Value::Empty | Value::Null)
    }

    pub fn is_map(&self) -> bool {
        matches!(self.value, Value::Map(_))
    }

    pub fn is_quoted(&self) -> bool {
        matches!(self.value, Value::Scalar { quoted: true, .. })
    }

    pub fn is_off(&self) -> bool {
        self.text().is_ok_and(|text| switch(text) == Some(false))
    }

    pub fn is_word(&self, word: &str) -> bool {
        self.text().is_ok_and(|text| text.trim().eq_ignore_ascii_case(word))
    }

    /// `null` takes back what an earlier file set.
    pub fn unless_null<T>(&self, read: impl FnOnce(&Self) -> Result<T>) -> Result<Option<T>> {
        if matches!(self.value, Value::Null) { Ok(None) } else { read(self).map(Some) }
    }

    pub fn or_default<T: Default>(&self, read: impl FnOnce(&Self) -> Result<T>) -> Result<T> {
        self.unless_null(read).map(Option::unwrap_or_default)
    }

    pub fn entries(&self) -> Result<&[Entry]> {
        match &self.value {
            Value::Map(entries) => Ok(entries),
            Value::Empty | Value::Null => Ok(&[]),
            _ => Err(self.at.error("expected `key: value` entries here")),
        }
    }

    /// A list's items; a lone value is a list of one.
    pub fn items(&self) -> &[Node] {
        match &self.value {
            Value::List(items) => items,
            Value::Empty | Value::Null => &[],
            _ => std::slice::from_ref(self),
        }
    }

    pub fn text(&self) -> Result<&str> {
        let why = match &self.value {
            Value::Scalar { text, .. } if text.contains(['\0', '\n', '\r']) => {
                "a value cannot hold a line break or a NUL"
            }
            Value::Scalar { text, .. } if text.len() > LONGEST_VALUE => "this value is too long",
            Value::Scalar { text, .. } => return Ok(text),
            Value::Empty | Value::Null => "a value is missing",
            Value::List(_) => "expected one value here, not a list",
            Value::Map(_) => "expected one value here, not `key: value` entries",
        };
        Err(self.at.error(why))
    }

    /// The text of a value, or of a list's items with `separator` between them.
    pub fn joined(&self, separator: &str) -> Result<String> {
        match &self.value {
            Value::List(items) => {
                Ok(items.iter().map(Node::text).collect::<Result<Vec<_>>>()?.join(separator))
            }
            _ => self.text().map(String::from),
        }
    }

    pub fn name(&self) -> Result<String> {
        match self.text()? {
            "" => Err(self.at.error("a name cannot be empty")),
            name => Ok(name.into()),
        }
    }

    pub fn names(&self) -> Result<Vec<String>> {
        self.items().iter().map(Node::name).collect()
    }

    pub fn path(&self) -> Result<PathBuf> {
        let path = PathBuf::from(self.text()?);
        if path.is_absolute() {
            Ok(path)
        } else {
            Err(self.at.error(format!("{path:?} is not an absolute path")))
        }
    }

    pub fn switch(&self) -> Result<bool> {
        let text = self.text()?;
        switch(text).ok_or_else(|| self.at.error(format!("`{text}` is neither on nor off")))
    }

    pub fn number<T: TryFrom<u64>>(&self, least: u64, most: u64) -> Result<T> {
        let text = self.text()?;
        let number = whole(text).filter(|number| (least..=most).contains(number));
        number.and_then(|number| number.try_into().ok()).ok_or_else(|| {
            self.at.error(format!("`{text}` is not a whole number from {least} to {most}"))
        })
    }

    pub fn port(&self) -> Result<u16> {
        self.number(1, u16::MAX.into())
    }

    /// A size, or a share of the host's memory rounded down to whole megabytes.
    pub fn size(&self, facts: &Facts) -> Result<Bytes> {
        let text = self.text()?.trim();
        let Some(percent) = text.strip_suffix('%') else {
            let size = whole(text).map_or_else(|| text.parse(), |bytes| Ok(Bytes(bytes)));
            return size.map_err(|error| self.at.error(error.to_string()));
        };
        match percent.trim().parse::<f64>() {
            Ok(_) if facts.memory == Bytes::ZERO => {
                Err(self.at.error("this host's memory size is unknown, so a share of it is too"))
            }
            Ok(percent) if percent > 0.0 && percent <= 100.0 => {
                let bytes = (facts.memory.0 as f64 * percent / 100.0) as u64;
                Ok(Bytes::mib((bytes >> 20).max(1)))
            }
            _ => Err(self.at.error(format!("`{text}` is not a share of memory, such as 25%"))),
        }
    }

    /// One of `choices`. Any spelling of off stands for `off`, `never` or `none`, and any
    /// spelling of on for `on` or `always`.
    pub fn choice(&self, choices: &[&'static str]) -> Result<&'static str> {
        let text = self.text()?.trim();
        let meant: &[&str] = match switch(text) {
            Some(false) => &["off", "never", "none"],
            Some(true) => &["on", "always"],
            None => &[text],
        };
        let found = choices.iter().find(|name| meant.iter().any(|m| m.eq_ignore_ascii_case(name)));
        found.copied().ok_or_else(|| {
            self.at.error(format!("`{text}` is not a choice here; {}", hint(text, choices)))
        })
    }

    /// The variant of `T` whose serialised name is the chosen one.
    pub fn keyword<T: DeserializeOwned>(&self, choices: &[&'static str]) -> Result<T> {
        let chosen = serde_yaml::Value::from(self.choice(choices)?);
        serde_yaml::from_value(chosen).map_err(|error| self.at.error(error.to_string()))
    }

    pub fn ids<T: Id>(&self) -> Result<IdSet<T>> {
        match self.joined(",")?.parse::<IdSet<T>>() {
            Ok(ids) if ids.is_empty() => Err(self.at.error("this list cannot be empty")),
            parsed => parsed.map_err(|error| self.at.error(error.to_string())),
        }
    }

    pub fn selection<T: Id>(&self) -> Result<Selection<IdSet<T>>> {
        if matches!(self.items(), [only] if only.is_word("all")) {
            return Ok(Selection::All);
        }
        self.or_default(|node| node.ids().map(Selection::Only))
    }
}
