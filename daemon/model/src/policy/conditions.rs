//! The `if` of a conditional section.

use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde::Deserialize;
use serde::de::MapAccess;

use super::Facts;
use super::key::{Key, Section, Spelling, or_scalar};
use super::spelling::{MISSING, Parsed, choice};
use super::values::{Count, Size};

const ARCHITECTURES: &[&str] = &[
    "x86_64",
    "amd64",
    "aarch64",
    "arm64",
    "ppc64le",
    "ppc64el",
    "ppc64",
    "s390x",
    "riscv64",
    "loongarch64",
    "i686",
    "armv7l",
    "ia64",
];

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Condition {
    /// The number of nodes that have CPUs: a number, or `at_least` and `at_most`.
    nodes: Key<Nodes>,
    /// The host's memory (MemTotal): `at_least` and `at_most`, as sizes.
    memory: Key<Memory>,
    /// The architecture as `uname -m` prints it, or a list of them.
    arch: Key<Vec<Architecture>>,
    /// Whether the host is a virtual machine.
    r#virtual: Key<bool>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, bound = "T: Spelling")]
#[schemars(bound = "T: Spelling", rename = "Range")]
struct Range<T> {
    #[serde(default)]
    at_least: Key<T>,
    #[serde(default)]
    at_most: Key<T>,
}

struct Nodes(Range<Count<0, 65_536>>);
struct Memory(Range<Size>);
struct Architecture(&'static str);

impl Condition {
    pub fn holds(self, facts: &Facts) -> Parsed<bool> {
        let nodes = test(self.nodes, |Nodes(range)| {
            range.contains(facts.nodes as u64, |count| Ok(u32::from(count).into()))
        });
        let memory = test(self.memory, |Memory(range)| {
            range.contains(facts.memory.0, |size| Ok(size.on(facts)?.0))
        });
        let arch = test(self.arch, |names| match names.is_empty() {
            true => Err(MISSING.into()),
            false => Ok(names.iter().any(|name| facts.arch.as_deref() == Some(name.0))),
        });
        Ok(nodes? & memory? & arch? & test(self.r#virtual, |it| Ok(it == facts.is_virtual))?)
    }
}

/// There is nothing earlier that `null` could take back.
fn test<T>(key: Key<T>, holds: impl FnOnce(T) -> Parsed<bool>) -> Parsed<bool> {
    match key {
        Key::Absent => Ok(true),
        Key::Null => Err(MISSING.into()),
        Key::Given(value) => holds(value),
    }
}

impl<T> Range<T> {
    fn contains(self, actual: u64, number: impl Fn(T) -> Parsed<u64>) -> Parsed<bool> {
        Ok(test(self.at_least, |least| Ok(actual >= number(least)?))?
            & test(self.at_most, |most| Ok(actual <= number(most)?))?)
    }
}

impl Spelling for Nodes {
    fn scalar(text: &str) -> Parsed<Self> {
        let count = Key::Given(Count::scalar(text)?);
        Ok(Self(Range { at_least: count.clone(), at_most: count }))
    }

    fn map<'a, A: MapAccess<'a>>(entries: A) -> Result<Self, A::Error> {
        Section::map(entries).map(|Section(range)| Self(range))
    }

    fn schema(generator: &mut SchemaGenerator) -> Schema {
        or_scalar(Memory::schema(generator))
    }
}

impl Spelling for Memory {
    fn scalar(_: &str) -> Parsed<Self> {
        Err("memory is never exact: give `at_least` or `at_most`".into())
    }

    fn map<'a, A: MapAccess<'a>>(entries: A) -> Result<Self, A::Error> {
        Section::map(entries).map(|Section(range)| Self(range))
    }

    fn schema(generator: &mut SchemaGenerator) -> Schema {
        Section::<Range<Size>>::schema(generator)
    }
}

impl Spelling for Architecture {
    fn scalar(text: &str) -> Parsed<Self> {
        Ok(Self(match choice(text, ARCHITECTURES)? {
            "amd64" => "x86_64",
            "arm64" => "aarch64",
            "ppc64el" => "ppc64le",
            name => name,
        }))
    }
}
