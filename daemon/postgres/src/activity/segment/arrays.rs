//! Where one segment has its arrays of processes.

use numasteer_linux::steering::maps::Segment;
use numasteer_model::Pid;

use super::layout::{Fields, Layout, NAME_BYTES, proc, proc_header};
use crate::{Error, Result};

/// Above PostgreSQL's own limit.
const MOST_PROCESSES: usize = 1 << 19;

/// Offsets in the segment. The one that a postmaster makes after a crash has the same.
#[derive(Clone, Copy)]
pub struct Regions {
    pub entries: u64,
    pub names: u64,
    pub proc_header: u64,
    pub slots: usize,
}

#[derive(Clone)]
pub struct Arrays {
    pub segment: Segment,
    pub layout: Layout,
    pub regions: Regions,
    procs: u64,
    pub proc_count: usize,
}

pub fn not_understood(why: impl std::fmt::Display) -> Error {
    Error::Refused(format!("this build's shared memory is not understood: {why}"))
}

impl Arrays {
    pub fn locate(segment: Segment, layout: Layout, regions: Regions) -> Result<Self> {
        let mut arrays = Self { segment, layout, regions, procs: 0, proc_count: 0 };
        let Regions { entries, names, proc_header: header, slots } = regions;
        if slots > MOST_PROCESSES
            || !arrays.has(entries, slots * layout.entry_bytes)
            || !arrays.has(names, slots * NAME_BYTES)
            || !arrays.has(header, proc_header::BYTES)
        {
            return Err(not_understood("the status array does not fit the segment"));
        }
        let header = arrays.segment.read_pieces(&[header], proc_header::BYTES)?;
        let count = Fields(&header).word(proc_header::COUNT) as usize;
        let procs = (1..=MOST_PROCESSES).contains(&count).then(|| {
            arrays
                .offset_of(Fields(&header).long(proc_header::ALL_PROCS), count * layout.proc_bytes)
        });
        arrays.procs = procs.flatten().ok_or_else(|| not_understood("it lists no processes"))?;
        arrays.proc_count = count;
        Ok(arrays)
    }

    fn has(&self, offset: u64, bytes: usize) -> bool {
        offset.checked_add(bytes as u64).is_some_and(|end| end <= self.segment.size().0)
    }

    /// Of a pointer to so many bytes, if they lie in the segment.
    pub fn offset_of(&self, pointer: u64, bytes: usize) -> Option<u64> {
        pointer.checked_sub(self.segment.addresses.start).filter(|&offset| self.has(offset, bytes))
    }

    pub fn entry_at(&self, slot: usize) -> u64 {
        self.regions.entries + (slot * self.layout.entry_bytes) as u64
    }

    pub fn name_at(&self, slot: usize) -> u64 {
        self.regions.names + (slot * NAME_BYTES) as u64
    }

    pub fn proc_at(&self, index: usize) -> u64 {
        self.procs + (index * self.layout.proc_bytes) as u64
    }

    /// The process that has each of these `PGPROC`s; 0 for none.
    pub fn owners(&self, procs: impl Iterator<Item = usize>) -> Result<Vec<u32>> {
        let offsets = procs.map(|index| self.proc_at(index) + proc::LATCH_OWNER as u64);
        let words = self.segment.read_pieces(&Vec::from_iter(offsets), 4)?;
        Ok(words.as_chunks().0.iter().copied().map(u32::from_ne_bytes).collect())
    }

    /// `None` for a null pointer, and for the `PGPROC` of a prepared transaction.
    pub fn owner_at(&self, pointer: u64) -> Result<Option<Pid>> {
        let each = self.layout.proc_bytes as u64;
        let index = (self.offset_of(pointer, self.layout.proc_bytes))
            .and_then(|offset| offset.checked_sub(self.procs))
            .filter(|offset| offset.is_multiple_of(each))
            .map(|offset| (offset / each) as usize)
            .filter(|index| *index < self.proc_count);
        Ok(self.owners(index.into_iter())?.pop().filter(|pid| *pid != 0).map(Pid))
    }
}
