//! Reading a section into its type: [`Key`] is one field, and [`read`] says where a mistake is.

use std::borrow::Cow;
use std::fmt;
use std::marker::PhantomData;

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::de::value::MapAccessDeserializer;
use serde::de::{DeserializeOwned, Error, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_path_to_error::Segment;
use serde_yaml::Value as Yaml;

use super::error::hint;
use super::spelling::{self, MISSING, NOT_A_LIST, NOT_A_MAP, NOT_A_VALUE, Parsed};
use super::yaml::{Entry, Node, Value};
use super::{Facts, Origins, PolicyError, Result};

pub(crate) const SCALAR: [&str; 4] = ["string", "number", "boolean", "null"];
/// Every scalar goes to serde as its text, which leaves this free for a key with nothing after it.
const BLANK: Yaml = Yaml::Bool(false);

/// What one file says of one key.
#[derive(Clone, Default)]
pub(crate) enum Key<T> {
    #[default]
    Absent,
    /// It takes back what an earlier file set.
    Null,
    Given(T),
}

/// The ways in which a type may be written. Each is refused unless the type provides it.
pub(crate) trait Spelling: Sized {
    fn scalar(_: &str) -> Parsed<Self> {
        Err(NOT_A_VALUE.into())
    }

    fn list<'a, A: SeqAccess<'a>>(_: A) -> std::result::Result<Self, A::Error> {
        Err(Error::custom(NOT_A_LIST))
    }

    fn map<'a, A: MapAccess<'a>>(_: A) -> std::result::Result<Self, A::Error> {
        Err(Error::custom(NOT_A_MAP))
    }

    /// Nothing follows the key.
    fn blank() -> Parsed<Key<Self>> {
        Err(MISSING.into())
    }

    fn schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({"type": SCALAR})
    }
}

/// A field of the policy.
pub(crate) trait PolicySection {
    /// What one file says of it.
    type Keys: Spelling;

    /// Puts that over what the earlier files said.
    fn merge(&mut self, keys: Key<Self::Keys>, layer: Layer) -> Result<()>;
}

/// One file's part of a section.
pub(crate) struct Layer<'a> {
    pub node: &'a Node,
    pub facts: &'a Facts,
    pub origins: &'a mut Origins,
}

/// A struct of keys.
#[derive(Clone)]
pub(crate) struct Section<T>(pub T);

/// Keys of the user's choosing. What their values mean depends on the key and on the host, so they
/// are read from the tree as they are merged.
#[derive(Clone, Default, Deserialize, JsonSchema)]
pub(crate) struct AnyKeys {
    #[serde(flatten)]
    #[schemars(skip)]
    _entries: std::collections::BTreeMap<String, IgnoredAny>,
}

impl<T> Key<T> {
    pub fn given(self) -> Option<T> {
        if let Self::Given(value) = self { Some(value) } else { None }
    }

    pub fn map<U>(self, convert: impl FnOnce(T) -> U) -> Key<U> {
        match self {
            Self::Absent => Key::Absent,
            Self::Null => Key::Null,
            Self::Given(value) => Key::Given(convert(value)),
        }
    }

    pub fn try_map<U>(self, convert: impl FnOnce(T) -> Parsed<U>) -> Parsed<Key<U>> {
        Ok(match self {
            Self::Absent => Key::Absent,
            Self::Null => Key::Null,
            Self::Given(value) => Key::Given(convert(value)?),
        })
    }

    pub fn merge<U: Default + From<T>>(self, target: &mut U) {
        self.merge_or(target, U::default());
    }

    pub fn merge_or<U: From<T>>(self, target: &mut U, default: U) {
        match self {
            Self::Absent => {}
            Self::Null => *target = default,
            Self::Given(value) => *target = value.into(),
        }
    }
}

impl<T> Key<Section<T>> {
    /// A whole section cannot be taken back, only its keys.
    pub fn keys(self) -> Option<T> {
        self.given().map(|Section(keys)| keys)
    }
}

/// Reads the map `node`, which messages call `name`, but for the keys that the caller reads `itself`.
pub(crate) fn read<T: DeserializeOwned>(node: &Node, name: &str, itself: &[&str]) -> Result<T> {
    let is_anchor = |key: &str| name.is_empty() && key.starts_with("x-");
    let ours =
        node.entries()?.iter().filter(|it| !itself.contains(&&*it.key) && !is_anchor(&it.key));
    serde_path_to_error::deserialize(mapping(ours)).map_err(|error| {
        let (mut node, mut entry, mut keys) = (node, None, Vec::new());
        for step in error.path() {
            match step {
                Segment::Seq { index } => node = node.items().get(*index).unwrap_or(node),
                Segment::Map { key } => {
                    entry = node.entry(key);
                    node = entry.map_or(node, |entry| &entry.node);
                    keys.push(key.as_str());
                }
                _ => {}
            }
        }
        let message = error.inner().to_string();
        let Some(entry) = entry.filter(|_| message.starts_with("unknown field")) else {
            return node.at.error(message);
        };
        keys.pop();
        let known = spelling::expected(&message);
        match keys.is_empty() {
            true => unknown_key(name, entry, known.chain(itself.iter().copied())),
            false => unknown_key(&keys.join("."), entry, known),
        }
    })
}

