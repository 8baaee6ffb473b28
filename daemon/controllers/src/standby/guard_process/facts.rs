//! What the guard's threads share.

use std::path::Path;
use std::time::Instant;

use anyhow::Context;
use numasteer_model::Bytes;
use numasteer_model::standby::Lsn;

use super::messages::Report;
use crate::standby::server::Copy;

/// What the guard's threads know.
#[derive(Clone)]
pub struct Facts {
    pub report: Report,
    pub asked_at: Instant,
    /// When the primary last answered, and why it has not since.
    pub followed_at: Instant,
    pub trouble: Option<String>,
    pub max_wal_size: Bytes,
    /// How far the copy has the WAL, and when a standby last said so.
    pub received: Lsn,
    pub heard_at: Option<Instant>,
    /// Since when it has been asking for a stream in vain.
    pub refused_since: Option<Instant>,
}

pub fn recorded_copy(state_dir: &Path) -> anyhow::Result<Copy> {
    Copy::last(state_dir)?.context("no standby is recorded")
}
