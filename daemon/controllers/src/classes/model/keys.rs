//! The `classes` section: which backends get which share of the CPU.

use std::time::Duration;

use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde::Deserialize;
use serde::de::{Error, MapAccess};

use crate::classes::{BackendKind, Class, NO_CLASS, Weight};
use crate::history::duration;
use crate::policy::error::{Location, hint};
use crate::policy::key::{Key, Layer, PolicySection, Section, Spelling};
use crate::policy::spelling::{Parsed, number};
use crate::policy::values::{Keyword, Size};
use crate::policy::yaml::Node;
use crate::policy::{Policy, Result};
use crate::{Bytes, ClusterName};

const MOST_CLASSES: usize = 64;
/// PostgreSQL cuts its names to this many bytes.
const LONGEST_NAME: usize = 63;
/// A backend needs a few megabytes to do anything, so a smaller limit is a slip of the unit.
const LEAST_MEMORY: Bytes = Bytes::mib(16);

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
struct ClassKeys {
    /// What status and the metrics call it.
    name: Key<String>,
    /// Matches backends of this database, or of any in a list.
    database: Key<Vec<String>>,
    /// Matches backends logged in as this role, or any in a list. A group role stands for its members.
    role: Key<Vec<String>>,
    /// Matches backends with this application_name, or any in a list. A * stands for any text.
    application: Key<Vec<String>>,
    /// The kind of process that it matches; clients unless it says otherwise.
    backend: Key<BackendKind>,
    /// Matches only once a statement has run this long, such as 5s, and until it ends.
    longer_than: Key<RunTime>,
    /// Each one's share of a busy CPU, from 1 to 10000. A process in no class has 100.
    weight: Key<Weight>,
    /// The most private memory that one of its sessions may hold, such as 2GB.
    memory: Key<MemoryLimit>,
}

struct RunTime(Duration);

struct MemoryLimit(Bytes);

/// `set classes.NAME.weight`, which leaves the rest of the list to the files.
#[derive(Clone)]
pub(crate) struct WeightOverride {
    cluster: Option<ClusterName>,
    class: String,
    weight: Weight,
    at: Location,
}

impl Spelling for Weight {
    fn scalar(text: &str) -> Parsed<Self> {
        number(text, Self::LEAST.0.into(), Self::MOST.0.into()).map(Self)
    }
}

impl Spelling for RunTime {
    fn scalar(text: &str) -> Parsed<Self> {
        let time = duration(text).filter(|time| !time.is_zero());
        time.map(Self).ok_or_else(|| format!("`{text}` is not a time such as 5s, 500ms or 2min"))
    }
}

impl Spelling for MemoryLimit {
    fn scalar(text: &str) -> Parsed<Self> {
        match Size::scalar(text)? {
            Size::Exactly(size) if size >= LEAST_MEMORY => Ok(Self(size)),
            _ => Err(format!("`{text}` is not a size of 16MB or more, such as 2GB")),
        }
    }
}

impl Spelling for Class {
    fn map<'a, A: MapAccess<'a>>(entries: A) -> std::result::Result<Self, A::Error> {
        let Section::<ClassKeys>(keys) = Section::map(entries)?;
        let needs = |what| Error::custom(format!("a class needs {what}"));
        // An empty list would match everybody.
        let names = |key, names: Key<Vec<String>>| match names.given() {
            Some(names) if names.is_empty() => Err(Error::custom(format!("`{key}` needs a name"))),
            names => Ok::<_, A::Error>(names.unwrap_or_default()),
        };
        let backend = keys.backend.given();
        let memory = keys.memory.given().map(|limit| limit.0);
        let weight = keys.weight.given().or(memory.map(|_| Weight::PLAIN));
        let class = Self {
            name: keys.name.given().ok_or_else(|| needs("a `name`"))?,
            backend: backend.unwrap_or_default(),
            databases: names("database", keys.database)?,
            roles: names("role", keys.role)?,
            applications: names("application", keys.application)?,
            longer_than: keys.longer_than.given().map(|time| time.0),
            weight: weight.ok_or_else(|| needs("a `weight` or a `memory`"))?,
            memory,
        };
        if backend.is_none() && class.covers(&Self::default()) {
            return Err(needs(
                "a `database`, a `role`, an `application`, a `backend` or `longer_than`",
            ));
        }
        Ok(class)
    }

