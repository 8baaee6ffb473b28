//! Telling whether a segment of small pages is backed by transparent huge ones. Those move whole,
//! whichever of their small pages is named.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;

use numasteer_model::Bytes;

use super::maps::Segment;
use super::window::Window;
use crate::{Context, Error, Result};

const PROBES: u64 = 64;
const HUGE_SIZE: &str = "/sys/kernel/mm/transparent_hugepage/hpage_pmd_size";

impl Segment {
    /// The size in which its pages move. What the host's setting says now need not be what it
    /// said when they were allocated, so some of them are looked at.
    pub fn moving_size(&self) -> Result<Bytes> {
        if self.has_huge_pages() {
            return Ok(self.page_size);
        }
        let Ok(size) = fs::read_to_string(HUGE_SIZE) else { return Ok(self.page_size) };
        let size = Bytes(size.trim().parse().map_err(|why| Error::invalid(HUGE_SIZE, why))?);
        let (segment, map, flags) =
            (self.open()?, Table::open("/proc/self/pagemap")?, Table::open("/proc/kpageflags")?);
        for page in (0..PROBES).map(|probe| probe * self.pages() / PROBES) {
            const PRESENT: u64 = 1 << 63;
            const FRAME: u64 = (1 << 55) - 1;
            const TRANSPARENT_HUGE: u64 = 1 << 22;
            let window = Window::map(&segment, page..page + 1, self.page_size.0)?;
            window.populate_resident()?;
            let entry = map.entry(window.address_of(page) / self.page_size.0)?;
            if entry & PRESENT != 0 && flags.entry(entry & FRAME)? & TRANSPARENT_HUGE != 0 {
                return Ok(size);
            }
        }
        Ok(self.page_size)
    }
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
