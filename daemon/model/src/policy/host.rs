//! The `host` section: kernel settings and the huge page pool.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::Selection;
use crate::host::{Target, Wanted};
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

    /// Whether planning depends on the engine's segment or its data directory.
    pub fn depends_on_engine(&self) -> bool {
        let tunes_disks = self.settings.keys().any(|target| matches!(target, Target::Disk(_)));
        self.huge_pool().is_some() || (tunes_disks && self.disks.is_none())
    }
}
