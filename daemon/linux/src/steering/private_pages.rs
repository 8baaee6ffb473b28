//! A backend's own memory. `migrate_pages` is no use for it: as root, that takes the segment along.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use numasteer_model::{NodeId, Pid};

use super::maps::{self, base_page_size};
use super::mempolicy::{self, Moved, Sharing};
use super::process;
use crate::{Context, Result};

/// The most pages in one stretch, which bounds the work of looking at it.
const STRETCH_PAGES: u64 = 2048;

/// A process's private, writable address ranges, cut into bounded stretches, in address order.
pub fn stretches(pid: Pid) -> Result<impl Iterator<Item = Range<u64>>> {
    let length = STRETCH_PAGES * base_page_size().0;
    let private = maps::read(pid)?.into_iter().filter(maps::Mapping::is_private_data);
    Ok(private.flat_map(move |mapping| {
        let end = mapping.addresses.end;
        mapping.addresses.step_by(length as usize).map(move |start| start..end.min(start + length))
    }))
}

/// Which of a process's pages are in memory and its alone, unlike those it still shares with the
/// postmaster.
pub struct PageMap {
    pid: Pid,
    file: File,
}

impl PageMap {
    pub fn open(pid: Pid) -> Result<Self> {
        let path = process::path(pid, "pagemap");
        Ok(Self { pid, file: File::open(&path).at(&path)? })
    }

    pub fn own_pages(&self, stretch: &Range<u64>) -> Result<Vec<u64>> {
        const PRESENT_AND_EXCLUSIVE: u64 = 1 << 63 | 1 << 56;
        const FILE_OR_SHARED: u64 = 1 << 61;
        let page_size = base_page_size().0;
        let mut entries = vec![0; ((stretch.end - stretch.start) / page_size * 8) as usize];
        let read = self.file.read_exact_at(&mut entries, stretch.start / page_size * 8);
        read.at(process::path(self.pid, "pagemap"))?;
        let own = |entry: &[u8; 8]| {
            u64::from_ne_bytes(*entry) & (PRESENT_AND_EXCLUSIVE | FILE_OR_SHARED)
                == PRESENT_AND_EXCLUSIVE
        };
        let pages = stretch.clone().step_by(page_size as usize).zip(entries.as_chunks().0);
        Ok(pages.filter(|(_, entry)| own(entry)).map(|(address, _)| address).collect())
    }
}

pub fn migrate(pid: Pid, moves: &[(u64, NodeId)]) -> Result<Moved> {
    mempolicy::migrate(pid, moves, Sharing::Exclusive)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stretches_cover_the_heap_and_stay_bounded() {
        let heap = vec![1u8; 20 << 20];
        let stretches: Vec<_> = stretches(Pid(std::process::id())).unwrap().collect();
        for byte in [heap.first(), heap.last()] {
            let address = std::ptr::from_ref(byte.unwrap()) as u64;
            assert!(stretches.iter().any(|stretch| stretch.contains(&address)));
        }
        let longest = stretches.iter().map(|stretch| stretch.end - stretch.start).max();
        assert_eq!(longest, Some(STRETCH_PAGES * base_page_size().0));
    }
}
