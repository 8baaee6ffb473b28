//! Whose page is it: from an offset in the segment to a region, a buffer and a relation.
//!
//! Only buffer descriptors are read, never table data.

use std::ops::Range;

use numasteer_linux::steering::maps::Segment;
use numasteer_model::ids::Oid;
use numasteer_model::placement::{Buffer, Relation};

use crate::{Error, Result};

const DESCRIPTOR_BYTES: u64 = 64;
/// The tag's five words, the buffer's own index, and its state.
const DESCRIPTOR_HEAD: usize = 28;
const USAGE_COUNT: u32 = 0xf << 18;
const TAG_VALID: u32 = 1 << 25;

/// A row of `pg_shmem_allocations`.
#[derive(Clone, Debug, PartialEq)]
pub struct Region {
    pub name: String,
    pub offsets: Range<u64>,
}

/// What the server says about its segment.
#[derive(Clone, Debug, PartialEq)]
pub struct SegmentLayout {
    pub major: u32,
    pub block_size: u64,
    pub buffers: u64,
    /// In offset order.
    pub regions: Vec<Region>,
}

/// A layout that has been checked against the segment itself.
#[derive(Clone, Debug, PartialEq)]
pub struct BufferMap {
    descriptors: u64,
    blocks: u64,
    block_size: u64,
    buffers: u64,
}

impl SegmentLayout {
    pub fn region_at(&self, offset: u64) -> Option<usize> {
        let after = self.regions.partition_point(|region| region.offsets.start <= offset);
        after.checked_sub(1).filter(|&at| self.regions[at].offsets.contains(&offset))
    }

    /// Which region has the WAL buffers.
    pub fn wal_region(&self) -> Option<usize> {
        self.regions.iter().position(|region| region.name == "XLOG Ctl")
    }

    fn start_of(&self, name: &str) -> Result<u64> {
        let region = self.regions.iter().find(|region| region.name == name);
        region
            .map(|region| region.offsets.start)
            .ok_or_else(|| unknown(format!("no region {name:?}")))
    }
}

fn unknown(why: String) -> Error {
    Error::Refused(format!("this server's buffer descriptors are not understood: {why}"))
}

impl BufferMap {
    pub fn new(layout: &SegmentLayout, segment: &Segment) -> Result<Self> {
        let blocks = layout.start_of("Buffer Blocks")?;
        let map = Self {
            descriptors: layout.start_of("Buffer Descriptors")?,
            // From 16 on the blocks are aligned for direct I/O.
            blocks: if layout.major >= 16 { blocks.next_multiple_of(4096) } else { blocks },
            block_size: layout.block_size,
            buffers: layout.buffers,
        };
        let fits = |start: u64, each: u64| {
            map.buffers
                .checked_mul(each)
                .and_then(|bytes| bytes.checked_add(start))
                .is_some_and(|end| each > 0 && end > start && end <= segment.size().0)
        };
        if !fits(map.blocks, map.block_size) || !fits(map.descriptors, DESCRIPTOR_BYTES) {
            return Err(unknown("the buffers do not fit the segment".into()));
        }
        map.read(segment, &[0, 1 % map.buffers, map.buffers / 2, map.buffers - 1])?;
        Ok(map)
    }

    pub fn buffers(&self) -> u64 {
        self.buffers
    }

    pub fn block_size(&self) -> u64 {
        self.block_size
    }

    /// The array's own address is in a register all the time, and says nothing of buffer 0.
    pub fn buffer_at(&self, offset: u64) -> Option<u64> {
        let index = offset.checked_sub(self.blocks)? / self.block_size;
        (offset != self.blocks && index < self.buffers).then_some(index)
    }

    pub fn offsets_of(&self, index: u64) -> Range<u64> {
        let start = self.blocks + index * self.block_size;
        start..start + self.block_size
    }

    /// The buffers with a byte in `offsets`.
    pub fn buffers_in(&self, offsets: &Range<u64>) -> Range<u64> {
        let first = offsets.start.saturating_sub(self.blocks) / self.block_size;
        let end = offsets.end.saturating_sub(self.blocks).div_ceil(self.block_size);
        first.min(self.buffers)..end.min(self.buffers)
    }

