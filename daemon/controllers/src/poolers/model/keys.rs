//! The key `pools.pooler`.

use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde::de::MapAccess;
use serde::{Deserialize, Serialize};

use crate::policy::key::{Key, Section, Spelling, or_scalar};
use crate::policy::spelling::Parsed;
use crate::policy::values::Count;

const PGBOUNCER_PORT: u16 = 6432;

/// One PgBouncer a node.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PoolerPolicy {
    /// The first node's port; each further node takes the next.
    pub port: u16,
    /// Server connections for each database and role in each pooler; by default sized by cores.
    pub pool_size: Option<u32>,
    pub max_clients: Option<u32>,
    /// Whether a backend goes to its next client without being reset.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub keep_session_state: bool,
}

impl Default for PoolerPolicy {
    fn default() -> Self {
        Self { port: PGBOUNCER_PORT, pool_size: None, max_clients: None, keep_session_state: false }
    }
}

#[derive(Clone, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
struct PoolerKeys {
    /// The first node's port, 6432 by default; each further node takes the next.
    port: Key<u16>,
    /// Server connections for each database and role in each pooler; by default sized by cores.
    pool_size: Key<Count<1, 1_000_000>>,
    /// Client connections that each pooler admits.
    max_clients: Key<Count<1, 1_000_000>>,
    /// Skips the reset after each transaction, so a role's clients see each other's session state.
    keep_session_state: Key<bool>,
}

/// `on`, `off`, or its keys.
#[derive(Clone)]
pub(crate) struct Pooler(Option<PoolerKeys>);

impl Spelling for Pooler {
    fn scalar(text: &str) -> Parsed<Self> {
        Ok(Self(bool::scalar(text)?.then(PoolerKeys::default)))
    }

    fn map<'a, A: MapAccess<'a>>(entries: A) -> Result<Self, A::Error> {
        Section::map(entries).map(|Section(keys)| Self(Some(keys)))
    }

    fn blank() -> Parsed<Key<Self>> {
        Ok(Key::Absent)
    }

    fn schema(generator: &mut SchemaGenerator) -> Schema {
        or_scalar(Section::<PoolerKeys>::schema(generator))
    }
}

impl Key<Pooler> {
    pub fn merge_into(self, policy: &mut Option<PoolerPolicy>) {
        match self {
            Key::Absent => {}
            Key::Null | Key::Given(Pooler(None)) => *policy = None,
            Key::Given(Pooler(Some(given))) => {
                let pooler = policy.get_or_insert_default();
                given.port.merge_or(&mut pooler.port, PGBOUNCER_PORT);
                given.pool_size.merge(&mut pooler.pool_size);
                given.max_clients.merge(&mut pooler.max_clients);
                given.keep_session_state.merge(&mut pooler.keep_session_state);
            }
        }
    }
}
