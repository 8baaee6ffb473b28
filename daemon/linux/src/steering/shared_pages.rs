//! Finding and moving the pages of a live segment. Pages are numbered from its start.
//!
//! Nothing here stays mapped or open beyond one call, or one [`Slice`].

use std::fs::File;
use std::io::IoSliceMut;
use std::ops::Range;
use std::os::unix::fs::MetadataExt;

use nix::sys::uio::{RemoteIoVec, process_vm_readv};
use numasteer_model::{NodeId, NodeSet};

use super::maps::{Segment, map_file};
use super::mempolicy::{self, Moved, OURSELVES, Sharing, nodes_of};
use super::process;
use super::window::Window;
use crate::{Context, Error, Result};

/// A run of pages that can be found and moved.
pub struct Slice<'a> {
    segment: &'a Segment,
    pages: Range<u64>,
    /// Small pages are reached through our own mapping, huge ones through the postmaster's.
    window: Option<Window>,
}

impl Segment {
    pub fn slice(&self, pages: Range<u64>) -> Result<Slice<'_>> {
        let mut window = None;
        if !self.has_huge_pages() {
            window
                .insert(Window::map(&self.open()?, pages.clone(), self.page_size.0)?)
                .populate_resident()?;
        }
        Ok(Slice { segment: self, pages, window })
    }

    /// Has small pages that nobody has touched yet go round `nodes`; with none, to whoever touches
    /// them. The policy stays on the segment alone, for every process. Huge pages can have none.
    pub fn interleave_new_pages(&self, nodes: &NodeSet) -> Result<()> {
        if self.has_huge_pages() {
            return Ok(());
        }
        let window = Window::map(&self.open()?, 0..self.pages(), self.page_size.0)?;
        mempolicy::interleave(window.address_of(0), window.length(), nodes)
    }

    /// The nodes that the segment's own memory policy names, if it has one.
    pub fn policy_nodes(&self) -> Result<Option<NodeSet>> {
        if self.has_huge_pages() {
            return Ok(None);
        }
        let window = Window::map(&self.open()?, 0..1, self.page_size.0)?;
        let (_, nodes) = mempolicy::policy_at(window.address_of(0))?;
        Ok(Some(nodes).filter(|nodes| !nodes.is_empty()))
    }

    /// Takes untouched huge pages out of the segment's reservation, on `node` where it has any.
    pub fn allocate_huge_pages(&self, pages: &[u64], node: NodeId) -> Result<()> {
        mempolicy::preferring(node, || self.touch(pages))
    }

    /// Reads `length` bytes at each offset, one piece after another.
    pub fn read_pieces(&self, offsets: &[u64], length: usize) -> Result<Vec<u8>> {
        self.read_ranges(&Vec::from_iter(offsets.iter().map(|&offset| (offset, length))))
    }

    /// The same, with a length for each offset.
    pub fn read_ranges(&self, ranges: &[(u64, usize)]) -> Result<Vec<u8>> {
        const MOST_PIECES_A_CALL: usize = 1024;
        let length = |ranges: &[(u64, usize)]| ranges.iter().map(|range| range.1).sum::<usize>();
        let (mut bytes, mut done) = (vec![0; length(ranges)], 0);
        for ranges in ranges.chunks(MOST_PIECES_A_CALL) {
            let piece = |&(offset, len): &(u64, usize)| RemoteIoVec {
                base: (self.addresses.start + offset) as usize,
                len,
            };
            let (pieces, wanted): (Vec<_>, _) =
                (ranges.iter().map(piece).collect(), length(ranges));
            let what = "reading the segment (process_vm_readv needs CAP_SYS_PTRACE)";
            let (pid, into) = (process::raw(self.postmaster), &mut bytes[done..done + wanted]);
            if process_vm_readv(pid, &mut [IoSliceMut::new(into)], &pieces).doing(what)? < wanted {
                return Err(Error::invalid("reading the segment", "part of it is gone"));
            }
            done += wanted;
        }
        Ok(bytes)
    }

    /// Maps huge pages into the postmaster, where they can then be found. It allocates an unused one.
    pub fn touch(&self, pages: &[u64]) -> Result<()> {
        let offsets: Vec<u64> = pages.iter().map(|page| page * self.page_size.0).collect();
        self.read_pieces(&offsets, 1).map(drop)
    }

    pub(super) fn open(&self) -> Result<File> {
        let path = map_file(self.postmaster, &self.addresses);
        let file =
            File::open(&path).doing("opening the segment (map_files needs CAP_SYS_ADMIN)")?;
        if file.metadata().at(&path)?.ino() != self.inode {
            return Err(Error::invalid("opening the segment", "the server has made a new one"));
        }
        Ok(file)
    }
}

impl Slice<'_> {
    /// Each page's node; `None` for one that is untouched or swapped out, and for a huge page that
    /// is not mapped in the postmaster.
    pub fn nodes(&self) -> Result<Vec<Option<NodeId>>> {
        let addresses: Vec<u64> = self.pages.clone().map(|page| self.address_of(page)).collect();
        nodes_of(self.process(), &addresses)
    }

    pub fn migrate(&self, moves: &[(u64, NodeId)]) -> Result<Moved> {
        let by_address: Vec<_> =
            moves.iter().map(|&(page, node)| (self.address_of(page), node)).collect();
        if self.window.is_some() {
            return mempolicy::migrate(OURSELVES, &by_address, Sharing::Any);
        }
        // Processes share the table of a whole gigabyte of huge pages. Moving one of them takes that
        // table from the postmaster, and with it every page that we reach or count through it.
        let map = || self.segment.touch(&moves.iter().map(|(page, _)| *page).collect::<Vec<_>>());
        map()?;
        mempolicy::migrate_and_map(self.process(), &by_address, Sharing::Any, map)
    }

    fn process(&self) -> numasteer_model::Pid {
        if self.window.is_some() { OURSELVES } else { self.segment.postmaster }
    }

    fn address_of(&self, page: u64) -> u64 {
        assert!(self.pages.contains(&page));
        match &self.window {
            Some(window) => window.address_of(page),
            None => self.segment.addresses.start + page * self.segment.page_size.0,
        }
    }
}
