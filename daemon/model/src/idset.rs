//! Sets of CPUs and nodes, written as the kernel writes them: `0-3,8`.

use std::collections::BTreeSet;
use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::ids::{CpuId, NodeId};

/// Far above any kernel's `NR_CPUS`; keeps `0-4000000000` from filling memory.
const HIGHEST_ID: u32 = 65_535;

pub type CpuSet = IdSet<CpuId>;
pub type NodeSet = IdSet<NodeId>;

pub trait Id: Copy + Ord {}
impl Id for CpuId {}
impl Id for NodeId {}

/// An id that the kernel writes as a number.
pub trait Numbered: Id + From<u32> + Into<u32> {}
impl Numbered for CpuId {}
impl Numbered for NodeId {}

/// An ordered set of ids. In JSON it is an array of numbers.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct IdSet<T: Id>(BTreeSet<T>);

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum IdSetError {
    #[error("{0:?} is not a number or a range such as 0-3")]
    Malformed(String),
    #[error("the range {0:?} runs backwards")]
    Backwards(String),
    #[error("{0:?} is above the highest possible id, {HIGHEST_ID}")]
    TooHigh(String),
}

impl<T: Id> IdSet<T> {
    pub fn new() -> Self {
        Self(BTreeSet::new())
    }

    pub fn single(id: T) -> Self {
        Self(BTreeSet::from([id]))
    }

    pub fn iter(&self) -> impl DoubleEndedIterator<Item = T> + Clone + '_ {
        self.0.iter().copied()
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn contains(&self, id: T) -> bool {
        self.0.contains(&id)
    }

    pub fn insert(&mut self, id: T) -> bool {
        self.0.insert(id)
    }

    pub fn first(&self) -> Option<T> {
        self.0.first().copied()
    }

    pub fn last(&self) -> Option<T> {
        self.0.last().copied()
    }

    pub fn is_subset(&self, other: &Self) -> bool {
        self.0.is_subset(&other.0)
    }

    pub fn union(&self, other: &Self) -> Self {
        Self(&self.0 | &other.0)
    }

    pub fn intersection(&self, other: &Self) -> Self {
        Self(&self.0 & &other.0)
    }

    pub fn difference(&self, other: &Self) -> Self {
        Self(&self.0 - &other.0)
    }
}

impl CpuSet {
    /// Reads a mask such as `00000003,ffffffff`, whose words hold 32 CPUs each.
    pub fn from_mask(text: &str) -> Result<Self, IdSetError> {
        let text = text.trim_matches(|c: char| c.is_whitespace() || c == '\0');
        let mut cpus = Self::new();
        for (word, first) in text.rsplit(',').zip((0..=HIGHEST_ID).step_by(32)) {
            let bits =
                u32::from_str_radix(word, 16).map_err(|_| IdSetError::Malformed(word.into()))?;
            cpus.0.extend((0..32).filter(|bit| bits >> bit & 1 == 1).map(|bit| CpuId(first + bit)));
        }
        Ok(cpus)
    }
}

impl<T: Id> Default for IdSet<T> {
    fn default() -> Self {
        Self::new()
    }
}

impl<T: Id> FromIterator<T> for IdSet<T> {
    fn from_iter<I: IntoIterator<Item = T>>(ids: I) -> Self {
        Self(ids.into_iter().collect())
    }
}

impl<T: Numbered> FromStr for IdSet<T> {
    type Err = IdSetError;

    fn from_str(text: &str) -> Result<Self, IdSetError> {
        // Some kernels end a list with a NUL after the newline.
        let text = text.trim_matches(|c: char| c.is_whitespace() || c == '\0');
        let mut ids = BTreeSet::new();
        if text.is_empty() {
            return Ok(Self(ids));
        }
        let mut ranges = Vec::new();
        for part in text.split(',').map(str::trim) {
            let number = |digits: &str| match digits.trim().parse::<u32>() {
                Ok(id) if id <= HIGHEST_ID => Ok(id),
                Ok(_) => Err(IdSetError::TooHigh(part.into())),
                Err(_) => Err(IdSetError::Malformed(part.into())),
            };
            let (low, high) = part.split_once('-').unwrap_or((part, part));
            let (low, high) = (number(low)?, number(high)?);
            if low > high {
                return Err(IdSetError::Backwards(part.into()));
            }
            ranges.push((low, high));
        }
        // Each id is visited once, however many ranges repeat it.
        ranges.sort_unstable();
        let mut next = 0;
        for (low, high) in ranges {
            ids.extend((low.max(next)..=high).map(T::from));
            next = next.max(high + 1);
        }
        Ok(Self(ids))
    }
}

impl<T: Numbered> fmt::Display for IdSet<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut runs: Vec<(u32, u32)> = Vec::new();
        for id in self.iter().map(Into::into) {
            match runs.last_mut() {
                Some((_, high)) if *high + 1 == id => *high = id,
                _ => runs.push((id, id)),
            }
        }
        let run = |&(low, high): &(u32, u32)| {
            if low == high { low.to_string() } else { format!("{low}-{high}") }
        };
        f.pad(&runs.iter().map(run).collect::<Vec<_>>().join(","))
    }
}
