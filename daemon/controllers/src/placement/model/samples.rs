//! What is seen of backends, and of the memory that they touch.

use std::ops::{Add, AddAssign};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::ids::Oid;
use crate::{NodeId, Pid};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Backend {
    pub pid: Pid,
    pub identity: Identity,
    /// For a parallel worker, the backend that it works for.
    pub leader: Option<Pid>,
    /// The node of the pooler that it serves.
    pub pooler: Option<NodeId>,
    /// Where it ran when it was first seen, and so where its heap is likely to be.
    pub born_on: Option<NodeId>,
    pub load: Load,
}

/// All unknown without SQL access.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Identity {
    pub database: Option<Arc<str>>,
    pub role: Option<Arc<str>>,
    pub application: Option<Arc<str>>,
}

/// In CPUs' worth of time.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Load {
    pub running: f64,
    pub waiting: f64,
}

/// One sample: a backend on one node, at work on memory of another or the same.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Touch {
    pub pid: Pid,
    pub cpu_node: NodeId,
    pub memory_node: NodeId,
    pub target: Target,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Target {
    Data(Subject),
    /// A structure that every backend shares, by its place among the segment's named regions.
    Shared(Option<usize>),
}

/// What is given a home.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Subject {
    Relation(Relation),
    /// A numbered part of the segment, where buffers cannot be told apart.
    Range(u32),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Relation {
    /// Zero for the catalogs that all databases share.
    pub database: Oid,
    pub file: Oid,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Buffer {
    pub relation: Relation,
    /// False once the server has marked it as next to be evicted.
    pub in_use: bool,
}

impl Target {
    /// Users' objects are numbered from 16384 up.
    pub fn is_catalog(self) -> bool {
        matches!(self, Self::Data(Subject::Relation(relation)) if relation.file < Oid(16_384))
    }
}

impl Subject {
    pub fn database(self) -> Option<Oid> {
        match self {
            Self::Relation(relation) => Some(relation.database),
            Self::Range(_) => None,
        }
    }
}

impl Load {
    /// The CPUs that it would use if it never had to wait.
    pub fn demand(self) -> f64 {
        self.running + self.waiting
    }
}

impl Add for Load {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self { running: self.running + other.running, waiting: self.waiting + other.waiting }
    }
}

impl AddAssign for Load {
    fn add_assign(&mut self, other: Self) {
        *self = *self + other;
    }
}

impl std::iter::Sum for Load {
    fn sum<I: Iterator<Item = Self>>(loads: I) -> Self {
        loads.fold(Self::default(), Add::add)
    }
}
