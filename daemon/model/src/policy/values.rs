//! How each plain type of value is read from a policy.

use std::path::PathBuf;

use schemars::{Schema, SchemaGenerator, json_schema};
use serde::de::{DeserializeOwned, Error, SeqAccess};

use super::key::{SCALAR, Spelling};
use super::spelling::{Parsed, choice, expected, ids, is_word, number, switch, whole};
use super::{Facts, Selection};
use crate::idset::{IdSet, Numbered};
use crate::{Bytes, NodeId};

fn variants<T: DeserializeOwned>() -> Vec<String> {
    let refusal = serde_yaml::from_value::<T>("".into()).err().map(|error| error.to_string());
    expected(&refusal.unwrap_or_default()).map(String::from).collect()
}

/// An enum without fields, written as the name that serde gives its variant.
pub(crate) trait Keyword: DeserializeOwned {}

impl<T: Keyword> Spelling for T {
    fn scalar(text: &str) -> Parsed<Self> {
        let names = variants::<Self>();
        let chosen = choice(text, &Vec::from_iter(names.iter().map(String::as_str)))?;
        serde_yaml::from_value(chosen.into()).map_err(|error| error.to_string())
    }

    fn schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({"type": SCALAR, "examples": variants::<Self>()})
    }
}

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
