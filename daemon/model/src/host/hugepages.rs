//! Sizes the huge page pool of each node.
//!
//! The named nodes share the pool equally. While pages are in use only the total counts,
//! because a page that moves to another node takes its place in the pool along.

use std::collections::BTreeMap;

use super::journal::{PageCounts, PoolEntry};
use super::report::{Effect, PoolSummary, Row};
use crate::layout::{Layout, check_memory_nodes};
use crate::policy::{EngineMode, HugePool, Policy, PolicyError, Selection};
use crate::status::EngineNeeds;
use crate::topology::Topology;
use crate::{Bytes, NodeId, NodeSet};

const KEY: &str = "host.hugepages";
pub const WHY: &str =
    "Huge pages spare each backend its own page tables for the segment, and are never swapped.";

/// The kernel's pools, by page size.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Pools {
    pub default_page_size: Option<Bytes>,
    pub by_size: BTreeMap<Bytes, Pool>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Pool {
    /// Without surplus pages, which leave the pool as soon as they are free.
    pub pages: PageCounts,
    pub free: PageCounts,
    pub surplus: u64,
    /// In use, or promised to a mapping.
    pub busy: u64,
}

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

#[derive(Clone, Debug, PartialEq)]
pub enum Sizing {
    Resize(Resize),
    /// The host has no such pool, or the engine's need is unknown.
    Skipped(Row),
}

pub struct Situation<'a> {
    pub policy: &'a Policy,
    pub topology: &'a Topology,
    pub layout: &'a Layout,
    pub pools: &'a Pools,
    pub needs: &'a EngineNeeds,
    pub journal: &'a [PoolEntry],
}

pub fn total(counts: &PageCounts) -> u64 {
    counts.values().sum()
}

pub fn key(page_size: Bytes) -> String {
    format!("hugepages[{page_size}]")
}

impl Pools {
    pub fn page_size_for(&self, request: &HugePool) -> Option<Bytes> {
        request.page_size.or(self.default_page_size)
    }

    pub fn bytes(&self) -> Bytes {
        self.by_size
            .iter()
            .map(|(size, pool)| times(*size, total(&pool.pages) + pool.surplus))
            .sum()
    }
}

