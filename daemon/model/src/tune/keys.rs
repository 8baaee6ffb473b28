//! Policy keys with their values, and how they are written so that any name stays text.

use serde::{Serialize, Serializer};
use serde_json::{Map, Value, json};

use crate::ClusterName;
use crate::host::catalog;
use crate::policy::{Location, Policy};

/// What the package installs. It says that nothing was chosen yet, so its keys are nobody's choice.
const NO_CHOICE: &str = "observe-only";
const CLUSTERS: &str = "clusters";

/// Part of a policy.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Keys(Map<String, Value>);

/// One of them.
struct Leaf {
    cluster: Option<ClusterName>,
    /// Dotted.
    key: String,
    value: Value,
}

impl Keys {
    /// `key` is dotted. With a `cluster`, it goes in that cluster's section.
    pub fn one(cluster: Option<&ClusterName>, key: &str, value: impl Into<Value>) -> Self {
        let section = cluster.into_iter().flat_map(|name| [CLUSTERS, name.as_str()]);
        let path = section.chain(key.split('.'));
        match path.rev().fold(value.into(), |inner, name| json!({name: inner})) {
            Value::Object(map) => Self(map),
            _ => Self::default(),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Maps merge. A list goes in front of the one that is there, since the first class wins.
    pub fn with(mut self, more: &Self) -> Self {
        merge(&mut self.0, &more.0);
        self
    }

    /// The first of them that the operator has set in `policy`, and where.
    pub fn clash(&self, policy: &Policy) -> Option<(String, Location)> {
        self.leaves().into_iter().find_map(|leaf| Some((leaf.key.clone(), leaf.set_in(policy)?)))
    }

    /// Without those that the operator has set in `policy`.
    pub fn left_by(&self, policy: &Policy) -> Self {
        let mut left = self.leaves();
        left.retain(|leaf| leaf.set_in(policy).is_none());
        // It was only there for a class of ours.
        if left.iter().all(|leaf| leaf.key == "weights") {
            left.clear();
        }
        left.into_iter().map(|it| Self::one(it.cluster.as_ref(), &it.key, it.value)).collect()
    }

    pub fn yaml(&self) -> String {
        block(&self.0, "")
    }

    /// One line, which is both JSON and YAML.
    pub fn line(&self) -> String {
        flow(&self.0.clone().into())
    }

    pub(super) fn from_line(line: &str) -> Option<Self> {
        serde_json::from_str(line).ok().map(Self)
    }

    fn leaves(&self) -> Vec<Leaf> {
        let mut leaves = Vec::new();
        for (key, value) in &self.0 {
            match value.as_object().filter(|_| key == CLUSTERS) {
                None => add_leaves(&mut leaves, None, key, value),
                Some(clusters) => {
                    for (name, sections) in clusters {
                        let name = name.parse().ok();
                        for (key, value) in sections.as_object().into_iter().flatten() {
                            add_leaves(&mut leaves, name.as_ref(), key, value);
                        }
                    }
                }
            }
        }
        leaves
    }
}

impl FromIterator<Keys> for Keys {
    fn from_iter<I: IntoIterator<Item = Self>>(all: I) -> Self {
        all.into_iter().fold(Self::default(), |sum, more| sum.with(&more))
    }
}

/// As YAML text, like a forecast's `policy`; `null` if there are none.
impl Serialize for Keys {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        (!self.is_empty()).then(|| self.yaml()).serialize(serializer)
    }
}

impl Leaf {
    fn set_in(&self, policy: &Policy) -> Option<Location> {
        let own = self.cluster.as_ref().and_then(|name| policy.of(name));
        let origins = &own.unwrap_or(&policy.defaults).origins;
        let mut spellings = vec![self.key.clone()];
        // A kernel setting may also be set under `sysctl` or `sysfs`, and is noted by what it sets.
        let setting = match self.key.strip_prefix("host.") {
            Some("hugepages") => catalog::by_key("transparent_hugepages_shmem"),
            key => key.and_then(catalog::by_key),
        };
        spellings.extend(setting.map(|setting| setting.target().to_string()));
        let mut places = spellings.into_iter().filter_map(|key| origins.error(&key, "").at);
        places.find(|at| at.source.name != NO_CHOICE)
    }
}

fn add_leaves(leaves: &mut Vec<Leaf>, cluster: Option<&ClusterName>, key: &str, value: &Value) {
    match value.as_object() {
        Some(map) => {
            for (name, inner) in map {
                add_leaves(leaves, cluster, &format!("{key}.{name}"), inner);
            }
        }
        None => {
            leaves.push(Leaf { cluster: cluster.cloned(), key: key.into(), value: value.clone() })
        }
    }
}

fn merge(into: &mut Map<String, Value>, more: &Map<String, Value>) {
    for (key, value) in more {
        match (into.get_mut(key), value) {
            (Some(Value::Object(old)), Value::Object(new)) => merge(old, new),
            (Some(Value::Array(old)), Value::Array(new)) => drop(old.splice(..0, new.clone())),
            _ => drop(into.insert(key.clone(), value.clone())),
        }
    }
}

fn block(map: &Map<String, Value>, indent: &str) -> String {
    let line = |(key, value): (&String, &Value)| {
        let key = word(key);
        match value {
            Value::Object(inner) => {
                format!("{indent}{key}:\n{}", block(inner, &format!("{indent}  ")))
            }
            Value::Array(items) => {
                let items = items.iter().map(|item| format!("{indent}  - {}\n", flow(item)));
                format!("{indent}{key}:\n{}", String::from_iter(items))
            }
            Value::String(text) => format!("{indent}{key}: {}\n", word(text)),
            other => format!("{indent}{key}: {other}\n"),
        }
    };
    map.iter().map(line).collect()
}

/// Quoted unless it is plainly a word.
fn word(text: &str) -> String {
    let is_plain = text.bytes().all(|it| it.is_ascii_lowercase() || it == b'_');
    if is_plain && !matches!(text, "" | "null") { text.into() } else { flow(&text.into()) }
}

/// JSON, with every character escaped that YAML takes for a line break or refuses, or that could
/// drive a terminal.
pub(super) fn flow(value: &Value) -> String {
    let escaped = |c: char| match c {
        '\u{7f}'..='\u{a0}'
        | '\u{2028}'..='\u{202e}'
        | '\u{2066}'..='\u{2069}'
        | '\u{feff}'
        | '\u{fffe}'..='\u{ffff}' => format!("\\u{:04x}", u32::from(c)),
        _ => c.into(),
    };
    value.to_string().chars().map(escaped).collect()
}
