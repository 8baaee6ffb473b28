//! The `classes` section: which backends get which share of the CPU.

use std::collections::BTreeSet;

use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde::Deserialize;
use serde::de::{Error, MapAccess};

use crate::ClusterName;
use crate::classes::{BackendKind, Class, NO_CLASS, Weight};
use crate::policy::error::{Location, hint};
use crate::policy::key::{Key, Layer, PolicySection, Section, Spelling};
use crate::policy::spelling::{Parsed, number};
use crate::policy::values::Keyword;
use crate::policy::yaml::Node;
use crate::policy::{Policy, Result};

const MOST_CLASSES: usize = 64;
/// PostgreSQL cuts its names to this many bytes.
const LONGEST_NAME: usize = 63;

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
struct ClassKeys {
    /// What status and the metrics call it.
    name: Key<String>,
    /// Matches backends of this database.
    database: Key<String>,
    /// Matches backends logged in as this role, or for a group role as one of its members.
    role: Key<String>,
    /// Matches backends with this application_name. A * stands for any text.
    application: Key<String>,
    /// The kind of process that it matches; clients unless it says otherwise.
    backend: Key<BackendKind>,
    /// Each one's share of a busy CPU, from 1 to 10000. A process in no class has 100.
    weight: Key<Weight>,
}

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

impl Spelling for Class {
    fn map<'a, A: MapAccess<'a>>(entries: A) -> std::result::Result<Self, A::Error> {
        let Section::<ClassKeys>(keys) = Section::map(entries)?;
        let needs = |what| Error::custom(format!("a class needs {what}"));
        let backend = keys.backend.given();
        let class = Self {
            name: keys.name.given().ok_or_else(|| needs("a `name`"))?,
            backend: backend.unwrap_or_default(),
            database: keys.database.given(),
            role: keys.role.given(),
            members: BTreeSet::new(),
            application: keys.application.given(),
            weight: keys.weight.given().ok_or_else(|| needs("a `weight`"))?,
        };
        if backend.is_none() && class.covers(&Self::default()) {
            return Err(needs("a `database`, a `role`, an `application` or a `backend`"));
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
    let Class { backend, database, role, application, .. } = class;
    let is_unprintable = |c: char| !(' '..='~').contains(&c);
    Some(match earlier.iter().find(|it| it.covers(class)) {
        Some(first) => format!("`{}` comes first, and takes all of its backends", first.name),
        None if *backend == BackendKind::Autovacuum && (role.is_some() || application.is_some()) => {
            "autovacuum has a database, but no role and no application".into()
        }
        // By characters, since the server's encoding may need fewer bytes than ours.
        None if [database, role, application].into_iter().flatten().any(|it| it.chars().count() > LONGEST_NAME) => {
            format!("PostgreSQL cuts names to {LONGEST_NAME} bytes")
        }
        None if application.as_deref().is_some_and(|it| it.contains(is_unprintable)) => {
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
    pub fn merge(self, policies: &mut Policy) -> Result<()> {
        let (mut names, mut is_known) = (Vec::new(), false);
        for class in
            policies.each_mut(self.cluster.as_ref()).into_iter().flat_map(|it| &mut it.classes)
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
