//! Reads the host, and tunes it as a policy says.

mod apply;
pub mod disks;
pub mod evidence;
pub mod facts;
mod files;
mod host;
pub mod hugetlb_limit;
mod hwloc;
mod journal;
pub mod latency;
mod mounts;
mod names;
pub mod policy_files;
mod pool;
mod probe;
pub mod rivals;
mod rollback;
pub mod snapshot;
mod survey;
pub mod topology;
pub mod tuned;

pub use host::Host;
pub use rollback::PoolUser;

use numasteer_model::policy::PolicyError;

use crate::root;
pub use crate::root::Root;

/// Tells a bad policy (exit status 2) from any other failure.
#[derive(Debug, thiserror::Error)]
pub enum TuningError {
    #[error(transparent)]
    BadPolicy(#[from] PolicyError),
    /// The host cannot take the policy now; nothing was changed.
    #[error("refused, and nothing was changed: {0}")]
    Refused(String),
    /// A write failed; the message says whether the earlier ones were undone.
    #[error("{0}")]
    Failed(String),
    #[error(transparent)]
    System(#[from] crate::Error),
}

impl TuningError {
    pub fn is_bad_policy(&self) -> bool {
        matches!(self, Self::BadPolicy(_))
    }
}