pub(crate) fn unknown_key<'a>(
    section: &str,
    entry: &Entry,
    known: impl Iterator<Item = &'a str>,
) -> PolicyError {
    let key = &entry.key;
    let hint = hint(key, &known.collect::<Vec<_>>());
    let place =
        if section.is_empty() { "at the top level".into() } else { format!("in `{section}`") };
    entry.key_at.error(format!("unknown key `{key}` {place}; {hint}"))
}

fn mapping<'a>(entries: impl Iterator<Item = &'a Entry>) -> Yaml {
    Yaml::Mapping(entries.map(|entry| ((*entry.key).into(), plain(&entry.node))).collect())
}

fn plain(node: &Node) -> Yaml {
    match &node.value {
        Value::Empty => BLANK,
        Value::Null => Yaml::Null,
        Value::Scalar { text, .. } => (**text).into(),
        Value::List(items) => items.iter().map(plain).collect(),
        Value::Map(entries) => mapping(entries.iter()),
    }
}

impl<T: DeserializeOwned + JsonSchema> Spelling for Section<T> {
    fn list<'a, A: SeqAccess<'a>>(_: A) -> std::result::Result<Self, A::Error> {
        Err(Error::custom(NOT_A_VALUE))
    }

    fn map<'a, A: MapAccess<'a>>(entries: A) -> std::result::Result<Self, A::Error> {
        T::deserialize(MapAccessDeserializer::new(entries)).map(Self)
    }

    fn blank() -> Parsed<Key<Self>> {
        Ok(Key::Absent)
    }

    fn schema(generator: &mut SchemaGenerator) -> Schema {
        let mut schema = T::json_schema(generator);
        schema.insert("type".into(), ["object", "null"].into());
        schema
    }
}

/// A lone value is a list of one.
impl<T: Spelling> Spelling for Vec<T> {
    fn scalar(text: &str) -> Parsed<Self> {
        Ok(vec![T::scalar(text)?])
    }

    fn list<'a, A: SeqAccess<'a>>(mut items: A) -> std::result::Result<Self, A::Error> {
        let mut list = Vec::new();
        while let Some(item) = items.next_element::<Key<T>>()? {
            list.push(item.given().ok_or_else(|| Error::custom(MISSING))?);
        }
        Ok(list)
    }

    fn map<'a, A: MapAccess<'a>>(entries: A) -> std::result::Result<Self, A::Error> {
        Ok(vec![T::map(entries)?])
    }

    fn blank() -> Parsed<Key<Self>> {
        Ok(Key::Given(Vec::new()))
    }

    fn schema(generator: &mut SchemaGenerator) -> Schema {
        or_scalar(json_schema!({"type": ["array"], "items": T::schema(generator)}))
    }
}

pub(crate) fn or_scalar(mut schema: Schema) -> Schema {
    let first = schema.get("type").and_then(|types| types.get(0)).cloned();
    schema.insert("type".into(), first.into_iter().chain(SCALAR.map(Into::into)).collect());
    schema
}

impl<'a, T: Spelling> Deserialize<'a> for Key<T> {
    fn deserialize<D: Deserializer<'a>>(value: D) -> std::result::Result<Self, D::Error> {
        value.deserialize_any(AnySpelling(PhantomData))
    }
}

struct AnySpelling<T>(PhantomData<T>);

impl<'a, T: Spelling> Visitor<'a> for AnySpelling<T> {
    type Value = Key<T>;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a value")
    }

    fn visit_unit<E: Error>(self) -> std::result::Result<Key<T>, E> {
        Ok(Key::Null)
    }

    fn visit_bool<E: Error>(self, _blank: bool) -> std::result::Result<Key<T>, E> {
        T::blank().map_err(E::custom)
    }

    fn visit_str<E: Error>(self, text: &str) -> std::result::Result<Key<T>, E> {
        spelling::one_line(text).and_then(T::scalar).map(Key::Given).map_err(E::custom)
    }

    fn visit_seq<A: SeqAccess<'a>>(self, items: A) -> std::result::Result<Key<T>, A::Error> {
        T::list(items).map(Key::Given)
    }

    fn visit_map<A: MapAccess<'a>>(self, entries: A) -> std::result::Result<Key<T>, A::Error> {
        T::map(entries).map(Key::Given)
    }
}

impl<T: Spelling> JsonSchema for Key<T> {
    fn inline_schema() -> bool {
        true
    }

    fn schema_name() -> Cow<'static, str> {
        "Key".into()
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        T::schema(generator)
    }
}
