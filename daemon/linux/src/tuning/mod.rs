//! Reads the host, and tunes it as a policy says.

mod facts;
mod hwloc;
mod names;
pub mod policy_files;
mod root;
pub mod topology;

pub use root::Root;

use numasteer_model::policy::PolicyError;

/// Tells a bad policy (exit status 2) from any other failure.
#[derive(Debug, thiserror::Error)]
pub enum TuningError {
    #[error(transparent)]
    BadPolicy(#[from] PolicyError),
    #[error(transparent)]
    System(#[from] crate::Error),
}

impl TuningError {
    pub fn is_bad_policy(&self) -> bool {
        matches!(self, Self::BadPolicy(_))
    }
}
