//! The `clusters` section: several servers under one policy, each with the top level as its defaults.

use std::collections::BTreeMap;

use schemars::{Schema, SchemaGenerator, json_schema};
use serde::de::{Error, MapAccess, SeqAccess};

use super::error::Location;
use super::key::{Key, Section, Spelling};
use super::sections::ClusterKeys;
use super::spelling::{Parsed, is_word};
use super::yaml::Node;
use super::{ClusterPolicy, EngineMode, Facts, PlacementPolicy, Policy, Result};
use crate::ClusterName;
use crate::host::server_settings;
use crate::standby::keys;

const MOVE_BUDGET: &str = "placement.move_budget";
pub const MOST_CLUSTERS: usize = 256;
const FORMS: &str = "`clusters` is `all`, or has a `NAME:` entry for each cluster";

pub(crate) enum ClustersKey {
    All,
    Named(Vec<(String, Key<Section<ClusterKeys>>)>),
}

/// What the files have said so far. It is merged last, since later files may change the defaults.
#[derive(Clone, Default)]
pub(crate) struct ClusterLayers {
    all: Option<Location>,
    named: Vec<(ClusterName, Vec<(ClusterKeys, Node)>)>,
}

impl From<ClusterPolicy> for Policy {
    fn from(policy: ClusterPolicy) -> Self {
        let named = vec![(ClusterName::default(), policy.clone())];
        Self { defaults: policy, named, ..Self::default() }
    }
}

impl ClusterPolicy {
    /// A budget that nobody has stated grows with the segment.
    pub fn states_move_budget(&self) -> bool {
        self.origins.has(MOVE_BUDGET)
            || self.placement.move_budget != PlacementPolicy::default().move_budget
    }
}

impl Policy {
    /// One cluster's policy, or without a name the top level's and every cluster's.
    pub(crate) fn each_mut(&mut self, only: Option<&ClusterName>) -> Vec<&mut ClusterPolicy> {
        let Some(only) = only else {
            let named = self.named.iter_mut().map(|(_, policy)| policy);
            return named.chain(&mut self.others).chain([&mut self.defaults]).collect();
        };
        Vec::from_iter(self.entry(only))
    }

    /// A cluster's own policy. One that `clusters: all` covers is given an entry first.
    pub fn entry(&mut self, cluster: &ClusterName) -> Option<&mut ClusterPolicy> {
        if self.named.iter().all(|(name, _)| name != cluster) {
            self.named.push((cluster.clone(), self.others.clone()?));
        }
        self.named.iter_mut().find(|(name, _)| name == cluster).map(|(_, policy)| policy)
    }

    /// Each that some cluster may run under.
    pub fn each(&self) -> impl Iterator<Item = &ClusterPolicy> {
        self.named.iter().map(|(_, policy)| policy).chain(&self.others)
    }

    /// The clusters that have their own value for the dotted `key`, so that the default is lost on them.
    pub fn overruling<'a>(&'a self, key: &'a str) -> impl Iterator<Item = &'a ClusterName> {
        let place = move |policy: &ClusterPolicy| policy.origins.error(key, "").at;
        let own =
            self.named.iter().filter(move |(_, policy)| place(policy) != place(&self.defaults));
        own.map(|(name, _)| name)
    }
}

impl ClusterLayers {
    pub fn add(&mut self, key: Key<ClustersKey>, node: &Node, facts: &Facts) -> Result<()> {
        let entries = match key {
            Key::Absent => Vec::new(),
            Key::Null => {
                *self = Self::default();
                Vec::new()
            }
            Key::Given(ClustersKey::All) => {
                self.all = Some(node.at.clone());
                return Ok(());
            }
            Key::Given(ClustersKey::Named(entries)) => entries,
        };
        for ((_, keys), entry) in entries.into_iter().zip(node.entries()?) {
            let name: ClusterName = entry.key.parse().map_err(|why| entry.key_at.error(why))?;
            if matches!(keys, Key::Null) {
                self.named.retain(|(known, _)| *known != name);
                continue;
            }
            let keys = keys.keys().unwrap_or_default();
            // Its mistakes show now, in a section for other hosts too.
            let mut alone = ClusterPolicy::default();
            keys.clone().merge(&mut alone, &entry.node, facts)?;
            if alone.origins.has(MOVE_BUDGET) {
                let why = "one move budget serves all clusters; give it at the top level";
                return Err(alone.origins.error(MOVE_BUDGET, why));
            }
            let layer = (keys, entry.node.clone());
            match self.named.iter().position(|(known, _)| *known == name) {
                Some(at) => self.named[at].1.push(layer),
                None if self.named.len() < MOST_CLUSTERS => self.named.push((name, vec![layer])),
                None => {
                    return Err(entry.key_at.error(format!("at most {MOST_CLUSTERS} clusters")));
                }
            }
        }
        Ok(())
    }