    fn schema(generator: &mut SchemaGenerator) -> Schema {
        Section::<ClassKeys>::schema(generator)
    }
}

impl PolicySection for Vec<Class> {
    type Keys = Self;

    fn merge(&mut self, key: Key<Self>, layer: Layer) -> Result<()> {
        key.merge(self);
        check(self, layer.node)
    }
}

/// `node` is where the `classes` were written.
fn check(classes: &[Class], node: &Node) -> Result<()> {
    for (at, (class, item)) in classes.iter().zip(node.items()).enumerate() {
        let (name, earlier) = (&class.name, &classes[..at]);
        let why = match never_matches(class, earlier) {
            _ if at == MOST_CLASSES => format!("at most {MOST_CLASSES} classes"),
            _ if name.len() > LONGEST_NAME => {
                format!("a class's name has at most {LONGEST_NAME} bytes")
            }
            _ if name == NO_CLASS => format!("`{name}` stands for the processes in no class"),
            _ if earlier.iter().any(|it| it.name == *name) => {
                format!("two classes are called `{name}`")
            }
            Some(why) => format!("the class `{name}` can never match: {why}"),
            None => continue,
        };
        return Err(item.at.error(why));
    }
    Ok(())
}

fn never_matches(class: &Class, earlier: &[Class]) -> Option<String> {
    let Class { backend, databases, roles, applications, .. } = class;
    let is_unprintable = |c: char| !(' '..='~').contains(&c);
    Some(match earlier.iter().find(|it| it.covers(class)) {
        Some(first) => format!("`{}` comes first, and takes all of its backends", first.name),
        None if *backend == BackendKind::Autovacuum && !(roles.is_empty() && applications.is_empty()) => {
            "autovacuum has a database, but no role and no application".into()
        }
        // By characters, since the server's encoding may need fewer bytes than ours.
        None if [databases, roles, applications].into_iter().flatten().any(|it| it.chars().count() > LONGEST_NAME) => {
            format!("PostgreSQL cuts names to {LONGEST_NAME} bytes")
        }
        None if applications.iter().any(|it| it.contains(is_unprintable)) => {
            "PostgreSQL replaces all but printable ASCII in an application_name; copy it from pg_stat_activity".into()
        }
        None => return None,
    })
}

impl WeightOverride {
    /// `None` if the dotted `key` is any other.
    pub fn of(key: &str, value: &Node) -> Result<Option<Self>> {
        let (cluster, key) = match ClusterName::split_key(key) {
            Some((cluster, rest)) => (Some(cluster), rest.unwrap_or_default()),
            None => (None, key),
        };
        let (Some(rest), at) = (key.strip_prefix("classes."), value.at.clone()) else {
            return Ok(None);
        };
        let class = rest
            .strip_suffix(".weight")
            .ok_or_else(|| at.error("set `classes.NAME.weight`, or `classes` to a whole list"))?;
        let cluster = cluster.map(str::parse).transpose().map_err(|why| at.error(why))?;
        Ok(Some(Self { cluster, class: class.into(), weight: value.value(Weight::scalar)?, at }))
    }

    /// Without a cluster, it holds for each that has such a class.
    pub fn merge(self, policy: &mut Policy) -> Result<()> {
        let (mut names, mut is_known) = (Vec::new(), false);
        for class in
            policy.each_mut(self.cluster.as_ref()).into_iter().flat_map(|it| &mut it.classes)
        {
            if class.name == self.class {
                (class.weight, is_known) = (self.weight, true);
            } else if !names.contains(&class.name.as_str()) {
                names.push(&class.name);
            }
        }
        match names[..] {
            _ if is_known => Ok(()),
            [] => Err(self.at.error("the policy has no classes")),
            _ => Err(self.at.error(format!(
                "no class is called `{}`; {}",
                self.class,
                hint(&self.class, &names)
            ))),
        }
    }
}

impl Keyword for BackendKind {}
