//! One value, in any of the spellings that people and their tools produce.

use std::path::PathBuf;

use schemars::{Schema, SchemaGenerator, json_schema};
use serde::de::{DeserializeOwned, Error, SeqAccess};

use super::error::hint;
use super::key::{SCALAR, Spelling};
use super::{Assign, Drift, EngineMode, Facts, PoolsBy, Selection, Strategy};
use crate::classes::BackendKind;
use crate::idset::{IdSet, Numbered};
use crate::{Bytes, NodeId};

/// A value, or what is wrong with it.
pub(crate) type Parsed<T> = Result<T, String>;

pub(crate) const MISSING: &str = "a value is missing";
pub(crate) const NOT_A_LIST: &str = "expected one value here, not a list";
pub(crate) const NOT_A_MAP: &str = "expected one value here, not `key: value` entries";
pub(crate) const NOT_A_VALUE: &str = "expected `key: value` entries here";
const LONGEST_VALUE: usize = 4095;

/// `on`, `true` and `yes`, and their opposites, in any letter case.
pub(crate) fn switch_word(text: &str) -> Option<bool> {
    match text.trim().to_ascii_lowercase().as_str() {
        "on" | "true" | "yes" => Some(true),
        "off" | "false" | "no" => Some(false),
        _ => None,
    }
}

pub(crate) fn switch(text: &str) -> Option<bool> {
    switch_word(text).or(whole(text).filter(|number| *number <= 1).map(|number| number == 1))
}

/// Also `6.7108864e+07`, `3.0` and `1_000`, which templates make of whole numbers.
pub(crate) fn whole(text: &str) -> Option<u64> {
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

pub(crate) fn one_line(text: &str) -> Parsed<&str> {
    match text {
        _ if text.contains(['\0', '\n', '\r']) => {
            Err("a value cannot hold a line break or a NUL".into())
        }
        _ if text.len() > LONGEST_VALUE => Err("this value is too long".into()),
        _ => Ok(text),
    }
}

pub(crate) fn is_word(text: &str, word: &str) -> bool {
    text.trim().eq_ignore_ascii_case(word)
}

pub(crate) fn number<T: TryFrom<u64>>(text: &str, least: u64, most: u64) -> Parsed<T> {
    let number = whole(text).filter(|number| (least..=most).contains(number));
    (number.and_then(|number| number.try_into().ok()))
        .ok_or_else(|| format!("`{text}` is not a whole number from {least} to {most}"))
}

/// One of `choices`. Any spelling of off stands for `off`, `never` or `none`, and any spelling of
/// on for `on` or `always`.
pub(crate) fn choice<'a>(text: &str, choices: &[&'a str]) -> Parsed<&'a str> {
    let text = text.trim();
    let meant: &[&str] = match switch(text) {
        Some(false) => &["off", "never", "none"],
        Some(true) => &["on", "always"],
        None => &[text],
    };
    let found = choices.iter().find(|name| meant.iter().any(|m| m.eq_ignore_ascii_case(name)));
    found.copied().ok_or_else(|| format!("`{text}` is not a choice here; {}", hint(text, choices)))
}

pub(crate) fn ids<T: Numbered>(text: &str) -> Parsed<IdSet<T>> {
    match text.parse::<IdSet<T>>() {
        Ok(ids) if ids.is_empty() => Err("this list cannot be empty".into()),
        parsed => parsed.map_err(|error| error.to_string()),
    }
}

/// The names that serde lists when it meets an unknown field or variant.
pub(crate) fn expected(message: &str) -> impl Iterator<Item = &str> {
    let names = message.rsplit_once(", expected ").map_or("", |(_, names)| names);
    names.split('`').skip(1).step_by(2)
}

fn variants<T: DeserializeOwned>() -> Vec<String> {
    let refusal = serde_yaml::from_value::<T>("".into()).err().map(|error| error.to_string());
    expected(&refusal.unwrap_or_default()).map(String::from).collect()
}

