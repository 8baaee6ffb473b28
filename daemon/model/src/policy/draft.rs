//! Folds files, conditional sections and overrides into one policy.

use std::rc::Rc;

use super::clusters::{ClusterLayers, ClustersKey};
use super::conditions::Condition;
use super::error::Location;
use super::key::{self, Key, Spelling};
use super::sections::TopKeys;
use super::spelling::{MISSING, number};
use super::yaml::{self, Entry, Node, Value};
use super::{Facts, Policy, Result};
use crate::ClusterName;
use crate::classes::keys::WeightOverride;

const MOST_CONDITIONS: usize = 64;
/// Sections whose own keys may hold dots.
const OPEN_MAPS: [&str; 3] = ["host.sysctl.", "host.sysfs.", "engine.settings."];

pub(crate) type Sections = TopKeys<Key<ClustersKey>>;

/// One policy file, parsed.
pub struct Document(Node);

/// A policy in the making: each thing merged on it wins over what came before.
#[derive(Clone)]
pub struct Draft<'a> {
    facts: &'a Facts,
    policy: Policy,
    clusters: ClusterLayers,
    weight_overrides: Vec<WeightOverride>,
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
            weight_overrides: Vec::new(),
        }
    }

    /// Merges a file's own sections, then those of its `when` that hold. What it `extends` is
    /// the caller's to merge first.
    pub fn merge(&mut self, document: &Document) -> Result<()> {
        self.sections(&document.0, "", &["version", "extends", "when"])?;
        let Some(when) = document.0.get("when") else { return Ok(()) };
        if when.items().len() > MOST_CONDITIONS {
            return Err(when.at.error(format!("at most {MOST_CONDITIONS} conditional sections")));
        }
        when.items().iter().try_for_each(|section| self.conditional(section))
    }

    /// Merges one override: a dotted key and a YAML value.
    pub fn set(&mut self, key: &str, value: &str) -> Result<()> {
        let mut node = yaml::parse(&format!("override {key}"), value, false)?;
        if matches!(node.value, Value::Empty) {
            return Err(node.at.error(MISSING));
        }
        if let Some(weight_override) = WeightOverride::of(key, &node)? {
            self.weight_overrides.push(weight_override);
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
    pub fn finish(self) -> Result<Policy> {
        let top = &self.policy.defaults;
        for (target, wanted) in &top.host.settings {
            if let Some(why) = target.objection(wanted) {
                return Err(top.origins.error(&target.to_string(), why));
            }
        }
        let mut policy = self.clusters.finish(self.policy, self.facts)?;
        self.weight_overrides.into_iter().try_for_each(|it| it.merge(&mut policy))?;
        Ok(policy)
    }

    fn sections(&mut self, node: &Node, name: &str, other_keys: &[&str]) -> Result<()> {
        let sections: Sections = key::read(node, name, other_keys)?;
        let clusters = sections.merge(&mut self.policy, node, self.facts)?;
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
