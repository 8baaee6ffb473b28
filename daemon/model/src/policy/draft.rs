//! Folds files, conditional sections and overrides into one policy.

use std::rc::Rc;

use super::error::{Location, Origins};
use super::fields::{Reading, field, keys, unknown_key};
use super::read::{SECTIONS, conditions};
use super::values::switch;
use super::yaml::{self, Entry, Node, Value};
use super::{Facts, HugePages, Policy, PolicyError, Result};
use crate::Bytes;

const MOST_CONDITIONS: usize = 64;
/// Sections whose own keys may hold dots.
const OPEN_MAPS: [&str; 3] = ["host.sysctl.", "host.sysfs.", "engine.settings."];

/// One policy file, parsed.
pub struct Document(Node);

/// A policy in the making: each thing laid on it wins over what came before.
pub struct Draft<'a> {
    facts: &'a Facts,
    policy: Policy,
}

impl Document {
    /// `name` is what errors call the file.
    pub fn parse(name: &str, text: &str) -> Result<Self> {
        let document = Self(yaml::parse(name, text, true)?);
        match document.get("version")? {
            Some(version) if version.number::<u8>(1, 1).is_err() => {
                Err(version.at.error("this numasteer reads policies of `version: 1` only"))
            }
            _ => Ok(document),
        }
    }

    /// Whether the file holds nothing but comments.
    pub fn is_empty(&self) -> bool {
        self.0.is_nothing()
    }

    /// The policies that this one builds on, in order.
    pub fn extends(&self) -> Result<Vec<(String, Location)>> {
        let parents = self.get("extends")?.map_or(&[][..], Node::items);
        parents.iter().map(|parent| Ok((parent.name()?, parent.at.clone()))).collect()
    }

    fn get(&self, key: &str) -> Result<Option<&Node>> {
        Ok(self.0.entries()?.iter().find(|entry| &*entry.key == key).map(|entry| &entry.node))
    }
}

impl<'a> Draft<'a> {
    pub fn new(facts: &'a Facts) -> Self {
        Self { facts, policy: Policy::default() }
    }

    /// Lays a file's own sections, then those of its `when` that hold. What it `extends` is
    /// the caller's to lay first.
    pub fn lay(&mut self, document: &Document) -> Result<()> {
        self.sections(&document.0, "", &["version", "extends", "when"])?;
        let Some(when) = document.get("when")? else { return Ok(()) };
        if when.items().len() > MOST_CONDITIONS {
            return Err(when.at.error(format!("at most {MOST_CONDITIONS} conditional sections")));
        }
        when.items().iter().try_for_each(|section| self.conditional(section))
    }

    /// Lays one override: a dotted key and a YAML value.
    pub fn set(&mut self, key: &str, value: &str) -> Result<()> {
        let mut node = yaml::parse(&format!("override {key}"), value, false)?;
        if matches!(node.value, Value::Empty) {
            return Err(node.at.error("a value is missing"));
        }
        let open = OPEN_MAPS.iter().find_map(|map| Some((map, key.strip_prefix(map)?)));
        let path: Vec<&str> = match open {
            Some((map, name)) => map.split_terminator('.').chain([name]).collect(),
            None => key.splitn(4, '.').collect(),
        };
        for key in path.into_iter().rev() {
            let at = node.at.clone();
            let entry = Entry { key: key.into(), key_at: at.clone(), node };
            node = Node { value: Value::Map(Rc::new([entry])), at };
        }
        self.sections(&node, "override", &[])
    }

    /// Checks what no single key can show.
    pub fn finish(mut self) -> Result<Policy> {
        self.reconcile_huge_pages()?;
        let Policy { host, origins, .. } = &self.policy;
        match host
            .settings
            .iter()
            .find_map(|(target, wanted)| Some((target, target.objection(wanted)?)))
        {
            Some((target, why)) => Err(origins.error(&target.to_string(), why)),
            None => Ok(self.policy),
        }
    }

    fn sections(&mut self, node: &Node, path: &str, other_keys: &[&'static str]) -> Result<()> {
        let mut origins = std::mem::take(&mut self.policy.origins);
        let mut reading = Reading { facts: self.facts, origins: &mut origins };
        for entry in node.entries()? {
            let holds_anchors = path.is_empty() && entry.key.starts_with("x-");
            if let Some(section) = field(SECTIONS, entry) {
                (section.read)(&mut self.policy, &entry.node, &mut reading)?;
            } else if !other_keys.contains(&&*entry.key) && !holds_anchors {
                let known = keys(SECTIONS).chain(other_keys.iter().copied());
                return Err(unknown_key(path, entry, known));
            }
        }
        self.policy.origins = origins;
        Ok(())
    }

    fn conditional(&mut self, section: &Node) -> Result<()> {
        let test = section.entries()?.iter().find(|entry| &*entry.key == "if");
        let test = test.filter(|test| !test.node.is_nothing());
        let test = test.ok_or_else(|| section.at.error("a section under `when` needs an `if`"))?;
        let mut holds = true;
        let mut reading = Reading { facts: self.facts, origins: &mut Origins::default() };
        reading.section("if", conditions::FIELDS, &mut holds, &test.node)?;
        // A section for other hosts is read all the same, so that its typos show on every host.
        let mut discarded = Draft::new(self.facts);
        if holds { self } else { &mut discarded }.sections(section, "when", &["if"])
    }

    fn reconcile_huge_pages(&mut self) -> Result<()> {
        let Policy { host, engine, origins, .. } = &mut self.policy;
        let Some(hugepages) = &mut host.hugepages else { return Ok(()) };
        let contradiction = |name: &str, value: &str| -> PolicyError {
            let why = format!("`{name}: {value}` contradicts `host.hugepages`, which sets it");
            origins.error(&format!("engine.settings.{name}"), why)
        };
        let wanted = *hugepages != HugePages::Off;
        if let Some(value) = engine.settings.get("huge_pages").filter(|v| switch(v) != Some(wanted))
        {
            return Err(contradiction("huge_pages", value));
        }
        if let (HugePages::Pool(pool), Some(value)) =
            (hugepages, engine.settings.get("huge_page_size"))
        {
            // PostgreSQL reads a bare number as kilobytes, and 0 as the default size.
            let size = value.parse::<u32>().map(|kb| Bytes::kib(kb.into())).or(value.parse()).ok();
            let size = size.filter(|size| *size != Bytes::ZERO);
            if pool.page_size.is_some() && pool.page_size != size {
                return Err(contradiction("huge_page_size", value));
            }
            pool.page_size = size;
        }
        Ok(())
    }
}
