//! What the operator asks for, and how it is read from YAML.

mod classes;
mod clusters;
mod conditions;
mod draft;
mod drops;
mod engine;
pub(crate) mod error;
mod facts;
mod history;
mod host;
mod huge_pages;
mod kernel_settings;
pub(crate) mod key;
mod metrics;
mod neighbours;
mod schema;
mod sections;
mod server_settings;
pub mod shipped;
pub(crate) mod spelling;
mod standbys;
mod steering;
mod weights;
pub(crate) mod yaml;

pub use clusters::MOST_CLUSTERS;
pub use draft::{Document, Draft};
pub use engine::{EngineMode, EnginePolicy};
pub(crate) use error::Result;
pub use error::{Location, Origins, PolicyError, nearest};
pub use facts::Facts;
pub use history::HistoryPolicy;
pub use host::{Drift, HostPolicy, HugePages, HugePool};
pub use metrics::MetricsPolicy;
pub use schema::json_schema;
pub use sections::{ClusterPolicy, Policy};
pub use server_settings::may_hold_a_secret;
pub(crate) use spelling::switch_word;
pub use steering::{
    Assign, PlacementPolicy, PoolerPolicy, PoolsBy, PoolsPolicy, Rule, Selection, Strategy,
};
pub use weights::Weights;
pub use yaml::LARGEST_FILE;
