//! Looks at one chunk: whether it may be collapsed, on which node, and how hot it is.

use std::ops::Range;

use anyhow::Result;
use numasteer_linux::steering::transparent::Prober;
use numasteer_model::huge_pages::{Chunk, Heat, Hold, Margin, node_for};
use numasteer_model::{Bytes, NodeId};

use crate::placement::view::SegmentView;

/// A chunk's heat is that of every so-manyth buffer.
const HEAT_STRIDE: usize = 16;

/// It has the segment open, so it lasts for one batch.
pub struct Judge<'a> {
    view: &'a SegmentView,
    prober: Prober<'a>,
    size: Bytes,
    margin: Margin,
    /// On a host that has one.
    only_node: Option<NodeId>,
}

pub enum Verdict {
    Leave(Chunk, Option<Hold>),
    Collapse {
        node: NodeId,
        missing: Bytes,
        /// The kernel picks the node that has most of the small pages. Moving these makes it `node`.
        first_moves: Vec<(u64, NodeId)>,
    },
}

impl<'a> Judge<'a> {
    pub fn new(view: &'a SegmentView, size: Bytes, only_node: Option<NodeId>) -> Result<Self> {
        let buffers = view.buffers.as_ref().map_or(0, |map| map.buffers() * map.block_size());
        // The buffers begin and end in the middle of a chunk.
        let of_buffers = (buffers / size.0).saturating_sub(1);
        let margin = Margin::new(size, view.segment.size().0 / size.0, of_buffers);
        Ok(Self { view, prober: view.segment.prober(size)?, size, margin, only_node })
    }

    pub fn state_of(&self, index: u64) -> Result<Chunk> {
        Ok(self.prober.chunk(index)?)
    }

    pub fn verdict(&self, index: u64) -> Result<Verdict> {
        let chunk = self.state_of(index)?;
        let Chunk::Small { missing } = chunk else { return Ok(Verdict::Leave(chunk, None)) };
        let buffers = self.buffers_in(index);
        if missing > if buffers.is_some() { self.margin.in_buffers } else { self.margin.elsewhere }
        {
            return Ok(Verdict::Leave(chunk, Some(Hold::PartlyUsed)));
        } else if let Some(node) = self.only_node {
            return Ok(Verdict::Collapse { node, missing, first_moves: Vec::new() });
        }
        let SegmentView { segment, placement, .. } = self.view;
        let held = buffers.zip(self.view.buffers.as_ref());
        let held = held.map(|(indexes, map)| map.read(segment, &Vec::from_iter(indexes)));
        let held = held.transpose()?.map(|held| Vec::from_iter(held.into_iter().flatten()));
        let pages = self.pages_of(index);
        let found = pages.clone().zip(segment.slice(pages)?.nodes()?);
        let (pages, nodes): (Vec<u64>, Vec<NodeId>) =
            found.filter_map(|(page, node)| Some((page, node?))).unzip();
        let node = match node_for(index, &nodes, held.as_deref(), placement) {
            Ok(node) => node,
            Err(hold) => return Ok(Verdict::Leave(chunk, Some(hold))),
        };
        let there = nodes.iter().filter(|on| **on == node).count();
        let elsewhere = pages.into_iter().zip(&nodes).filter(|(_, on)| **on != node);
        let lacking = (nodes.len() / 2 + 1).saturating_sub(there);
        let first_moves = elsewhere.take(lacking).map(|(page, _)| (page, node)).collect();
        Ok(Verdict::Collapse { node, missing, first_moves })
    }

    pub fn heat(&self, index: u64) -> Result<Heat> {
        let Some((indexes, map)) = self.buffers_in(index).zip(self.view.buffers.as_ref()) else {
            return Ok(Heat::STRUCTURES);
        };
        let sample = Vec::from_iter(indexes.step_by(HEAT_STRIDE));
        Ok(Heat(map.usage(&self.view.segment, &sample)? as f32 / sample.len().max(1) as f32))
    }

    pub fn pages_of(&self, index: u64) -> Range<u64> {
        let pages = self.size.0 / self.view.segment.page_size.0;
        index * pages..(index + 1) * pages
    }

    /// `None` unless it holds nothing but buffers.
    fn buffers_in(&self, index: u64) -> Option<Range<u64>> {
        let map = self.view.buffers.as_ref()?;
        let offsets = index * self.size.0..(index + 1) * self.size.0;
        let all = map.offsets_of(0).start..map.offsets_of(map.buffers()).start;
        (all.start <= offsets.start && offsets.end <= all.end).then(|| map.buffers_in(&offsets))
    }
}
