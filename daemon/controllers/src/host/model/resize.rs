//! One change to a huge page pool, and what it takes from each node.

use std::collections::BTreeMap;

use super::hugepages::{Pool, key, times, total};
use super::journal::PageCounts;
use super::report::{Effect, PoolSummary, Row};
use crate::{Bytes, NodeId};

/// A pool as it is, and as it should be.
#[derive(Clone, Debug, PartialEq)]
pub struct Resize {
    pub page_size: Bytes,
    pub current: PageCounts,
    pub wanted: PageCounts,
    /// Pages that exist already, and only have to join the pool.
    pub surplus: u64,
    pub restart: Option<String>,
}

impl Resize {
    /// As near to `ideal` as the pages in use allow.
    pub fn towards(page_size: Bytes, pool: &Pool, ideal: PageCounts) -> Self {
        let (now, goal) =
            (total(&pool.pages), total(&ideal).max(pool.busy.min(total(&pool.pages))));
        let mut left = now.abs_diff(goal);
        let nudge = |(node, count): (&NodeId, &u64)| {
            let ideal = ideal.get(node).copied().unwrap_or(*count);
            let free = pool.free.get(node).copied().unwrap_or(0);
            let room = if goal > now {
                ideal.saturating_sub(*count)
            } else {
                count.saturating_sub(ideal).min(free)
            };
            let change = room.min(left);
            left -= change;
            (*node, if goal > now { count + change } else { count - change })
        };
        let wanted = if pool.busy == 0 { ideal } else { pool.pages.iter().map(nudge).collect() };
        Self {
            page_size,
            current: pool.pages.clone(),
            wanted,
            surplus: pool.surplus,
            restart: None,
        }
    }

    pub fn is_change(&self) -> bool {
        self.current != self.wanted
    }

    /// The new memory that each node gives.
    pub fn growth(&self) -> BTreeMap<NodeId, Bytes> {
        let mut surplus = self.surplus;
        let mut growth = |now: u64, wanted: u64| {
            let adopted = wanted.saturating_sub(now).min(surplus);
            surplus -= adopted;
            times(self.page_size, wanted.saturating_sub(now) - adopted)
        };
        self.by_node().map(|(node, now, wanted)| (node, growth(now, wanted))).collect()
    }

    pub fn released(&self) -> Bytes {
        times(
            self.page_size,
            self.by_node().map(|(_, now, wanted)| now.saturating_sub(wanted)).sum(),
        )
    }

    /// One for each node that has pages or gets some.
    pub fn rows(&self, why: &str) -> Vec<Row> {
        let row = |(node, now, wanted): (NodeId, u64, u64)| Row {
            path: Some(format!(
                "/sys/devices/system/node/node{node}/hugepages/hugepages-{}kB/nr_hugepages",
                self.page_size.0 >> 10
            )),
            current: Some(now.to_string()),
            effect: match &self.restart {
                _ if now == wanted => Effect::Unchanged,
                Some(_) => Effect::NeedsRestart,
                None => Effect::Live,
            },
            ..Row::new(format!("{}.node{node}", key(self.page_size)), wanted, why)
        };
        self.by_node().filter(|(_, now, wanted)| now + wanted > 0).map(row).collect()
    }

    pub fn summary(&self) -> PoolSummary {
        PoolSummary {
            page_size_bytes: self.page_size,
            pages: self.wanted.clone(),
            total_bytes: times(self.page_size, total(&self.wanted)),
            restart: self.restart.clone(),
        }
    }

    fn by_node(&self) -> impl Iterator<Item = (NodeId, u64, u64)> {
        let now = |node| self.current.get(node).copied().unwrap_or(0);
        self.wanted.iter().map(move |(node, wanted)| (*node, now(node), *wanted))
    }
}
