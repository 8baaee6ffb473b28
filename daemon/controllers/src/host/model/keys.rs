//! The `host` section: kernel settings and the huge page pool.

use std::collections::BTreeMap;

use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde::de::{MapAccess, SeqAccess};
use serde::{Deserialize, Serialize};

use super::kernel_keys;
use crate::host::{Target, Wanted};
use crate::policy::key::{AnyKeys, Key, Layer, PolicySection, Section, Spelling, or_scalar};
use crate::policy::spelling::{Parsed, is_word, switch};
use crate::policy::values::{Keyword, Size};
use crate::policy::{Facts, Selection, nearest, shipped};
use crate::{Bytes, NodeSet};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct HostPolicy {
    pub hugepages: Option<HugePages>,
    /// Named settings, `sysctl` and `sysfs` alike, by what they set.
    pub settings: BTreeMap<Target, Wanted>,
    /// The disks that get the disk settings; by default those under the data directory.
    pub disks: Option<Selection<Vec<String>>>,
    pub drift: Drift,
}

#[derive(Clone, Debug, PartialEq)]
pub enum HugePages {
    /// The engine uses none; the pool is left alone.
    Off,
    /// The kernel aligns new segments for transparent huge pages; the pool is left alone.
    Transparent,
    /// The engine must get them.
    Pool(HugePool),
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct HugePool {
    /// Over all nodes; by default as much as the engine needs.
    pub size: Option<Bytes>,
    /// By default the kernel's default size.
    pub page_size: Option<Bytes>,
    /// `All` follows the layout's memory nodes.
    pub nodes: Selection<NodeSet>,
}

/// What the daemon does about a setting that something else has changed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Drift {
    #[default]
    Report,
    Correct,
}

impl HostPolicy {
    pub fn huge_pool(&self) -> Option<&HugePool> {
        match &self.hugepages {
            Some(HugePages::Pool(pool)) => Some(pool),
            _ => None,
        }
    }

    /// What it says of a launched server's `huge_pages`: nothing, or whether that is on.
    pub fn server_uses_pool(&self) -> Option<bool> {
        match self.hugepages.as_ref()? {
            HugePages::Off => Some(false),
            HugePages::Transparent => None,
            HugePages::Pool(_) => Some(true),
        }
    }

    /// Whether planning depends on the engine's segment or its data directory.
    pub fn depends_on_engine(&self) -> bool {
        let tunes_disks = self.settings.keys().any(|target| matches!(target, Target::Disk(_)));
        self.huge_pool().is_some() || (tunes_disks && self.disks.is_none())
    }
}

/// Beside these it has a key for each row of the catalogue.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default)]
#[schemars(transform = kernel_keys::add_to_schema)]
pub(crate) struct HostKeys {
    /// `transparent` (no pool), `auto` (a pool of what the engine needs), a pool's size, or `off`.
    hugepages: Key<HugePagesKey>,
    /// Any sysctl, named as for sysctl(8).
    #[serde(rename = "sysctl")]
    _sysctl: Key<Section<AnyKeys>>,
    /// Files under /sys; `*` matches within one part of a path.
    #[serde(rename = "sysfs")]
    _sysfs: Key<Section<AnyKeys>>,
    /// The disks that get the disk settings: `data` (those under the data directory), `all`, or names.
    disks: Key<Option<Selection<Vec<String>>>>,
    /// Whether the daemon only reports a setting that something else changed, or corrects it.
    drift: Key<Drift>,
}

enum HugePagesKey {
    Off,
    Transparent,
    Sized(PoolSize),
    Keys(HugePoolKeys),
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
struct HugePoolKeys {
    /// `auto`, a size, or a share of memory; the total over all nodes.
    size: Key<PoolSize>,
    /// Such as 2MB or 1GB; by default the kernel's default huge page size.
    page_size: Key<Size>,
    /// The nodes that share the pool equally; `all` follows `placement.nodes`.
    nodes: Key<Selection<NodeSet>>,
}

/// `None` is `auto`.
struct PoolSize(Option<Size>);

impl PolicySection for HostPolicy {
    type Keys = Section<HostKeys>;

