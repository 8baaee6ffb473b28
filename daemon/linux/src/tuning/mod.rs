//! Reads the host and the policy files, under any root.

pub mod disks;
pub mod facts;
pub mod hugetlb_limit;
mod hwloc;
mod mounts;
pub mod names;
pub mod policy_files;
pub mod pool;
pub mod topology;

use numasteer_model::policy::PolicyError;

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
