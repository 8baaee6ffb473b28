//! The `engine` section: which PostgreSQL, and who runs it.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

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
