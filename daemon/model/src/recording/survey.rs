//! What a forecast needs beside observations. It is too dear to find each second, so it is asked for.

use serde::{Deserialize, Serialize};

use crate::NodeId;
use crate::activity::{Kind, Session};
use crate::classes::crowding::{self, Look, Suggestion};
use crate::classes::{BackendKind, Class, Weight};
use crate::observation::Cluster;
use crate::placement::{Identity, Relation};
use crate::tunables::TUNABLES;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Topic {
    Pages,
    Queries,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Survey {
    /// Runs of neighbouring pages, evenly spread over the segment, in the size in which pages move.
    /// Samples of accesses cannot tell which relations share one.
    Pages(Vec<Vec<Page>>),
    /// `None` where long queries crowd nobody out, or have a low weight already.
    Queries(Option<Crowded>),
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Page {
    /// `None` for one that nobody has touched.
    pub node: Option<NodeId>,
    pub holds: Vec<Holding>,
}

/// One relation's buffers in a page.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Holding {
    pub relation: Relation,
    /// False for those that are next to be evicted.
    pub in_use: bool,
    /// The sum of their [claims](crate::placement::claim) on it.
    pub claim: u32,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Crowded {
    /// CPUs that long queries wanted.
    pub long_queries: f64,
    /// `None` where no name tells them from the short ones.
    pub apart: Option<Apart>,
    /// Whether the operator's policy has a `classes` list. The command that asks fills it in.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_classes: bool,
}

/// A session of each kind, and the name by which they differ.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Apart {
    pub key: String,
    pub long: Identity,
    pub short: Identity,
}

impl Topic {
    /// Whether the answer could change a forecast.
    pub fn matters_for(self, cluster: &Cluster) -> bool {
        match self {
            // There is a census only while pages that are in use could move.
            Self::Pages => !cluster.census.is_empty(),
            Self::Queries => {
                cluster.demand() >= TUNABLES.crowding.cpus * cluster.bounds.cpus.len() as f64
            }
        }
    }
}

impl Crowded {
    pub fn find(looks: &[Look], cpus: usize) -> Option<Self> {
        let found = crowding::find(looks, cpus)?;
        let (first, last) = looks.first().zip(looks.last())?;
        let clients = || last.iter().filter(|(_, it)| it.kind == Kind::Client);
        let apart = found.class.and_then(|Suggestion { key, name }| {
            let is_long = |it: &Session| name_of(key, &it.identity).is_some_and(|it| it.1 == name);
            let has_turned = |pid, it: &Session| {
                first.get(pid).is_none_or(|earlier| earlier.statement_start != it.statement_start)
            };
            let (_, long) = clients().find(|(_, it)| is_long(it))?;
            let (_, short) = clients().find(|(pid, it)| !is_long(it) && has_turned(*pid, it))?;
            let (long, short) = (long.identity.clone(), short.identity.clone());
            Some(Apart { key: key.into(), long, short })
        });
        Some(Self { long_queries: found.long_queries, apart, has_classes: false })
    }

    /// Whether these give the long queries less weight than the short ones.
    pub fn is_relieved_by(&self, classes: &[Class]) -> bool {
        let weight = |identity| {
            let class = classes.iter().find(|it| it.matches(BackendKind::Client, identity));
            class.map_or(Weight::PLAIN, |class| class.weight)
        };
        self.apart.as_ref().is_some_and(|it| weight(&it.long) < weight(&it.short))
    }

    pub fn suggestion(&self) -> Option<Suggestion> {
        let Apart { key, long, .. } = self.apart.as_ref()?;
        name_of(key, long).map(|(key, name)| Suggestion { key, name: name.into() })
    }
}

fn name_of<'a>(key: &str, identity: &'a Identity) -> Option<(&'static str, &'a str)> {
    let Identity { database, role, application } = identity;
    let names = [("database", database), ("role", role), ("application", application)];
    let (key, name) = names.into_iter().find(|(known, _)| *known == key)?;
    Some((key, name.as_deref()?))
}
