//! The `pools` and `placement` sections: where workers run and where their memory lives.

use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde::de::{Error, MapAccess, SeqAccess};
use serde::{Deserialize, Serialize};

use crate::policy::Selection;
use crate::policy::key::{Key, Layer, PolicySection, Section, Spelling};
use crate::policy::spelling::Parsed;
use crate::policy::values::{Count, Keyword};
use crate::poolers::keys::{Pooler, PoolerPolicy};
use crate::{Bytes, CpuSet, NodeId, NodeSet, Rate};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct PoolsPolicy {
    #[serde(skip)]
    pub by: PoolsBy,
    pub nodes: Selection<NodeSet>,
    pub cpus: Selection<CpuSet>,
    /// Cores on each node kept out of the pools.
    pub reserve: u32,
    pub assign: Assign,
    /// The first rule that matches a backend decides its node.
    pub rules: Vec<Rule>,
    pub pooler: Option<PoolerPolicy>,
    /// The programs on this host that may be held beside their backends.
    #[serde(skip)]
    pub clients: Vec<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PoolsBy {
    #[default]
    Node,
    /// One pool for each last-level cache.
    Cache,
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

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PlacementPolicy {
    pub strategy: Strategy,
    pub nodes: Selection<NodeSet>,
    pub move_budget: Rate,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub steer_packets: bool,
}

impl Default for PlacementPolicy {
    fn default() -> Self {
        Self {
            strategy: Strategy::default(),
            nodes: Selection::All,
            move_budget: Rate(Bytes::mib(200)),
            steer_packets: false,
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

#[derive(Clone, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct PoolsKeys {
    /// One pool for each node, or for each last-level cache.
    by: Key<PoolsBy>,
    /// The nodes that get a pool; `all` is every usable node that has CPUs.
    nodes: Key<Selection<NodeSet>>,
    /// `all`, or a CPU list; a pool is its node's share of it.
    cpus: Key<Selection<CpuSet>>,
    /// Cores on each node kept out of the pools.
    reserve: Key<Count<0, 65_535>>,
    /// How backends that no rule matches are grouped; `auto` goes by what they touch.
    assign: Key<Assign>,
    /// The first rule that matches a backend decides its node.
    rules: Key<Rules>,
    /// One PgBouncer for each node; `off` for none.
    pooler: Key<Pooler>,
    /// Programs on this host, by process name, that are held on the CPUs of their backends.
    clients: Key<Vec<String>>,
}

#[derive(Clone, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct PlacementKeys {
    /// How the shared segment is placed; `off` only observes.
    strategy: Key<Strategy>,
    /// The nodes that may hold the segment; `all` leaves out GPU and CXL memory.
    nodes: Key<Selection<NodeSet>>,
    /// The most memory moved in a second, such as 200MB/s. Unstated, it grows with the segment.
    move_budget: Key<Rate>,
    /// Whether RFS, XPS and the queues' interrupts may be set while backends are held.
    steer_packets: Key<bool>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
struct RuleKeys {
    /// Matches backends of this database.
    database: Key<String>,
    /// Matches backends logged in as this role.
    role: Key<String>,
    /// Matches backends with this application_name.
    application: Key<String>,
    /// The pool that they go to.
    node: Key<NodeId>,
}

impl PolicySection for PoolsPolicy {
    type Keys = Section<PoolsKeys>;

    fn merge(&mut self, keys: Key<Self::Keys>, _: Layer) -> crate::policy::Result<()> {
        let keys = keys.keys().unwrap_or_default();
        keys.by.merge(&mut self.by);
        keys.clients.merge(&mut self.clients);
        keys.nodes.merge(&mut self.nodes);
        keys.cpus.merge(&mut self.cpus);
        keys.reserve.merge(&mut self.reserve);
        keys.assign.merge(&mut self.assign);
        keys.rules.merge(&mut self.rules);
        keys.pooler.merge_into(&mut self.pooler);
        Ok(())
    }
}

impl PolicySection for PlacementPolicy {
    type Keys = Section<PlacementKeys>;

    fn merge(&mut self, keys: Key<Self::Keys>, _: Layer) -> crate::policy::Result<()> {
        let keys = keys.keys().unwrap_or_default();
        keys.strategy.merge(&mut self.strategy);
        keys.steer_packets.merge(&mut self.steer_packets);
        keys.nodes.merge(&mut self.nodes);
        keys.move_budget.merge_or(&mut self.move_budget, PlacementPolicy::default().move_budget);
        Ok(())
    }
}

impl Spelling for Rate {
    fn scalar(text: &str) -> Parsed<Self> {
        match text.parse::<Self>() {
            Ok(rate) if rate.0 >= Bytes::kib(4) => Ok(rate),
            Ok(_) => Err(format!(
                "`{text}` is less than a page a second; give a unit, or use `strategy: off`"
            )),
            Err(_) => Err(format!("`{text}` is not a rate such as 200MB/s")),
        }
    }
}

impl Spelling for Rule {
    fn map<'a, A: MapAccess<'a>>(entries: A) -> Result<Self, A::Error> {
        let Section::<RuleKeys>(keys) = Section::map(entries)?;
        let (database, role, application) =
            (keys.database.given(), keys.role.given(), keys.application.given());
        if database.is_none() && role.is_none() && application.is_none() {
            return Err(Error::custom("a rule needs a `database`, a `role` or an `application`"));
        }
        let node = keys.node.given().ok_or_else(|| Error::custom("a rule needs a `node`"))?;
        Ok(Self { database, role, application, node })
    }

    fn schema(generator: &mut SchemaGenerator) -> Schema {
        Section::<RuleKeys>::schema(generator)
    }
}

/// Unlike another list, one with its items commented out leaves the earlier rules in force.
#[derive(Clone)]
struct Rules(Vec<Rule>);

impl From<Rules> for Vec<Rule> {
    fn from(rules: Rules) -> Self {
        rules.0
    }
}

impl Spelling for Rules {
    fn list<'a, A: SeqAccess<'a>>(items: A) -> Result<Self, A::Error> {
        Vec::list(items).map(Self)
    }

    fn map<'a, A: MapAccess<'a>>(entries: A) -> Result<Self, A::Error> {
        Vec::map(entries).map(Self)
    }

    fn blank() -> Parsed<Key<Self>> {
        Ok(Key::Absent)
    }

    fn schema(generator: &mut SchemaGenerator) -> Schema {
        schemars::json_schema!({"type": ["array", "null"], "items": Rule::schema(generator)})
    }
}

impl Keyword for Assign {}
impl Keyword for PoolsBy {}
impl Keyword for Strategy {}