impl Situation<'_> {
    pub fn size(&self, request: &HugePool) -> Result<Sizing, PolicyError> {
        let nodes = self.nodes(request)?;
        let size = request.size.or(self.needs.segment_bytes);
        self.check_fit(size.unwrap_or_default(), &nodes)?;
        let skipped = |effect, why: &str| {
            let wanted = request.size.map_or("auto".into(), |size| size.to_string());
            Ok(Sizing::Skipped(Row::new("hugepages", wanted, WHY).because(effect, why)))
        };
        let page_size = self.pools.page_size_for(request);
        let Some(page_size) = page_size.filter(|_| !self.pools.by_size.is_empty()) else {
            return skipped(Effect::Unsupported, "this kernel has no huge page pool for each node");
        };
        let pool = self.pools.by_size.get(&page_size).ok_or_else(|| {
            let sizes: Vec<String> = self.pools.by_size.keys().map(Bytes::to_string).collect();
            self.bad(format!("this host has no {page_size} pages, only {}", sizes.join(", ")))
        })?;
        if let Some(node) = nodes.iter().find(|node| !pool.pages.contains_key(node)) {
            return Err(self.bad(format!("node {node} has no pool of {page_size} pages")));
        }
        let Some(size) = size else {
            let reason = self.needs.reason.as_deref().unwrap_or("the policy names no engine");
            return skipped(
                Effect::Unsupported,
                &format!("the engine's need is unknown: {reason}"),
            );
        };
        let mut pages = size.0.div_ceil(page_size.0);
        match request.size {
            Some(_) => self.check_holds_segment(times(page_size, pages))?,
            None => pages += pool.busy.saturating_sub(self.held_by_engine(page_size)),
        }
        let share = pages.div_ceil(nodes.len() as u64);
        self.check_fit(times(page_size, share * nodes.len() as u64), &nodes)?;
        let ideal = self.ideal(request, page_size, pool, &nodes, pages);
        let mut resize = Resize::towards(page_size, pool, ideal);
        resize.restart = self.restart(&resize);
        Ok(Sizing::Resize(resize))
    }

    fn bad(&self, why: String) -> PolicyError {
        self.policy.origins.error(KEY, format!("{KEY}: {why}"))
    }

    fn nodes(&self, request: &HugePool) -> Result<NodeSet, PolicyError> {
        let Selection::Only(named) = &request.nodes else {
            return Ok(self.layout.memory_nodes.clone());
        };
        check_memory_nodes(self.policy, self.topology, "host.hugepages.nodes", named)?;
        Ok(named.clone())
    }

    fn check_fit(&self, size: Bytes, nodes: &NodeSet) -> Result<(), PolicyError> {
        let share = Bytes(size.0 / nodes.len() as u64);
        let mut nodes = nodes.iter().filter_map(|id| self.topology.node(id));
        nodes.find(|node| node.memory_bytes <= share).map_or(Ok(()), |node| {
            Err(self.bad(format!(
                "{} of huge pages puts {} on node {}, which has only {} of memory",
                size.human(),
                share.human(),
                node.id,
                node.memory_bytes.human()
            )))
        })
    }

    fn check_holds_segment(&self, size: Bytes) -> Result<(), PolicyError> {
        let is_ours = self.policy.engine.mode != EngineMode::None;
        let segment = self.needs.segment_bytes.filter(|segment| is_ours && *segment > size);
        segment.map_or(Ok(()), |segment| {
            Err(self.bad(format!(
                "{} cannot hold PostgreSQL's segment, which is {} with all that it keeps beside \
                 shared_buffers; `auto` gives the right size",
                size.human(),
                segment.human()
            )))
        })
    }

    fn held_by_engine(&self, page_size: Bytes) -> u64 {
        let running = self.needs.running.as_ref();
        let ours =
            running.filter(|segment| segment.huge_pages && segment.page_size_bytes == page_size);
        ours.map_or(0, |segment| segment.size_bytes.0.div_ceil(page_size.0))
    }

    /// `auto` never takes away pages that somebody else put in the pool.
    fn ideal(
        &self,
        request: &HugePool,
        page_size: Bytes,
        pool: &Pool,
        nodes: &NodeSet,
        pages: u64,
    ) -> PageCounts {
        let entry = self.journal.iter().find(|entry| entry.page_size == page_size);
        let ours = entry.filter(|entry| entry.accounts_for(total(&pool.pages)));
        let theirs = ours.map_or(&pool.pages, |entry| &entry.original);
        let had = |node: NodeId| theirs.get(&node).copied().unwrap_or(0);
        let is_enough = nodes.iter().map(had).sum::<u64>() >= pages;
        let share = pages.div_ceil(nodes.len() as u64);
        let ideal = |node: NodeId| match request.size {
            _ if !nodes.contains(node) => had(node),
            Some(_) => share,
            None if is_enough => had(node),
            None => share.max(had(node)),
        };
        pool.pages.keys().map(|node| (*node, ideal(*node))).collect()
    }

    fn restart(&self, resize: &Resize) -> Option<String> {
        let running = self.needs.running.as_ref()?;
        let (page_size, held) = (resize.page_size, self.held_by_engine(resize.page_size));
        let needed = self.needs.segment_bytes.map_or(held, |size| size.0.div_ceil(page_size.0));
        let idle = times(page_size, total(&resize.wanted).saturating_sub(held)).human();
        let segment = running.size_bytes.human();
        if held == 0 {
            Some(format!(
                "PostgreSQL runs on {} pages, and takes these at its next restart; until then \
                 {idle} lies unused beside its {segment} segment",
                running.page_size_bytes
            ))
        } else {
            (needed > held).then(|| {
                format!(
                    "PostgreSQL's segment grows from {segment} at its next restart; until then \
                     {idle} of the pool lies unused"
                )
            })
        }
    }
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

fn times(page_size: Bytes, pages: u64) -> Bytes {
    Bytes(page_size.0.saturating_mul(pages))
}
