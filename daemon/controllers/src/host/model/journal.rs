//! The undo journal: what each setting was before numasteer first changed it.
//!
//! It is stored before a write, with the entries marked `pending`, and again once the kernel
//! has confirmed the new values. So after a crash at any point it names every original.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::value;
use crate::{Bytes, NodeId};

pub const VERSION: u32 = 1;

/// Pages of one size, by node.
pub type PageCounts = BTreeMap<NodeId, u64>;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Journal {
    /// A reboot resets every setting, so a journal from another boot says nothing.
    pub boot_id: Option<String>,
    /// In the order in which they were first changed.
    pub settings: Vec<Entry>,
    pub pools: Vec<PoolEntry>,
    /// The files of interrupts that the kernel would not move.
    pub immovable: BTreeSet<String>,
}

/// The write that brings a setting to some state. For a pair such as `dirty_bytes` and
/// `dirty_ratio`, `path` is the one in force.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct State {
    pub path: String,
    pub value: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Entry {
    pub key: String,
    /// The name of the policy's setting, of which `key` may be one file among many.
    pub target: String,
    pub original: State,
    pub written: State,
    /// Whether a write may have begun and was never confirmed.
    pub pending: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PoolEntry {
    pub page_size: Bytes,
    pub original: PageCounts,
    /// Over all nodes: the counts of single nodes follow pages that move.
    pub written_total: u64,
    pub pending: bool,
}

impl State {
    pub fn is(&self, other: &Self) -> bool {
        self.path == other.path && value::same(&self.value, &other.value)
    }
}

impl Entry {
    /// Whether `found` is numasteer's doing, and so numasteer's to undo.
    pub fn accounts_for(&self, found: &State) -> bool {
        self.pending || self.written.is(found)
    }

    pub fn covers(&self, path: &str) -> bool {
        self.written.path == path || twin_file(&self.written.path).is_some_and(|twin| twin == path)
    }
}

impl PoolEntry {
    pub fn accounts_for(&self, total: u64) -> bool {
        self.pending || self.written_total == total
    }
}

impl Journal {
    pub fn is_empty(&self) -> bool {
        self.settings.is_empty() && self.pools.is_empty() && self.immovable.is_empty()
    }

    pub fn entry(&self, path: &str) -> Option<&Entry> {
        self.settings.iter().find(|entry| entry.covers(path))
    }

    pub fn pool(&self, page_size: Bytes) -> Option<&PoolEntry> {
        self.pools.iter().find(|pool| pool.page_size == page_size)
    }

    /// Adds or replaces an entry; the first original stays.
    pub fn record(&mut self, entry: Entry) {
        match self.settings.iter_mut().find(|known| known.covers(&entry.written.path)) {
            Some(known) => *known = Entry { original: known.original.clone(), ..entry },
            None => self.settings.push(entry),
        }
    }

    pub fn record_pool(&mut self, entry: PoolEntry) {
        match self.pools.iter_mut().find(|known| known.page_size == entry.page_size) {
            Some(known) => *known = PoolEntry { original: known.original.clone(), ..entry },
            None => self.pools.push(entry),
        }
    }

    pub fn forget(&mut self, path: &str) {
        self.settings.retain(|entry| !entry.covers(path));
    }

    pub fn forget_pool(&mut self, page_size: Bytes) {
        self.pools.retain(|pool| pool.page_size != page_size);
    }
}

/// The file that the kernel zeroes when this one is written.
pub fn twin_file(path: &str) -> Option<String> {
    super::sysctls::twin(path.strip_prefix("proc/sys/")?).map(|twin| format!("proc/sys/{twin}"))
}
