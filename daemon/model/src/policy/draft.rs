//! Folds files, conditional sections and overrides into one policy.

use std::rc::Rc;

use schemars::JsonSchema;
use serde::Deserialize;

use super::classes::Reweighing;
use super::clusters::{ClusterKeys, ClusterLayers, ClustersKey};
use super::conditions::Condition;
use super::engine::EngineKeys;
use super::error::Location;
use super::history::{History, HistoryPolicy};
use super::host::HostKeys;
use super::key::{self, Key, Section, Spelling};
use super::metrics::MetricsKeys;
use super::spelling::{MISSING, number};
use super::steering::{PlacementKeys, PoolsKeys};
use super::yaml::{self, Entry, Node, Value};
use super::{Facts, Policies, Policy, Result, kernel_settings, neighbours, server_settings};
use crate::ClusterName;
use crate::classes::{Class, Neighbour};

const MOST_CONDITIONS: usize = 64;
/// Sections whose own keys may hold dots.
const OPEN_MAPS: [&str; 3] = ["host.sysctl.", "host.sysfs.", "engine.settings."];

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Sections {
    /// Kernel settings. A key that is left out is a setting left alone.
    host: Key<Section<HostKeys>>,
    /// Which PostgreSQL, and who runs it.
    engine: Key<Section<EngineKeys>>,
    /// Where backends run: one pool of CPUs for each node.
    pools: Key<Section<PoolsKeys>>,
    /// Where the shared segment lives.
    placement: Key<Section<PlacementKeys>>,
    /// CPU weights for kinds of backend. The first match wins.
    classes: Key<Vec<Class>>,
    /// CPU weights and nodes for other systemd units.
    neighbours: Key<Vec<Neighbour>>,
    /// `off` only counts the classes' backends, and leaves the neighbours alone.
    weights: Key<bool>,
    /// `all` to attach to every cluster that runs, or each cluster's own sections by its name.
    clusters: Key<ClustersKey>,
    /// Prometheus metrics.
    metrics: Key<Section<MetricsKeys>>,
    /// The past that `status --at` and `report` read; `off` stores nothing.
    history: Key<History>,
}

/// One policy file, parsed.
pub struct Document(Node);

/// A policy in the making: each thing laid on it wins over what came before.
pub struct Draft<'a> {
    facts: &'a Facts,
    policy: Policy,
    clusters: ClusterLayers,
    neighbours: Vec<Neighbour>,
    weighs: bool,
    reweighings: Vec<Reweighing>,
    history: HistoryPolicy,
}

impl Document {
    /// `name` is what errors call the file.
    pub fn parse(name: &str, text: &str) -> Result<Self> {
        let node = yaml::parse(name, text, true)?;
        node.entries()?;
        match node.get("version") {
            Some(version) if version.value(|text| number::<u8>(text, 1, 1)).is_err() => {
                Err(version.at.error("this numasteer reads policies of `version: 1` only"))
            }
            _ => Ok(Self(node)),
        }
    }

    /// Whether the file holds nothing but comments.
    pub fn is_empty(&self) -> bool {
        self.0.is_nothing()
    }

    /// The policies that this one builds on, in order.
    pub fn extends(&self) -> Result<Vec<(String, Location)>> {
        let parents = self.0.get("extends").map_or(&[][..], Node::items);
        parents
            .iter()
            .map(|parent| Ok((parent.value(String::scalar)?, parent.at.clone())))
            .collect()
    }
}

impl<'a> Draft<'a> {
    pub fn new(facts: &'a Facts) -> Self {
        Self {
            facts,
            policy: Policy::default(),
            clusters: ClusterLayers::default(),
            neighbours: Vec::new(),
            weighs: true,
            reweighings: Vec::new(),
            history: HistoryPolicy::default(),
        }
    }

    /// Lays a file's own sections, then those of its `when` that hold. What it `extends` is
    /// the caller's to lay first.
    pub fn lay(&mut self, document: &Document) -> Result<()> {
        self.sections(&document.0, "", &["version", "extends", "when"])?;
        let Some(when) = document.0.get("when") else { return Ok(()) };
        if when.items().len() > MOST_CONDITIONS {
            return Err(when.at.error(format!("at most {MOST_CONDITIONS} conditional sections")));
        }
        when.items().iter().try_for_each(|section| self.conditional(section))
    }

