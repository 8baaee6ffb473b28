//! Transparent huge pages in a segment of small ones: what the kernel offers, and where they are.

use std::fs::File;
use std::os::unix::fs::{FileExt, MetadataExt};

use numasteer_model::host::value::normalise;
use numasteer_model::huge_pages::{Chunk, Kernel};
use numasteer_model::{Bytes, Pid};

use super::maps::Segment;
use super::process;
use super::window::Window;
use crate::root::Root;
use crate::{Context, Result};

const SETTINGS: &str = "sys/kernel/mm/transparent_hugepage";
/// The same on every architecture, but libc has it only for some.
pub(super) const MADV_COLLAPSE: libc::c_int = 25;

/// The size of the pages that one entry of a page table's second level maps.
pub fn page_size() -> Option<Bytes> {
    Root::live().parse(&format!("{SETTINGS}/hpage_pmd_size")).map(Bytes)
}

pub fn kernel() -> Kernel {
    let word =
        |file: &str| Root::live().read(&format!("{SETTINGS}/{file}")).map(|it| normalise(&it));
    let (page_size, for_all) = (page_size(), word("shmem_enabled").unwrap_or("never".into()));
    let for_size = page_size
        .and_then(|size| word(&format!("hugepages-{}kB/shmem_enabled", size.0 / 1024)).ok())
        .filter(|word| word != "inherit" && for_all != "deny")
        // `never` for this size is nobody's default, so it is the operator's refusal.
        .map(|word| if word == "never" { "deny".into() } else { word });
    // SAFETY: the range is empty, so the kernel only checks that it knows the advice.
    let can_collapse = unsafe { libc::madvise(std::ptr::null_mut(), 0, MADV_COLLAPSE) } == 0;
    Kernel { page_size, can_collapse, shmem: for_size.unwrap_or(for_all) }
}

pub fn is_disabled_for(pid: Pid) -> bool {
    process::status_field(pid, "THP_enabled").is_ok_and(|flag| flag.as_deref() == Some("0"))
}

/// Tells which parts of a segment are huge pages. It has the segment open, so drop it soon.
pub struct Prober<'a> {
    segment: &'a Segment,
    file: File,
    pages_a_chunk: u64,
    map: Table,
    flags: Table,
}

impl Segment {
    pub fn is_aligned_to(&self, size: Bytes) -> bool {
        self.addresses.start.is_multiple_of(size.0)
    }

    /// What it has in memory, if the kernel's counts prove that all of that is on small pages. The
    /// count of its blocks includes those in swap.
    pub fn used_if_all_small(&self) -> Result<Option<Bytes>> {
        let host = Root::live().meminfo("proc/meminfo");
        let is_proved = host.get("ShmemHugePages") == Some(&Bytes::ZERO)
            && host.get("SwapFree") == host.get("SwapTotal");
        if !is_proved {
            return Ok(None);
        }
        let blocks = self.open()?.metadata().doing("reading the segment's size")?.blocks();
        Ok(Some(Bytes(blocks * 512)))
    }

    /// `chunk` is the size of a transparent huge page.
    pub fn prober(&self, chunk: Bytes) -> Result<Prober<'_>> {
        Ok(Prober {
            segment: self,
            file: self.open()?,
            pages_a_chunk: chunk.0 / self.page_size.0,
            map: Table::open("/proc/self/pagemap")?,
            flags: Table::open("/proc/kpageflags")?,
        })
    }

    /// The size in which most of its pages move. What the host's setting says now need not be what
    /// it said when they were allocated, so some of them are looked at.
    pub fn moving_size(&self) -> Result<Bytes> {
        const PROBES: u64 = 64;
        let Some(chunk) = page_size().filter(|_| !self.has_huge_pages()) else {
            return Ok(self.page_size);
        };
        let prober = self.prober(chunk)?;
        let sizes = (0..PROBES).map(|probe| prober.size_at(probe * self.pages() / PROBES));
        let mut sizes: Vec<Bytes> = sizes.filter_map(Result::transpose).collect::<Result<_>>()?;
        sizes.sort_unstable();
        Ok(sizes.get(sizes.len() / 2).copied().unwrap_or(self.page_size))
    }
}

impl Prober<'_> {
    pub fn is_huge(&self, chunk: u64) -> Result<bool> {
        let whole = Bytes(self.pages_a_chunk * self.segment.page_size.0);
        Ok(self.size_at(chunk * self.pages_a_chunk)? == Some(whole))
    }

    pub fn chunk(&self, chunk: u64) -> Result<Chunk> {
        let (first, page_size) = (chunk * self.pages_a_chunk, self.segment.page_size.0);
        if self.is_huge(chunk)? {
            return Ok(Chunk::Huge);
        }
        let window = Window::map(&self.file, first..first + self.pages_a_chunk, page_size)?;
        let missing = window.resident()?.into_iter().filter(|is_resident| !is_resident).count();
        Ok(Chunk::Small { missing: Bytes(missing as u64 * page_size) })
    }

    /// The true size of the page that this small one is part of; `None` if it is not in memory.
    fn size_at(&self, page: u64) -> Result<Option<Bytes>> {
        const PRESENT: u64 = 1 << 63;
        const FRAME: u64 = (1 << 55) - 1;
        const COMPOUND_TAIL: u64 = 1 << 16;
        let page_size = self.segment.page_size.0;
        let window = Window::map(&self.file, page..page + 1, page_size)?;
        // With this advice our look does not count as a use, which would keep a cold page in memory.
        window.forbid_read_ahead()?;
        window.populate_resident()?;
        let entry = self.map.entry(window.address_of(page) / page_size)?;
        if entry & PRESENT == 0 {
            return Ok(None);
        }
        let is_tail = |frame| Ok(self.flags.entry(frame)? & COMPOUND_TAIL != 0);
        let pages = pages_together(entry & FRAME, self.pages_a_chunk, is_tail)?;
        Ok(Some(Bytes(pages * page_size)))
    }
}

/// How many frames make the page that `frame` is in. The kernel's flag for a transparent huge page
/// is set at any size. But each is aligned to its size, so an aligned block lies within one page
/// if its middle frame is a tail.
fn pages_together(frame: u64, most: u64, is_tail: impl Fn(u64) -> Result<bool>) -> Result<u64> {
    let is_one_page = |pages: u64| is_tail(frame / pages * pages + pages / 2);
    if !is_one_page(2)? {
        return Ok(1);
    }
    let mut pages = most;
    while pages > 2 && !is_one_page(pages)? {
        pages /= 2;
    }
    Ok(pages)
}

/// A file of the kernel's with one word for each page.
struct Table(&'static str, File);

impl Table {
    fn open(path: &'static str) -> Result<Self> {
        Ok(Self(path, File::open(path).at(path)?))
    }

    fn entry(&self, page: u64) -> Result<u64> {
        let mut word = [0; 8];
        self.1.read_exact_at(&mut word, page * 8).at(self.0)?;
        Ok(u64::from_ne_bytes(word))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_transparent_page_of_64_kb_is_not_taken_for_one_of_2_mb() {
        for pages in [1, 2, 16, 256, 512] {
            // All memory is in pages of that size.
            let is_tail = |frame: u64| Ok(!frame.is_multiple_of(pages));
            for frame in [4096, 4097, 4096 + 256, 4096 + 511] {
                assert_eq!(pages_together(frame, 512, is_tail).unwrap(), pages, "{frame}");
            }
        }
    }
}
