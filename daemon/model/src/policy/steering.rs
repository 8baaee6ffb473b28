//! The `pools` and `placement` sections: where workers run and where their memory lives.

use serde::{Deserialize, Serialize};

use crate::{Bytes, CpuSet, NodeId, NodeSet, Rate};

/// `all`, or a list.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum Selection<T> {
    #[default]
    All,
    Only(T),
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct PoolsPolicy {
    pub nodes: Selection<NodeSet>,
    pub cpus: Selection<CpuSet>,
    /// Cores on each node kept out of the pools.
    pub reserve: u32,
    pub assign: Assign,
    /// The first rule that matches a backend decides its node.
    pub rules: Vec<Rule>,
    pub pooler: Option<PoolerPolicy>,
}

/// How backends that no rule matches are grouped.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Assign {
    /// By the relations that a backend touches.
    #[default]
    Auto,
    Spread,
    Database,
    Role,
    Application,
}

/// Sends the backends that match every given name to one node.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Rule {
    pub database: Option<String>,
    pub role: Option<String>,
    pub application: Option<String>,
    pub node: NodeId,
}

/// One PgBouncer a node.
#[derive(Clone, Debug, PartialEq)]
pub struct PoolerPolicy {
    /// The first node's port; each further node takes the next.
    pub port: u16,
    /// Server connections for each database and role in each pooler; by default sized by cores.
    pub pool_size: Option<u32>,
    pub max_clients: Option<u32>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct PlacementPolicy {
    pub strategy: Strategy,
    pub nodes: Selection<NodeSet>,
    pub move_budget: Rate,
}

impl Default for PlacementPolicy {
    fn default() -> Self {
        Self {
            strategy: Strategy::default(),
            nodes: Selection::All,
            move_budget: Rate(Bytes::mib(200)),
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Strategy {
    #[default]
    Adaptive,
    Interleave,
    Confine,
    /// Observe only: no page moves, and no backend is pinned unless `pools` asks for it.
    Off,
}
