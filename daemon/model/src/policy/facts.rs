//! What conditions and shares of memory are judged against.

use serde::{Deserialize, Serialize};

use crate::Bytes;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Facts {
    /// Nodes that have CPUs.
    pub nodes: usize,
    pub memory: Bytes,
    /// As `uname -m` prints it.
    pub arch: Option<String>,
    pub is_virtual: bool,
}