    fn merge(&mut self, keys: Key<Self::Keys>, layer: Layer) -> crate::policy::Result<()> {
        let Some(mut keys) = keys.keys() else { return Ok(()) };
        // A server may depend on the operator's pool, in whatever order the files are merged.
        if self.hugepages.is_some() && shipped::text(&layer.node.at.source.name).is_some() {
            keys.hugepages = Key::Absent;
        }
        keys.merge(self, layer.facts).map_err(|why| layer.origins.error("host.hugepages", why))?;
        let schema = HostKeys::json_schema(&mut SchemaGenerator::default());
        kernel_keys::merge(&mut self.settings, layer, &schema)
    }
}

impl HostKeys {
    fn merge(self, host: &mut HostPolicy, facts: &Facts) -> Parsed<()> {
        self.disks.merge(&mut host.disks);
        self.drift.merge(&mut host.drift);
        let bytes = |size: Option<Size>| size.map(|size| size.on(facts)).transpose();
        let mut pool = host.huge_pool().cloned().unwrap_or_default();
        host.hugepages = match self.hugepages {
            Key::Absent => return Ok(()),
            Key::Null => None,
            Key::Given(HugePagesKey::Off) => Some(HugePages::Off),
            Key::Given(HugePagesKey::Transparent) => Some(HugePages::Transparent),
            Key::Given(HugePagesKey::Sized(size)) => {
                Some(HugePages::Pool(HugePool { size: bytes(size.0)?, ..HugePool::default() }))
            }
            Key::Given(HugePagesKey::Keys(keys)) => {
                keys.size.try_map(|size| bytes(size.0))?.merge(&mut pool.size);
                keys.page_size.try_map(|size| size.on(facts))?.merge(&mut pool.page_size);
                keys.nodes.merge(&mut pool.nodes);
                Some(HugePages::Pool(pool))
            }
        };
        Ok(())
    }
}

impl Spelling for HugePagesKey {
    fn scalar(text: &str) -> Parsed<Self> {
        if switch(text) == Some(false) {
            Ok(Self::Off)
        } else if is_word(text, "transparent") {
            Ok(Self::Transparent)
        } else {
            let misspelt =
                || nearest(text, ["transparent"]).map(|it| format!("did you mean `{it}`?"));
            PoolSize::scalar(text).map(Self::Sized).map_err(|why| match misspelt() {
                Some(hint) => format!("{why}; {hint}"),
                None => why,
            })
        }
    }

    fn map<'a, A: MapAccess<'a>>(entries: A) -> Result<Self, A::Error> {
        Section::map(entries).map(|Section(keys)| Self::Keys(keys))
    }

    fn schema(generator: &mut SchemaGenerator) -> Schema {
        or_scalar(Section::<HugePoolKeys>::schema(generator))
    }
}

impl Spelling for PoolSize {
    fn scalar(text: &str) -> Parsed<Self> {
        match Size::scalar(text) {
            _ if is_word(text, "auto") || switch(text) == Some(true) => Ok(Self(None)),
            Ok(Size::Exactly(size)) if size < Bytes::mib(1) => Err(format!(
                "`{text}` is under 1MB; huge pages are given as a size such as 24GB, not as a count"
            )),
            Ok(size) => Ok(Self(Some(size))),
            Err(why) if text.ends_with('%') => Err(why),
            Err(_) => Err(format!("`{text}` is not auto, off or a size such as 24GB")),
        }
    }
}

struct Disk(String);

impl Spelling for Disk {
    fn scalar(text: &str) -> Parsed<Self> {
        let name = String::scalar(text)?.trim_start_matches("/dev/").to_owned();
        match name.contains('/') || name.starts_with('.') {
            true => Err(format!("`{name}` is not a name in /sys/block")),
            false => Ok(Self(name)),
        }
    }
}

/// `disks`, where `None` is `data`.
impl Spelling for Option<Selection<Vec<String>>> {
    fn scalar(text: &str) -> Parsed<Self> {
        Ok(match text {
            _ if is_word(text, "data") => None,
            _ if is_word(text, "all") => Some(Selection::All),
            _ => Some(Selection::Only(vec![Disk::scalar(text)?.0])),
        })
    }

    fn list<'a, A: SeqAccess<'a>>(items: A) -> Result<Self, A::Error> {
        Ok(Some(Selection::Only(Vec::list(items)?.into_iter().map(|Disk(name)| name).collect())))
    }

    fn blank() -> Parsed<Key<Self>> {
        Ok(Key::Null)
    }

    fn schema(generator: &mut SchemaGenerator) -> Schema {
        Vec::<Disk>::schema(generator)
    }
}

impl Keyword for Drift {}
