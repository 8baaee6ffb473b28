//! A short-lived, read-only mapping of part of a file, or of a segment of small pages.
//!
//! `move_pages` sees only pages that are mapped in the process it is given. Mapping them here
//! rather than in the postmaster leaves the postmaster's OOM score alone.

use std::ffi::c_void;
use std::fs::File;
use std::io::IoSliceMut;
use std::num::NonZeroUsize;
use std::ops::Range;
use std::ptr::NonNull;

use nix::errno::Errno;
use nix::sys::mman::{MapFlags, MmapAdvise, ProtFlags, madvise, mmap, munmap};
use nix::sys::uio::{RemoteIoVec, process_vm_readv};
use nix::unistd::getpid;

use crate::{Context, Error, Result};

pub struct Window {
    start: NonNull<c_void>,
    page_size: u64,
    pages: Range<u64>,
}

impl Window {
    pub fn map(segment: &File, pages: Range<u64>, page_size: u64) -> Result<Self> {
        let length = NonZeroUsize::new(((pages.end - pages.start) * page_size) as usize)
            .ok_or_else(|| Error::invalid("mapping the segment", "no pages"))?;
        let offset = (pages.start * page_size) as libc::off_t;
        // SAFETY: the kernel picks the address, so nothing is replaced. The mapping is read-only,
        // and this process never reads through it.
        let start = unsafe {
            mmap(None, length, ProtFlags::PROT_READ, MapFlags::MAP_SHARED, segment, offset)
        };
        Ok(Self { start: start.doing("mapping the segment")?, page_size, pages })
    }

    pub fn address_of(&self, page: u64) -> u64 {
        self.start.as_ptr() as u64 + (page - self.pages.start) * self.page_size
    }

    pub fn length(&self) -> u64 {
        (self.pages.end - self.pages.start) * self.page_size
    }

    /// Mapping a file's cached page could otherwise have the pages after it read from disk.
    pub fn forbid_read_ahead(&self) -> Result<()> {
        // SAFETY: the range is this mapping, and the advice changes no content.
        let advised =
            unsafe { madvise(self.start, self.length() as usize, MmapAdvise::MADV_RANDOM) };
        advised.doing("turning read-ahead off (madvise)")
    }

    /// Whether each page is in memory.
    pub fn resident(&self) -> Result<Vec<bool>> {
        let mut flags = vec![0u8; (self.pages.end - self.pages.start) as usize];
        // SAFETY: the range is this mapping, and `flags` has a byte for each of its pages.
        let result = unsafe {
            libc::mincore(self.start.as_ptr(), self.length() as usize, flags.as_mut_ptr())
        };
        Errno::result(result).doing("asking which pages are in memory (mincore)")?;
        Ok(flags.into_iter().map(|flag| flag & 1 == 1).collect())
    }

    /// Maps the pages that are in memory. Untouched and swapped pages stay as they are.
    pub fn populate_resident(&self) -> Result<()> {
        let mut page = self.pages.start;
        for run in self.resident()?.chunk_by(|a, b| a == b) {
            if run[0] {
                let (start, length) =
                    (self.address_of(page) as *mut c_void, run.len() * self.page_size as usize);
                // SAFETY: the run lies inside this mapping, and populating it changes no content.
                let result = unsafe { libc::madvise(start, length, libc::MADV_POPULATE_READ) };
                match Errno::result(result) {
                    Err(Errno::EINVAL) => self.touch(page..page + run.len() as u64)?,
                    result => drop(result.doing("mapping pages (MADV_POPULATE_READ)")?),
                }
            }
            page += run.len() as u64;
        }
        Ok(())
    }

    /// For kernels that lack that advice. Read by the kernel, a page that is gone gives no SIGBUS.
    fn touch(&self, pages: Range<u64>) -> Result<()> {
        let first_byte = |page| RemoteIoVec { base: self.address_of(page) as usize, len: 1 };
        let (pieces, mut dropped) = (pages.map(first_byte).collect::<Vec<_>>(), [0; 1024]);
        for pieces in pieces.chunks(dropped.len()) {
            process_vm_readv(getpid(), &mut [IoSliceMut::new(&mut dropped)], pieces)
                .doing("mapping pages (process_vm_readv)")?;
        }
        Ok(())
    }
}

impl Drop for Window {
    fn drop(&mut self) {
        // SAFETY: this is the mapping that `map` made, and no reference into it exists.
        let _ = unsafe { munmap(self.start, self.length() as usize) };
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::super::maps::base_page_size;
    use super::super::mempolicy::{OURSELVES, nodes_of};
    use super::*;

    #[test]
    fn touching_maps_more_pages_than_one_call_takes() {
        let (mut file, size) = (tempfile::tempfile().unwrap(), base_page_size().0);
        file.write_all(&vec![1; 1100 * size as usize]).unwrap();
        let window = Window::map(&file, 0..1100, size).unwrap();
        let addresses: Vec<u64> = (0..1100).map(|page| window.address_of(page)).collect();
        let mapped = || nodes_of(OURSELVES, &addresses).unwrap().iter().flatten().count();
        assert_eq!(mapped(), 0);
        window.touch(0..1100).unwrap();
        assert_eq!(mapped(), 1100);
    }
}