    /// Gives `policy`, which has only its top level so far, its clusters.
    pub fn finish(self, policy: Policy, facts: &Facts) -> Result<Policy> {
        let (top, mut defaults) = (policy.defaults.clone(), policy.defaults.clone());
        server_settings::agree_with_settings(&mut defaults)?;
        keys::check_top_level(&top)?;
        if self.all.is_none() && self.named.is_empty() {
            let named = vec![(ClusterName::default(), defaults.clone())];
            return Ok(Policy { defaults, named, ..policy });
        }
        let others = self.all.map(|at| for_any_cluster(&defaults, &at)).transpose()?;
        let mut named = Vec::new();
        for (name, layers) in self.named {
            let mut policy = top.clone();
            for (keys, node) in layers {
                keys.merge(&mut policy, &node, facts)?;
            }
            if !policy.origins.has("engine.mode") {
                let is_standby = policy.engine.standby_of.is_some();
                policy.engine.mode =
                    if is_standby { EngineMode::Launch } else { EngineMode::Attach };
            }
            server_settings::agree_with_settings(&mut policy)?;
            named.push((name, policy));
        }
        check_apart(&named, facts)?;
        let policies = Policy { defaults, named, others, has_clusters: true, ..policy };
        keys::check(&policies).map(|()| policies)
    }
}

fn for_any_cluster(defaults: &ClusterPolicy, all: &Location) -> Result<ClusterPolicy> {
    let ClusterPolicy { engine, pools, origins, .. } = defaults;
    let of_one_cluster = [
        ("engine.mode", origins.has("engine.mode") && engine.mode != EngineMode::Attach),
        ("engine.data_dir", engine.data_dir.is_some()),
        ("pools.pooler", pools.pooler.is_some()),
    ];
    if let Some((key, _)) = of_one_cluster.into_iter().find(|(_, is_set)| *is_set) {
        let why = format!(
            "`clusters: all` ({all}) attaches to every cluster, and this `{key}` cannot hold for \
             each of them; give it under one cluster's name"
        );
        return Err(origins.error(key, why));
    }
    let mut policy = defaults.clone();
    policy.engine.mode = EngineMode::Attach;
    Ok(policy)
}

/// No two may have one data directory, or poolers on the same ports.
fn check_apart(named: &[(ClusterName, ClusterPolicy)], facts: &Facts) -> Result<()> {
    let (mut dirs, mut ports) = (BTreeMap::new(), BTreeMap::new());
    for (name, policy) in named.iter().filter(|(_, it)| it.engine.mode != EngineMode::None) {
        if let Some(other) = policy.engine.data_dir.as_ref().and_then(|dir| dirs.insert(dir, name))
        {
            let why = format!("the clusters `{other}` and `{name}` have the same data_dir");
            return Err(policy.origins.error("engine.data_dir", why));
        }
        let first = policy.pools.pooler.iter().map(|pooler| usize::from(pooler.port));
        for port in first.flat_map(|first| first..first + facts.nodes.max(1)) {
            if let Some(other) = ports.insert(port, name) {
                let why = format!(
                    "the poolers of `{other}` and `{name}` would both take port {port}; each \
                     cluster needs one port for each node"
                );
                return Err(policy.origins.error("pools.pooler", why));
            }
        }
    }
    Ok(())
}

impl Spelling for ClustersKey {
    fn scalar(text: &str) -> Parsed<Self> {
        if is_word(text, "all") { Ok(Self::All) } else { Err(format!("{FORMS}, not `{text}`")) }
    }

    fn list<'a, A: SeqAccess<'a>>(_: A) -> std::result::Result<Self, A::Error> {
        Err(Error::custom(format!("{FORMS}, not a list")))
    }

    fn map<'a, A: MapAccess<'a>>(mut entries: A) -> std::result::Result<Self, A::Error> {
        let entries = std::iter::from_fn(|| entries.next_entry().transpose());
        entries.collect::<std::result::Result<_, _>>().map(Self::Named)
    }

    fn blank() -> Parsed<Key<Self>> {
        Ok(Key::Absent)
    }

    fn schema(generator: &mut SchemaGenerator) -> Schema {
        json_schema!({
            "type": ["object", "string", "null"],
            "examples": ["all"],
            "additionalProperties": Section::<ClusterKeys>::schema(generator),
        })
    }
}
