//! The segment in the pages that really move. A transparent huge page is one, not 512.

use std::ops::Range;
use std::sync::Arc;

use anyhow::Result;
use numasteer_linux::steering::Moved;
use numasteer_linux::steering::maps::{Segment, base_page_size};
use numasteer_model::placement::{Buffer, Mixing, PagePlan, claim, range_of};
use numasteer_model::{Bytes, NodeId, NodeSet};
use numasteer_postgres::buffers::BufferMap;

use crate::placement::observe::touches::SegmentMap;
use crate::placement::reconcile::sweep::Geometry;

const SMALL_PAGES_A_SLICE: u64 = 512;
const HUGE_PAGES_A_SLICE: u64 = 64;
/// Each is looked at through all of its small pages.
const TRANSPARENT_PAGES_A_SLICE: u64 = 8;
/// A page with more buffers than this is judged by an even sample of them.
pub const BUFFERS_A_PAGE: u64 = 256;

type Homes<'a> = Vec<Option<&'a Arc<NodeSet>>>;

pub struct Pages {
    pub segment: Segment,
    pub size: Bytes,
}

impl Pages {
    pub fn geometry(&self) -> Geometry {
        Geometry {
            segment: self.segment.size(),
            page: self.size,
            pages_a_slice: match self.size {
                size if size == base_page_size() => SMALL_PAGES_A_SLICE,
                size if size == self.segment.page_size => HUGE_PAGES_A_SLICE,
                _ => TRANSPARENT_PAGES_A_SLICE,
            },
            places_untouched: self.segment.has_huge_pages(),
        }
    }

    /// Where the kernel had no huge page to give, the first of the small ones speaks for all.
    pub fn nodes(&self, pages: Range<u64>, map: &SegmentMap) -> Result<Vec<Option<NodeId>>> {
        let nodes = map.nodes_of(&self.segment, self.parts_of(pages))?;
        let first = |parts: &[Option<NodeId>]| parts.iter().flatten().next().copied();
        Ok(nodes.chunks(self.parts() as usize).map(first).collect())
    }

    pub fn homes<'a>(
        &self,
        pages: Range<u64>,
        plan: &'a PagePlan,
        map: &SegmentMap,
        mixing: &mut Mixing,
    ) -> Result<Homes<'a>> {
        let range = |page| range_of(page * self.size.0, self.segment.size(), self.size).0;
        Ok(match map {
            _ if !plan.has_homes() => pages.map(|_| Some(&plan.spread)).collect(),
            SegmentMap::Buffers { buffers, .. } => {
                let mut homes = self.homes_by_buffer(pages.clone(), plan, buffers, mixing)?;
                for (page, home) in pages.zip(&mut homes) {
                    let page = page * self.size.0..(page + 1) * self.size.0;
                    let is_wal =
                        |(_, wal): (_, &Range<u64>)| wal.start <= page.start && page.end <= wal.end;
                    if plan.wal.is_some() && map.wal().is_some_and(is_wal) {
                        *home = plan.wal.as_ref();
                    } else if let Some(described) = self.described_in(&page, buffers)? {
                        let claims = described.into_iter().map(|buffer| (buffer, 1));
                        *home = plan.home_of_page(claims, &mut Mixing::default());
                    }
                }
                homes
            }
            SegmentMap::Ranges { .. } => {
                pages.map(|page| Some(plan.home_of(range(page)))).collect()
            }
            SegmentMap::Awaited => pages.map(|_| None).collect(),
        })
    }

    pub fn migrate(&self, moves: &[(u64, NodeId)]) -> numasteer_linux::Result<Moved> {
        let pages = || moves.iter().map(|(page, _)| *page);
        let span = pages().min().unwrap_or(0)..pages().max().unwrap_or(0) + 1;
        if self.parts() == 1 {
            return self.segment.slice(span)?.migrate(moves);
        }
        let mut moved = Moved::default();
        for &(page, node) in moves {
            let parts = self.parts_of(page..page + 1);
            let slice = self.segment.slice(parts.clone())?;
            let present = parts.zip(slice.nodes()?).filter(|(_, on)| on.is_some());
            let refused =
                slice.migrate(&present.map(|(part, _)| (part, node)).collect::<Vec<_>>())?.refused;
            *if refused == 0 { &mut moved.arrived } else { &mut moved.refused } += 1;
        }
        Ok(moved)
    }

    /// The buffers of a page that has nothing but descriptors. A huge one has too many to favour any.
    fn described_in(
        &self,
        page: &Range<u64>,
        map: &BufferMap,
    ) -> Result<Option<Vec<Option<Buffer>>>> {
        let indexes = map.described_in(page);
        let is_inside = indexes.start > 0 && indexes.end < map.buffers();
        if !is_inside || self.size != base_page_size() {
            return Ok(None);
        }
        Ok(Some(map.read(&self.segment, &indexes.collect::<Vec<_>>())?))
    }

    /// How many of the segment's own pages make one.
    fn parts(&self) -> u64 {
        self.size.0 / self.segment.page_size.0
    }

    fn parts_of(&self, pages: Range<u64>) -> Range<u64> {
        pages.start * self.parts()..(pages.end * self.parts()).min(self.segment.pages())
    }

    fn homes_by_buffer<'a>(
        &self,
        pages: Range<u64>,
        plan: &'a PagePlan,
        map: &BufferMap,
        mixing: &mut Mixing,
    ) -> Result<Homes<'a>> {
        let offsets = |pages: Range<u64>| pages.start * self.size.0..pages.end * self.size.0;
        let stride = (self.size.0 / map.block_size()).div_ceil(BUFFERS_A_PAGE).max(1);
        let indexes: Vec<u64> =
            map.buffers_in(&offsets(pages.clone())).step_by(stride as usize).collect();
        let held = map.read(&self.segment, &indexes)?;
        let home = |page: u64| {
            let page = offsets(page..page + 1);
            let inside = map.buffers_in(&page);
            let places = indexes.partition_point(|&index| index < inside.start)
                ..indexes.partition_point(|&index| index < inside.end);
            let claims = places.map(|at| (held[at], claim(&map.offsets_of(indexes[at]), &page)));
            plan.home_of_page(claims, mixing)
        };
        Ok(pages.map(home).collect())
    }
}
