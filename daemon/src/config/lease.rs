//! A policy in force on a lease. Nothing of it is saved, so no later daemon knows of it.

use std::time::Instant;

use numasteer_model::trial::Side;

use super::loading::CheckedPolicy;

pub struct Trial {
    pub lease: u64,
    pub candidates: [CheckedPolicy; 2],
    pub is_benchmark: bool,
    pub side: Option<Side>,
    pub until: Instant,
}

impl Trial {
    pub fn in_force(&self) -> Option<&CheckedPolicy> {
        Some(&self.candidates[self.side? as usize])
    }
}
