//! From raw samples to touches: which node the page is on, and whose page it is.

use std::collections::BTreeMap;
use std::ops::Range;

use numasteer_linux::steering::maps::Segment;
use numasteer_linux::steering::nodes_of;
use numasteer_linux::steering::sampler::Sample;
use numasteer_model::placement::{Subject, Target, Touch, range_of};
use numasteer_model::{NodeId, Pid};
use numasteer_postgres::buffers::{BufferMap, SegmentLayout};

use super::Draws;
use super::host::Machine;

/// Pages that their backend no longer maps are dearer to find, so only some are.
const ORPHANS_A_TICK: usize = 48;
const CENSUS_A_TICK: usize = 128;

/// How well the segment is understood.
pub enum SegmentMap {
    /// The server has not been asked yet.
    Awaited,
    Buffers {
        layout: SegmentLayout,
        buffers: BufferMap,
    },
    Ranges {
        why: String,
    },
}

impl SegmentMap {
    pub fn from_answer(layout: Result<SegmentLayout, String>, segment: &Segment) -> Self {
        let checked = layout.and_then(|layout| {
            let buffers = BufferMap::new(&layout, segment).map_err(|why| why.to_string())?;
            Ok(Self::Buffers { layout, buffers })
        });
        checked.unwrap_or_else(|why| Self::Ranges { why })
    }

    pub fn buffers(&self) -> Option<&BufferMap> {
        if let Self::Buffers { buffers, .. } = self { Some(buffers) } else { None }
    }

    /// The WAL buffers' place among the regions, and in the segment.
    pub fn wal(&self) -> Option<(usize, &Range<u64>)> {
        let Self::Buffers { layout, .. } = self else { return None };
        layout.wal_region().map(|at| (at, &layout.regions[at].offsets))
    }

    /// Each page's node. Huge pages that only backends have touched are mapped into the postmaster
    /// first; their buffers tell them from unused ones, which that would allocate.
    pub fn nodes_of(
        &self,
        segment: &Segment,
        pages: Range<u64>,
    ) -> anyhow::Result<Vec<Option<NodeId>>> {
        let slice = segment.slice(pages.clone())?;
        let nodes = slice.nodes()?;
        let Some(map) =
            self.buffers().filter(|_| segment.has_huge_pages() && nodes.contains(&None))
        else {
            return Ok(nodes);
        };
        let unmapped = pages.zip(&nodes).filter(|(_, node)| node.is_none()).map(|(page, _)| page);
        // The first buffer may straddle the page's start.
        let second_buffer = |page: u64| {
            let bytes = page * segment.page_size.0..(page + 1) * segment.page_size.0;
            Some((page, map.buffers_in(&bytes).nth(1)?))
        };
        let (pages, indexes): (Vec<u64>, Vec<u64>) = unmapped.filter_map(second_buffer).unzip();
        let in_use =
            pages.into_iter().zip(map.read(segment, &indexes)?).filter(|(_, held)| held.is_some());
        segment.touch(&in_use.map(|(page, _)| page).collect::<Vec<_>>())?;
        Ok(slice.nodes()?)
    }

    pub fn touches(&self, samples: &[Sample], segment: &Segment, machine: &Machine) -> Vec<Touch> {
        let located = samples
            .iter()
            .zip(memory_nodes(samples, segment, self))
            .zip(self.targets(samples, segment));
        let touch =
            |((sample, memory_node), target): ((&Sample, Option<NodeId>), Option<Target>)| {
                Some(Touch {
                    pid: sample.pid,
                    cpu_node: machine.node_of(sample.cpu)?,
                    memory_node: memory_node?,
                    target: target?,
                })
            };
        located.filter_map(touch).collect()
    }

    /// A backend holds the address of a block's start for as long as it works anywhere in the block.
    /// So it stands for any of the block's bytes, as the floor counts them.
    pub fn scatter_block_pointers(&self, samples: &mut [Sample], draws: &mut Draws) {
        let Some(map) = self.buffers() else { return };
        for sample in samples {
            if map
                .buffer_at(sample.offset)
                .is_some_and(|index| map.offsets_of(index).start == sample.offset)
            {
                sample.offset += draws.below(map.block_size());
            }
        }
    }

    pub fn census(&self, segment: &Segment, draws: &mut Draws) -> Vec<Option<Subject>> {
        let Some(buffers) = self.buffers() else { return Vec::new() };
        let indexes: Vec<u64> =
            (0..CENSUS_A_TICK).map(|_| draws.below(buffers.buffers())).collect();
        let held = buffers.read(segment, &indexes).unwrap_or_default();
        held.into_iter().map(|buffer| Some(Subject::Relation(buffer?.relation))).collect()
    }

    fn targets(&self, samples: &[Sample], segment: &Segment) -> Vec<Option<Target>> {
        let (layout, buffers) = match self {
            Self::Awaited => return Vec::new(),
            Self::Ranges { .. } => {
                let range =
                    |sample: &Sample| range_of(sample.offset, segment.size(), segment.page_size).0;
                return samples.iter().map(|sample| Some(Target::Data(range(sample)))).collect();
            }
            Self::Buffers { layout, buffers } => (layout, buffers),
        };
        let indexes: Vec<u64> =
            samples.iter().filter_map(|sample| buffers.buffer_at(sample.offset)).collect();
        let mut held = buffers.read(segment, &indexes).unwrap_or_default().into_iter();
        let target = |sample: &Sample| match buffers.buffer_at(sample.offset) {
            Some(_) => Some(Target::Data(Subject::Relation(held.next()??.relation))),
            None if sample.offset == buffers.offsets_of(0).start => None,
            None => Some(Target::Shared(layout.region_at(sample.offset))),
        };
        samples.iter().map(target).collect()
    }
}

/// Asked of the backend that was sampled, which has the page mapped already.
fn memory_nodes(samples: &[Sample], segment: &Segment, map: &SegmentMap) -> Vec<Option<NodeId>> {
    let page_of = |at: usize| samples[at].offset / segment.page_size.0;
    let mut by_backend: BTreeMap<Pid, Vec<usize>> = BTreeMap::new();
    for (at, sample) in samples.iter().enumerate() {
        by_backend.entry(sample.pid).or_default().push(at);
    }
    let mut nodes = vec![None; samples.len()];
    for (pid, places) in by_backend {
        let addresses: Vec<u64> = places
            .iter()
            .map(|&at| segment.addresses.start + page_of(at) * segment.page_size.0)
            .collect();
        for (at, node) in places.into_iter().zip(nodes_of(pid, &addresses).unwrap_or_default()) {
            nodes[at] = node;
        }
    }
    let orphans: Vec<usize> = (0..samples.len()).filter(|&at| nodes[at].is_none()).collect();
    for &at in orphans.iter().step_by(orphans.len().div_ceil(ORPHANS_A_TICK).max(1)) {
        let found = map.nodes_of(segment, page_of(at)..page_of(at) + 1);
        nodes[at] = found.ok().and_then(|found| found[0]);
    }
    nodes
}
