//! Bringing a backend's private pages after it when it changes node.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

use numasteer_linux::Result;
use numasteer_linux::steering::maps::base_page_size;
use numasteer_linux::steering::nodes_of;
use numasteer_linux::steering::private_pages::{self, PageMap};
use numasteer_model::{NodeId, Pid};

use super::batch::Batch;

struct Job {
    pid: Pid,
    node: NodeId,
    map: PageMap,
    stretches: Box<dyn Iterator<Item = Range<u64>>>,
    queue: VecDeque<(u64, NodeId)>,
}

#[derive(Default)]
pub struct Heaps {
    waiting: BTreeMap<Pid, NodeId>,
    job: Option<Job>,
}

impl Heaps {
    pub fn follow(&mut self, pid: Pid, node: NodeId) {
        self.job.take_if(|job| job.pid == pid);
        self.waiting.insert(pid, node);
    }

    pub fn retain(&mut self, keep: impl Fn(Pid) -> bool) {
        self.job.take_if(|job| !keep(job.pid));
        self.waiting.retain(|&pid, _| keep(pid));
    }

    /// Whether any of the backends that `pick` accepts has pages to bring.
    pub fn has_work(&self, pick: impl Fn(Pid) -> bool) -> bool {
        self.job.iter().map(|job| job.pid).chain(self.waiting.keys().copied()).any(pick)
    }

    /// Those that `first` accepts go before the rest. A backend that ends meanwhile is dropped.
    pub fn work(&mut self, batch: &mut Batch, first: impl Fn(Pid) -> bool) {
        while batch.has_time() {
            if self.job.is_none() {
                let next = self.waiting.keys().copied().max_by_key(|&pid| first(pid));
                let Some((pid, node)) = next.and_then(|pid| self.waiting.remove_entry(&pid)) else {
                    return;
                };
                self.job = Job::new(pid, node).ok();
            }
            self.job.take_if(|job| !job.step(batch).unwrap_or(false));
        }
    }
}

impl Job {
    fn new(pid: Pid, node: NodeId) -> Result<Self> {
        let stretches = Box::new(private_pages::stretches(pid)?);
        Ok(Self { pid, node, map: PageMap::open(pid)?, stretches, queue: VecDeque::new() })
    }

    /// Returns whether there is more to do. Small stretches are gathered first, because each call
    /// to move pages has a fixed cost.
    fn step(&mut self, batch: &mut Batch) -> Result<bool> {
        const WORTH_A_CALL: usize = 256;
        if self.queue.len() < WORTH_A_CALL
            && let Some(stretch) = self.stretches.next()
        {
            let pages = self.map.own_pages(&stretch)?;
            let nodes = if pages.is_empty() { Vec::new() } else { nodes_of(self.pid, &pages)? };
            let astray =
                pages.into_iter().zip(nodes).filter(|(_, on)| on.is_some_and(|on| on != self.node));
            self.queue.extend(astray.map(|(address, _)| (address, self.node)));
            return Ok(true);
        }
        let more = !self.queue.is_empty();
        batch.run(&mut self.queue, base_page_size(), |moves| {
            private_pages::migrate(self.pid, moves)
        })?;
        Ok(more)
    }
}
