//! Whether the host can spare the memory that a change takes, and how fast to take it.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::{Bytes, NodeId};

/// The share of the last ten seconds in which every task waited for memory, in percent.
const HIGHEST_PRESSURE: f64 = 25.0;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Memory {
    pub host: Room,
    pub nodes: BTreeMap<NodeId, Room>,
    pub swap: Bytes,
    pub committed: Option<Bytes>,
    /// In the huge page pools of every size.
    pub pooled: Bytes,
    pub pressure: Option<f64>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Room {
    pub total: Bytes,
    /// Free, or cache that the kernel can drop.
    pub available: Option<Bytes>,
}

/// The limit on promised memory when `vm.overcommit_memory` is 2.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum CommitRule {
    Percent(u64),
    Fixed(Bytes),
}

impl Memory {
    /// Why the pools must not grow by `growth` on each node while `released` comes back.
    pub fn starvation(&self, growth: &BTreeMap<NodeId, Bytes>, released: Bytes) -> Option<String> {
        let total = growth.values().copied().sum::<Bytes>().saturating_sub(released);
        if let Some(pressure) = self.pressure.filter(|p| *p >= HIGHEST_PRESSURE && total.0 > 0) {
            return Some(format!(
                "the host is short of memory (all tasks waited for it {pressure:.0}% of the last \
                 10 s), so the huge page pool will not grow now"
            ));
        }
        let host_margin = Bytes(self.host.total.0 / 20).max(Bytes::mib(128));
        self.host.shortage("the host", total, host_margin).or_else(|| {
            growth.iter().find_map(|(node, growth)| {
                let room = self.nodes.get(node)?;
                let margin = Bytes(room.total.0 / 50).max(Bytes::mib(32));
                room.shortage(&format!("node {node}"), *growth, margin)
            })
        })
    }

    /// Why `rule` must not hold with `pooled` in huge pages: every allocation would fail.
    pub fn overcommitment(&self, rule: CommitRule, pooled: Bytes) -> Option<String> {
        let (share, how) = match rule {
            CommitRule::Fixed(size) => (size, "vm.overcommit_kbytes".into()),
            CommitRule::Percent(ratio) => {
                let outside = self.host.total.saturating_sub(pooled);
                let how = format!("{ratio}% of the {} outside huge pages", outside.human());
                (Bytes(outside.0.saturating_mul(ratio) / 100), how)
            }
        };
        let limit = share + self.swap;
        let committed = self.committed.filter(|committed| *committed > limit)?;
        Some(format!(
            "with vm.overcommit_memory=2, CommitLimit would be {} ({how}, plus {} of swap), \
             under the {} that is committed now (Committed_AS); raise overcommit_ratio",
            limit.human(),
            self.swap.human(),
            committed.human()
        ))
    }
}

impl Room {
    fn shortage(&self, who: &str, growth: Bytes, margin: Bytes) -> Option<String> {
        let available = self.available.filter(|left| growth.0 > 0 && growth + margin > *left)?;
        Some(format!(
            "{} more in huge pages would starve {who}: {} of its {} is available, and {} must stay so",
            growth.human(),
            available.human(),
            self.total.human(),
            margin.human()
        ))
    }
}

/// Sizes the steps in which a pool grows. The kernel reclaims and compacts inside each step,
/// and other processes that need memory wait behind it.
#[derive(Debug)]
pub struct Pace {
    step: Bytes,
    strained_rests: u32,
}

impl Default for Pace {
    fn default() -> Self {
        Self { step: Self::LARGEST_STEP, strained_rests: 0 }
    }
}

impl Pace {
    const LARGEST_STEP: Bytes = Bytes::mib(128);
    const SLOW_STEP: Duration = Duration::from_millis(250);
    const SHORTEST_REST: Duration = Duration::from_millis(50);
    const MOST_STRAINED_RESTS: u32 = 6;

    pub fn pages(&self, page_size: Bytes) -> u64 {
        (self.step.0 / page_size.0).max(1)
    }

    /// How long to rest after a step, during which some task was `stalled` on memory.
    pub fn after_step(&mut self, took: Duration, stalled: Duration) -> Option<Duration> {
        let step = if took > Self::SLOW_STEP { self.step.0 / 2 } else { self.step.0 * 2 };
        self.step = Bytes(step).clamp(Bytes::mib(2), Self::LARGEST_STEP);
        (stalled > Self::SHORTEST_REST / 10).then(|| stalled.max(Self::SHORTEST_REST))
    }

    /// Stalls during a rest are not ours: the host itself is short.
    pub fn after_rest(&mut self, rested: Duration, stalled: Duration) -> AfterRest {
        if stalled <= rested / 10 {
            self.strained_rests = 0;
            return AfterRest::GoOn;
        }
        self.strained_rests += 1;
        self.step = Bytes(self.step.0 / 4);
        if self.strained_rests > Self::MOST_STRAINED_RESTS {
            return AfterRest::GiveUp;
        }
        AfterRest::Rest(Self::SHORTEST_REST * (1 << self.strained_rests))
    }
}

#[derive(Debug, PartialEq)]
pub enum AfterRest {
    GoOn,
    Rest(Duration),
    GiveUp,
}