macro_rules! keywords {
    ($($type:ty),*) => {$(
        impl Spelling for $type {
            fn scalar(text: &str) -> Parsed<Self> {
                let names = variants::<Self>();
                let chosen = choice(text, &Vec::from_iter(names.iter().map(String::as_str)))?;
                serde_yaml::from_value(chosen.into()).map_err(|error| error.to_string())
            }

            fn schema(_: &mut SchemaGenerator) -> Schema {
                json_schema!({"type": SCALAR, "examples": variants::<Self>()})
            }
        }
    )*};
}

keywords!(Assign, BackendKind, Drift, EngineMode, PoolsBy, Strategy);

impl Spelling for bool {
    fn scalar(text: &str) -> Parsed<Self> {
        switch(text).ok_or_else(|| format!("`{text}` is neither on nor off"))
    }
}

/// A name.
impl Spelling for String {
    fn scalar(text: &str) -> Parsed<Self> {
        if text.is_empty() { Err("a name cannot be empty".into()) } else { Ok(text.into()) }
    }
}

impl Spelling for PathBuf {
    fn scalar(text: &str) -> Parsed<Self> {
        let path = Self::from(text);
        if path.is_absolute() { Ok(path) } else { Err(format!("{path:?} is not an absolute path")) }
    }
}

/// A port.
impl Spelling for u16 {
    fn scalar(text: &str) -> Parsed<Self> {
        number(text, 1, Self::MAX.into())
    }
}

impl Spelling for NodeId {
    fn scalar(text: &str) -> Parsed<Self> {
        number(text, 0, 65_535).map(Self)
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Count<const LEAST: u64, const MOST: u64>(u32);

impl<const LEAST: u64, const MOST: u64> Spelling for Count<LEAST, MOST> {
    fn scalar(text: &str) -> Parsed<Self> {
        number(text, LEAST, MOST).map(Self)
    }
}

impl<const LEAST: u64, const MOST: u64> From<Count<LEAST, MOST>> for u32 {
    fn from(count: Count<LEAST, MOST>) -> Self {
        count.0
    }
}

impl<const LEAST: u64, const MOST: u64> From<Count<LEAST, MOST>> for Option<u32> {
    fn from(count: Count<LEAST, MOST>) -> Self {
        Some(count.0)
    }
}

impl<T: Numbered> Spelling for Selection<IdSet<T>> {
    fn scalar(text: &str) -> Parsed<Self> {
        if is_word(text, "all") { Ok(Self::All) } else { ids(text).map(Self::Only) }
    }

    fn list<'a, A: SeqAccess<'a>>(items: A) -> Result<Self, A::Error> {
        Self::scalar(&Vec::<String>::list(items)?.join(",")).map_err(Error::custom)
    }

    fn schema(generator: &mut SchemaGenerator) -> Schema {
        Vec::<String>::schema(generator)
    }
}

#[derive(Clone, Copy)]
pub(crate) enum Size {
    Exactly(Bytes),
    /// Of the host's memory.
    Percent(f64),
}

impl Size {
    /// A share is rounded down to whole megabytes.
    pub fn on(self, facts: &Facts) -> Parsed<Bytes> {
        match self {
            Self::Exactly(size) => Ok(size),
            Self::Percent(_) if facts.memory == Bytes::ZERO => {
                Err("this host's memory size is unknown, so a share of it is too".into())
            }
            Self::Percent(percent) => {
                let bytes = (facts.memory.0 as f64 * percent / 100.0) as u64;
                Ok(Bytes::mib((bytes >> 20).max(1)))
            }
        }
    }
}

impl Spelling for Size {
    fn scalar(text: &str) -> Parsed<Self> {
        let text = text.trim();
        let Some(percent) = text.strip_suffix('%') else {
            let size = whole(text).map_or_else(|| text.parse(), |bytes| Ok(Bytes(bytes)));
            return size.map(Self::Exactly).map_err(|error| error.to_string());
        };
        match percent.trim().parse::<f64>() {
            Ok(percent) if percent > 0.0 && percent <= 100.0 => Ok(Self::Percent(percent)),
            _ => Err(format!("`{text}` is not a share of memory, such as 25%")),
        }
    }
}
