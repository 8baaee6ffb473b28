//! The `neighbours` section: what other systemd units may have of the CPUs.

use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde::Deserialize;
use serde::de::{Error, MapAccess};

use crate::NodeSet;
use crate::classes::Weight;
use crate::policy::key::{Key, Layer, PolicySection, Section, Spelling};
use crate::policy::spelling::Parsed;
use crate::policy::yaml::Node;
use crate::policy::{Origins, Result, Selection};

const MOST_NEIGHBOURS: usize = 64;
/// With `.d` it must still be the name of a directory.
const LONGEST_UNIT: usize = 250;
const WITH_PROCESSES: [&str; 3] = ["service", "slice", "scope"];
const OTHER_KINDS: [&str; 8] =
    ["timer", "socket", "target", "path", "mount", "automount", "swap", "device"];

/// Another systemd unit on the host.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Neighbour {
    /// With its suffix, and only of the characters that systemd allows.
    pub unit: String,
    pub weight: Option<Weight>,
    pub nodes: Option<NodeSet>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
struct NeighbourKeys {
    /// A service, a slice or a scope, such as backup.service.
    unit: Key<UnitName>,
    /// Its CPUWeight, from 1 to 10000. Other units have 100.
    weight: Key<Weight>,
    /// The nodes whose CPUs it may use.
    nodes: Key<Selection<NodeSet>>,
}

struct UnitName(String);

impl Spelling for UnitName {
    fn scalar(text: &str) -> Parsed<Self> {
        let is_allowed = |c: char| c.is_ascii_alphanumeric() || ":-_.\\@".contains(c);
        match text.rsplit_once('.') {
            _ if !text.chars().all(is_allowed)
                || text.is_empty()
                || text.starts_with(['.', '@']) =>
            {
                Err(format!("`{text}` is not the name of a systemd unit"))
            }
            _ if text.len() + ".service".len() > LONGEST_UNIT => {
                Err("this name is too long for a unit".into())
            }
            Some(("-", "slice")) => Err("`-.slice` is the whole host".into()),
            Some((_, kind)) if WITH_PROCESSES.contains(&kind) => Ok(Self(text.into())),
            Some((name, kind)) if OTHER_KINDS.contains(&kind) => {
                Err(format!("a {kind} runs no work of its own; did you mean `{name}.service`?"))
            }
            _ => Ok(Self(format!("{text}.service"))),
        }
    }
}

impl Spelling for Neighbour {
    fn map<'a, A: MapAccess<'a>>(entries: A) -> std::result::Result<Self, A::Error> {
        let Section::<NeighbourKeys>(keys) = Section::map(entries)?;
        let UnitName(unit) =
            keys.unit.given().ok_or_else(|| Error::custom("a neighbour needs a `unit`"))?;
        match (keys.weight.given(), keys.nodes.given()) {
            (None, None) => Err(Error::custom("a neighbour needs a `weight` or `nodes`")),
            (weight, Some(Selection::Only(nodes))) => Ok(Self { unit, weight, nodes: Some(nodes) }),
            (weight, _) => Ok(Self { unit, weight, nodes: None }),
        }
    }

    fn schema(generator: &mut SchemaGenerator) -> Schema {
        Section::<NeighbourKeys>::schema(generator)
    }
}

impl PolicySection for Vec<Neighbour> {
    type Keys = Self;

    fn merge(&mut self, key: Key<Self>, layer: Layer) -> Result<()> {
        key.merge(self);
        check(self, layer.node, layer.origins)
    }
}

/// `node` is where the `neighbours` were written.
fn check(neighbours: &[Neighbour], node: &Node, origins: &mut Origins) -> Result<()> {
    for (at, (Neighbour { unit, .. }, item)) in neighbours.iter().zip(node.items()).enumerate() {
        if at == MOST_NEIGHBOURS {
            return Err(item.at.error(format!("at most {MOST_NEIGHBOURS} neighbours")));
        } else if neighbours[..at].iter().any(|earlier| earlier.unit == *unit) {
            return Err(item.at.error(format!("`{unit}` is a neighbour already")));
        }
        origins.note(format!("neighbours.{at}"), &item.at);
    }
    Ok(())
}
