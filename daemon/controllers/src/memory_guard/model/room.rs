//! How much memory is left before the kernel kills a process.

use std::fmt;

use crate::{Bytes, NodeSet};

/// What can run out of memory.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Scope {
    Host,
    /// One that has a limit, by its path, as in /proc/PID/cgroup.
    Cgroup(String),
    /// Those to which a server is bound.
    Nodes(NodeSet),
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Room {
    /// The scope's memory, without swap.
    pub total: Bytes,
    /// What is free, and page cache that can be dropped.
    pub memory: Bytes,
    /// The free swap that the server may use.
    pub swap: Bytes,
}

impl Room {
    pub fn left(&self) -> Bytes {
        self.memory + self.swap
    }
}

/// Completes "80 MB are left ...".
impl fmt::Display for Scope {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Host => write!(f, "on the host"),
            Self::Cgroup(path) => write!(f, "under the limit of the cgroup {path}"),
            Self::Nodes(nodes) if nodes.len() == 1 => write!(f, "on node {nodes}"),
            Self::Nodes(nodes) => write!(f, "on nodes {nodes}"),
        }
    }
}
