//! Bringing a backend's private pages after it when it changes node.

use std::collections::VecDeque;
use std::ops::Range;

use numasteer_linux::Result;
use numasteer_linux::steering::maps::base_page_size;
use numasteer_linux::steering::nodes_of;
use numasteer_linux::steering::private_pages::{self, PageMap};
use numasteer_model::{NodeId, Pid};

use super::batch::Batch;
use crate::placement::reconcile::moves::Moves;

struct Job {
    pid: Pid,
    node: NodeId,
    map: PageMap,
    stretches: Box<dyn Iterator<Item = Range<u64>>>,
    queue: VecDeque<(u64, NodeId)>,
}

#[derive(Default)]
pub struct Heaps(Option<Job>);

impl Heaps {
    /// A backend that ends meanwhile is dropped.
    pub fn work(&mut self, batch: &mut Batch, moves: &mut Moves) {
        while batch.has_time()
            && let Some((pid, node)) = moves.next_heap(self.0.as_ref().map(|job| job.pid))
        {
            let under_way = self.0.take().filter(|job| (job.pid, job.node) == (pid, node));
            self.0 = under_way.or_else(|| Job::new(pid, node).ok());
            self.0.take_if(|job| !job.step(batch).unwrap_or(false));
            if self.0.is_none() {
                moves.heap_is_done(pid);
            }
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
