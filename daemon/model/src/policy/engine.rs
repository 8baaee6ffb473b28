//! The `engine` section: which PostgreSQL, and who runs it.

use std::collections::BTreeMap;
use std::path::PathBuf;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::key::{AnyKeys, Key, Layer, PolicySection, Section, Spelling};
use super::server_settings;
use super::spelling::Parsed;
use super::values::Keyword;
use crate::ClusterName;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct EnginePolicy {
    pub mode: EngineMode,
    /// The cluster. `launch` without one creates a private cluster under the state directory.
    pub data_dir: Option<PathBuf>,
    /// The directory of PostgreSQL's programs; by default the cluster's version, or the newest.
    pub bin_dir: Option<PathBuf>,
    /// The system user that runs the server; by default the cluster's owner, or `postgres`.
    pub user: Option<String>,
    /// The role for numasteer's own queries; by default the system user's name.
    pub sql_user: Option<String>,
    pub port: Option<u16>,
    pub socket_dir: Option<PathBuf>,
    /// Passed to the server as text; its own files are never edited. Names are lower case.
    pub settings: BTreeMap<String, String>,
    /// Databases loaded into the buffers at launch, one after another.
    pub prewarm: Vec<String>,
    /// The cluster of which this one is a standby.
    pub standby_of: Option<ClusterName>,
}

impl EnginePolicy {
    /// Says so if it has keys that only a launch would put into effect.
    pub fn idle_keys(&self) -> Option<String> {
        let keys = [
            ("engine.settings", self.settings.is_empty()),
            ("engine.prewarm", self.prewarm.is_empty()),
        ];
        let set: Vec<&str> = keys.iter().filter(|(_, unset)| !unset).map(|(key, _)| *key).collect();
        (self.mode != EngineMode::Launch && !set.is_empty())
            .then(|| format!("only a server that numasteer launches gets {}", set.join(" and ")))
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum EngineMode {
    Launch,
    Attach,
    #[default]
    None,
}

#[derive(Clone, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct EngineKeys {
    /// Launch PostgreSQL, attach to one that another manager runs, or neither.
    mode: Key<EngineMode>,
    /// The cluster. Launching without one creates a private cluster in the state directory.
    data_dir: Key<PathBuf>,
    /// The directory of PostgreSQL's programs; by default the cluster's version, or the newest.
    bin_dir: Key<PathBuf>,
    /// The system user that runs the server; by default the cluster's owner, or postgres.
    user: Key<String>,
    /// The role for numasteer's own queries; by default the system user's name.
    sql_user: Key<String>,
    /// The server's port.
    port: Key<u16>,
    /// The directory of the server's Unix socket.
    socket_dir: Key<PathBuf>,
    /// Passed to a launched server; its own files are never edited.
    #[serde(rename = "settings")]
    _settings: Key<Section<AnyKeys>>,
    /// Databases loaded into the buffers at launch, one after another.
    prewarm: Key<Vec<String>>,
    /// Makes this cluster a streaming standby of the named one, on another node, for reads.
    standby_of: Key<ClusterName>,
}

impl PolicySection for EnginePolicy {
    type Keys = Section<EngineKeys>;

    fn merge(&mut self, keys: Key<Self::Keys>, layer: Layer) -> super::Result<()> {
        let keys = keys.keys().unwrap_or_default();
        keys.standby_of.merge(&mut self.standby_of);
        keys.mode.merge(&mut self.mode);
        keys.data_dir.merge(&mut self.data_dir);
        keys.bin_dir.merge(&mut self.bin_dir);
        keys.user.merge(&mut self.user);
        keys.sql_user.merge(&mut self.sql_user);
        keys.port.merge(&mut self.port);
        keys.socket_dir.merge(&mut self.socket_dir);
        keys.prewarm.merge(&mut self.prewarm);
        server_settings::merge(&mut self.settings, layer)
    }
}

impl Spelling for ClusterName {
    fn scalar(text: &str) -> Parsed<Self> {
        text.parse()
    }
}

impl Keyword for EngineMode {}
