//! What `plan`, `apply`, `verify` and `rollback` say.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::Wanted;
use crate::layout::Layout;
use crate::policy::{Assign, ClusterPolicy, Strategy};
use crate::{Bytes, CpuSet, NodeId, NodeSet};

/// One key.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Row {
    pub key: String,
    /// The kernel's file, where this host has one.
    pub path: Option<String>,
    pub current: Option<String>,
    pub wanted: String,
    pub effect: Effect,
    pub why: String,
    /// Why it is unsupported, where it moved to, or what waits for a restart.
    pub note: Option<String>,
    /// Other programs and files that set it.
    pub owners: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Effect {
    Unchanged,
    Live,
    /// It is set at once, but PostgreSQL must restart to gain from it.
    NeedsRestart,
    /// This host lacks or forbids it.
    Unsupported,
    /// Its value cannot be read.
    Unknown,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Plan {
    /// What `apply` would write, in order.
    pub changes: Vec<Row>,
    pub unchanged: Vec<Row>,
    pub unsupported: Vec<Row>,
    /// What the daemon sets only while it steers packets.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub while_steering: Vec<Row>,
    pub hugepages: Option<PoolSummary>,
    pub pools: PoolsSummary,
    pub placement: PlacementSummary,
    pub warnings: Vec<String>,
    /// Why `apply` would change nothing and fail, as the host is now.
    pub refusals: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PoolSummary {
    pub page_size_bytes: Bytes,
    /// The pages on each node once applied.
    pub pages: BTreeMap<NodeId, u64>,
    pub total_bytes: Bytes,
    /// Why PostgreSQL must restart, and what it costs in memory until then.
    pub restart: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PoolsSummary {
    pub nodes: NodeSet,
    pub cpus: BTreeMap<NodeId, CpuSet>,
    /// The memory that each pool is nearest to.
    pub memory_node: BTreeMap<NodeId, NodeId>,
    pub assign: Assign,
    /// Why backends will not be pinned, if so.
    pub no_pinning: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PlacementSummary {
    pub strategy: Strategy,
    pub nodes: NodeSet,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ApplyReport {
    /// Written and read back; `current` is the value before.
    pub changed: Vec<Row>,
    pub unchanged: Vec<Row>,
    /// What this host lacks or forbids, each with its reason in `note`.
    pub skipped: Vec<Row>,
    pub notes: Vec<String>,
    /// What a drift check reads. It stays in the process that applied.
    #[serde(skip)]
    pub watched: Vec<Watch>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Watch {
    File {
        key: String,
        path: String,
        wanted: Wanted,
    },
    /// Only the total: the counts of single nodes follow pages that move.
    Pool {
        page_size: Bytes,
        pages: u64,
    },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Verification {
    /// Whether every key that this host has was read, and is as the policy says.
    pub ok: bool,
    pub rows: Vec<Checked>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Checked {
    pub key: String,
    pub current: Option<String>,
    pub wanted: String,
    pub verdict: Verdict,
    pub note: Option<String>,
    pub owners: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Ok,
    Differs,
    Unsupported,
    Unknown,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct RollbackReport {
    pub restored: Vec<Undone>,
    /// Changed by somebody else since, or gone.
    pub left_alone: Vec<Undone>,
    /// These stay in the journal for the next rollback, unless it has lost them.
    pub failed: Vec<Undone>,
    pub notes: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Undone {
    pub key: String,
    /// What the rollback found.
    pub found: Option<String>,
    pub original: String,
    pub note: Option<String>,
}

impl Row {
    pub fn new(key: impl Into<String>, wanted: impl ToString, why: &str) -> Self {
        Self {
            key: key.into(),
            path: None,
            current: None,
            wanted: wanted.to_string(),
            effect: Effect::Live,
            why: why.into(),
            note: None,
            owners: Vec::new(),
        }
    }

    pub fn because(self, effect: Effect, note: impl Into<String>) -> Self {
        Self { effect, note: Some(note.into()), ..self }
    }

    /// A setting that exists but that we may not write still differs.
    pub fn verdict(&self) -> Verdict {
        match (self.effect, &self.current) {
            (Effect::Unchanged, _) => Verdict::Ok,
            (Effect::Unknown, _) => Verdict::Unknown,
            (Effect::Unsupported, None) => Verdict::Unsupported,
            _ => Verdict::Differs,
        }
    }

    pub fn checked(self, verdict: Verdict) -> Checked {
        let Self { key, current, wanted, note, owners, .. } = self;
        Checked { key, current, wanted, verdict, note, owners }
    }
}

impl Plan {
    pub fn new(policy: &ClusterPolicy, layout: &Layout, rows: Vec<Row>) -> Self {
        let (unchanged, rest): (Vec<_>, _) =
            rows.into_iter().partition(|row| row.effect == Effect::Unchanged);
        let (unsupported, changes) =
            rest.into_iter().partition(|row| row.effect == Effect::Unsupported);
        let no_pinning = layout.no_pinning.iter().map(|why| format!("{why}; no pinning"));
        let pools = || layout.pools.iter();
        Self {
            changes,
            unchanged,
            unsupported,
            while_steering: Vec::new(),
            hugepages: None,
            pools: PoolsSummary {
                nodes: layout.pool_nodes(),
                cpus: pools().map(|pool| (pool.node, pool.cpus.clone())).collect(),
                memory_node: pools().map(|pool| (pool.node, pool.memory_node)).collect(),
                assign: policy.pools.assign,
                no_pinning: layout.no_pinning.clone(),
            },
            placement: PlacementSummary {
                strategy: policy.placement.strategy,
                nodes: layout.memory_nodes.clone(),
            },
            warnings: no_pinning.chain(policy.engine.idle_keys()).collect(),
            refusals: Vec::new(),
        }
    }
}

impl ApplyReport {
    /// Each skipped key with its reason.
    pub fn skipped_reasons(&self) -> Vec<String> {
        let reason =
            |row: &Row| format!("{}: {}", row.key, row.note.as_deref().unwrap_or("skipped"));
        self.skipped.iter().map(reason).collect()
    }
}

impl Verification {
    pub fn new(rows: Vec<Checked>) -> Self {
        let ok = rows.iter().all(|row| matches!(row.verdict, Verdict::Ok | Verdict::Unsupported));
        Self { ok, rows }
    }
}

impl Undone {
    const LOST: &str = "other settings";

    /// Stands for the entries that a damaged journal has lost.
    pub fn lost(remedy: String) -> Self {
        Self { key: Self::LOST.into(), found: None, original: "unknown".into(), note: Some(remedy) }
    }

    pub fn is_lost(&self) -> bool {
        self.key == Self::LOST
    }
}

impl RollbackReport {
    pub fn is_complete(&self) -> bool {
        self.failed.is_empty()
    }
}
