//! What the operator asks for, and how it is read from YAML.

mod classes;
mod clusters;
mod conditions;
mod draft;
mod drops;
mod engine;
mod error;
mod history;
mod host;
mod kernel_settings;
mod key;
mod metrics;
mod neighbours;
mod schema;
mod server_settings;
pub mod shipped;
mod spelling;
mod standbys;
mod steering;
mod yaml;

use std::collections::BTreeMap;

pub use clusters::{MOST_CLUSTERS, Policies};
pub use draft::{Document, Draft};
pub use engine::{EngineMode, EnginePolicy};
pub use error::{Location, Origins, PolicyError, nearest};
pub use history::HistoryPolicy;
pub use host::{Drift, HostPolicy, HugePages, HugePool};
pub use metrics::MetricsPolicy;
pub use schema::json_schema;
pub use server_settings::may_hold_a_secret;
pub(crate) use spelling::switch_word;
pub use steering::{
    Assign, PlacementPolicy, PoolerPolicy, PoolsBy, PoolsPolicy, Rule, Selection, Strategy,
};
pub use yaml::LARGEST_FILE;

use crate::Bytes;
use crate::classes::Class;

const MOVE_BUDGET: &str = "placement.move_budget";

type Result<T> = std::result::Result<T, PolicyError>;

/// A whole, valid policy, with `extends`, drop-ins and conditions already folded in.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Policy {
    pub host: HostPolicy,
    pub engine: EnginePolicy,
    pub pools: PoolsPolicy,
    pub placement: PlacementPolicy,
    pub classes: Vec<Class>,
    pub metrics: MetricsPolicy,
    pub origins: Origins,
}

/// What conditions and shares of memory are judged against.
#[derive(Clone, Debug, Default, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct Facts {
    /// Nodes that have CPUs.
    pub nodes: usize,
    pub memory: Bytes,
    /// As `uname -m` prints it.
    pub arch: Option<String>,
    pub is_virtual: bool,
}

impl Policy {
    /// A budget that nobody has stated grows with the segment.
    pub fn states_move_budget(&self) -> bool {
        self.origins.has(MOVE_BUDGET)
            || self.placement.move_budget != PlacementPolicy::default().move_budget
    }

    /// What a launched server is given: `engine.settings`, and what `host.hugepages` implies.
    pub fn server_settings(&self) -> BTreeMap<String, String> {
        let mut settings = self.engine.settings.clone();
        if let Some(hugepages) = &self.host.hugepages {
            let wanted = if *hugepages == HugePages::Off { "off" } else { "on" };
            settings.insert("huge_pages".into(), wanted.into());
        }
        if let Some(size) = self.host.huge_pool().and_then(|pool| pool.page_size) {
            settings.insert("huge_page_size".into(), size.to_string());
        }
        settings
    }
}
