//! What the operator asks for, and how it is read from YAML.

pub(crate) mod clusters;
pub(crate) mod conditions;
mod draft;
mod drops;
mod engine;
pub(crate) mod error;
mod facts;
mod history;
pub(crate) mod key;
mod metrics;
mod schema;
pub(crate) mod sections;
mod selection;
mod server_settings;
pub mod shipped;
pub(crate) mod spelling;
mod weights;
pub(crate) mod yaml;

pub use crate::host::keys::{Drift, HostPolicy, HugePages, HugePool};
pub use crate::placement::keys::{Assign, PlacementPolicy, PoolsBy, PoolsPolicy, Rule, Strategy};
pub use crate::poolers::keys::PoolerPolicy;
pub use clusters::MOST_CLUSTERS;
pub use draft::{Document, Draft};
pub use engine::{EngineMode, EnginePolicy};
pub(crate) use error::Result;
pub use error::{Location, Origins, PolicyError, nearest};
pub use facts::Facts;
pub use history::HistoryPolicy;
pub use metrics::MetricsPolicy;
pub use schema::json_schema;
pub use sections::{ClusterPolicy, Policy};
pub use selection::Selection;
pub use server_settings::may_hold_a_secret;
pub(crate) use spelling::switch_word;
pub use weights::Weights;
pub use yaml::LARGEST_FILE;