    /// The buffers whose descriptors begin in `offsets`.
    pub fn described_in(&self, offsets: &Range<u64>) -> Range<u64> {
        let index = |offset: u64| {
            offset.saturating_sub(self.descriptors).div_ceil(DESCRIPTOR_BYTES).min(self.buffers)
        };
        index(offsets.start)..index(offsets.end)
    }

    /// The sum of these buffers' usage counts, which rise with use and fall as the clock passes.
    pub fn usage(&self, segment: &Segment, indexes: &[u64]) -> Result<u32> {
        let state_at =
            |index: &u64| self.descriptors + index * DESCRIPTOR_BYTES + DESCRIPTOR_HEAD as u64 - 4;
        let states = segment.read_pieces(&Vec::from_iter(indexes.iter().map(state_at)), 4)?;
        let count = |state: &[u8; 4]| {
            (u32::from_ne_bytes(*state) & USAGE_COUNT) >> USAGE_COUNT.trailing_zeros()
        };
        Ok(states.as_chunks().0.iter().map(count).sum())
    }

    /// What each buffer holds; `None` for an empty one. The read takes no lock, so a buffer that is
    /// changing hands may give a torn answer, which at worst misplaces one page.
    pub fn read(&self, segment: &Segment, indexes: &[u64]) -> Result<Vec<Option<Buffer>>> {
        let offset = |index: &u64| self.descriptors + index * DESCRIPTOR_BYTES;
        let adjacent = indexes.len() > 1 && indexes.windows(2).all(|pair| pair[0] + 1 == pair[1]);
        let (bytes, stride) = if adjacent {
            let stride = DESCRIPTOR_BYTES as usize;
            (segment.read_pieces(&[offset(&indexes[0])], indexes.len() * stride)?, stride)
        } else {
            let offsets: Vec<u64> = indexes.iter().map(offset).collect();
            (segment.read_pieces(&offsets, DESCRIPTOR_HEAD)?, DESCRIPTOR_HEAD)
        };
        bytes
            .chunks(stride)
            .zip(indexes)
            .map(|(bytes, &index)| parse_descriptor(bytes, index))
            .collect()
    }
}

fn parse_descriptor(bytes: &[u8], index: u64) -> Result<Option<Buffer>> {
    let word = |at: usize| u32::from_ne_bytes(bytes.as_chunks().0[at]);
    if u64::from(word(5)) != index {
        return Err(unknown(format!("descriptor {index} calls itself {}", word(5))));
    }
    let relation = Relation { database: Oid(word(1)), file: Oid(word(2)) };
    Ok((word(6) & TAG_VALID != 0)
        .then_some(Buffer { relation, in_use: word(6) & USAGE_COUNT != 0 }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_descriptor_with_the_wrong_index_is_not_believed() {
        let bytes = [1663, 5, 16_400, 0, 9, 7, TAG_VALID].map(u32::to_ne_bytes).concat();
        let relation = Relation { database: Oid(5), file: Oid(16_400) };
        assert_eq!(parse_descriptor(&bytes, 7).unwrap(), Some(Buffer { relation, in_use: false }));
        assert!(parse_descriptor(&bytes, 8).is_err());
    }

    #[test]
    fn unaligned_buffers_straddle_pages() {
        let map = BufferMap { descriptors: 0, blocks: 4096 + 128, block_size: 8192, buffers: 4 };
        assert_eq!(map.buffers_in(&(0..4096)), 0..0);
        let many = BufferMap { buffers: 100, ..map.clone() };
        assert_eq!(many.buffers_in(&(64 << 10..128 << 10)), 7..16, "a page of 64 kB");
        assert_eq!([map.described_in(&(1..129)), map.described_in(&(4096..8192))], [1..3, 4..4]);
        assert_eq!(map.buffers_in(&(12_288..16_384)), 0..2);
        assert_eq!(map.buffers_in(&(40_960..45_056)), 4..4);
        assert_eq!(
            [4224, 4225, 12_416, 36_992].map(|at| map.buffer_at(at)),
            [None, Some(0), Some(1), None]
        );
    }
}