    /// Lays one override: a dotted key and a YAML value.
    pub fn set(&mut self, key: &str, value: &str) -> Result<()> {
        let mut node = yaml::parse(&format!("override {key}"), value, false)?;
        if matches!(node.value, Value::Empty) {
            return Err(node.at.error(MISSING));
        }
        if let Some(reweighing) = Reweighing::of(key, &node)? {
            self.reweighings.push(reweighing);
            return Ok(());
        }
        for key in parts_of(key).into_iter().rev() {
            let at = node.at.clone();
            let entry = Entry { key: key.into(), key_at: at.clone(), node };
            node = Node { value: Value::Map(Rc::new([entry])), at };
        }
        self.sections(&node, "override", &[])
    }

    /// Checks what no single key can show.
    pub fn finish(self) -> Result<Policies> {
        let mut checked = self.policy.clone();
        server_settings::agree_on_huge_pages(&mut checked)?;
        for (target, wanted) in &checked.host.settings {
            if let Some(why) = target.objection(wanted) {
                return Err(checked.origins.error(&target.to_string(), why));
            }
        }
        let mut policies = self.clusters.finish(&self.policy, checked, self.facts)?;
        (policies.neighbours, policies.withholds_weights) = (self.neighbours, !self.weighs);
        self.reweighings.into_iter().try_for_each(|it| it.lay(&mut policies))?;
        policies.history = self.history;
        Ok(policies)
    }

    fn sections(&mut self, node: &Node, name: &str, other_keys: &[&str]) -> Result<()> {
        let Sections {
            host,
            engine,
            pools,
            placement,
            classes,
            neighbours,
            weights,
            clusters,
            metrics,
            history,
        } = key::read(node, name, other_keys)?;
        let Self { facts, policy, .. } = self;
        if let Some((keys, node)) = host.keys().zip(node.get("host")) {
            policy.origins.note_all("host", node);
            let laid = keys.lay(&mut policy.host, facts);
            laid.map_err(|why| policy.origins.error("host.hugepages", why))?;
            kernel_settings::lay(policy, node, facts)?;
        }
        ClusterKeys { engine, pools, placement, classes }.lay(policy, node, facts)?;
        neighbours.lay(&mut self.neighbours);
        if let Some(node) = node.get("neighbours") {
            neighbours::check(&self.neighbours, node, &mut policy.origins)?;
        }
        weights.lay_or(&mut self.weighs, true);
        metrics.keys().unwrap_or_default().lay(&mut policy.metrics);
        history.lay_on(&mut self.history);
        node.get("clusters").map_or(Ok(()), |node| self.clusters.add(clusters, node, self.facts))
    }

    fn conditional(&mut self, section: &Node) -> Result<()> {
        section.entries()?;
        let test = section.get("if").filter(|test| !test.is_nothing());
        let test = test.ok_or_else(|| section.at.error("a section under `when` needs an `if`"))?;
        let condition: Condition = key::read(test, "if", &[])?;
        let holds = condition.holds(self.facts).map_err(|why| test.at.error(why))?;
        // A section for other hosts is read all the same, so that its typos show on every host.
        let mut discarded = Draft::new(self.facts);
        if holds { self } else { &mut discarded }.sections(section, "when", &["if"])
    }
}

/// The name of a cluster, a sysctl or a server's setting may have dots of its own.
fn parts_of(key: &str) -> Vec<&str> {
    if let Some((cluster, rest)) = ClusterName::split_key(key) {
        let inside = rest.map(parts_in_section).unwrap_or_default();
        return ["clusters", cluster].into_iter().chain(inside).collect();
    }
    parts_in_section(key)
}

fn parts_in_section(key: &str) -> Vec<&str> {
    match OPEN_MAPS.iter().find_map(|map| Some((map, key.strip_prefix(map)?))) {
        Some((map, name)) => map.split_terminator('.').chain([name]).collect(),
        None => key.splitn(4, '.').collect(),
    }
}
