//! `memory.guard`.

use serde::{Deserialize, Serialize};

use crate::policy::values::Keyword;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum GuardMode {
    Off,
    /// It ends nothing, and records whom it would have ended.
    #[default]
    Report,
    On,
}

impl Keyword for GuardMode {}
