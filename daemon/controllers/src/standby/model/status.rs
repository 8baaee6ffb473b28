use serde::{Deserialize, Serialize};

use crate::{Bytes, ClusterName};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct StandbyStatus {
    pub of: ClusterName,
    /// Whether new connections through `reads` reach it, rather than the primary.
    pub takes_readers: bool,
    /// Why it takes none.
    pub reason: Option<String>,
    /// For how long it has lacked something that the primary had. Unknown unless it streams.
    pub lag_seconds: Option<f64>,
    /// The WAL that it has yet to replay.
    pub lag_bytes: Option<Bytes>,
    /// The libpq connection string for readers on its node.
    pub reads: Option<String>,
    /// Unlogged tables and sequences, which no standby can read: a few, as `database.schema.name`.
    pub unlogged: Vec<String>,
}
