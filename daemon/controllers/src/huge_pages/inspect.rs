//! A quick look at a server's huge pages. It changes nothing, and needs no daemon.

use numasteer_linux::Result;
use numasteer_linux::steering::maps::Segment;
use numasteer_linux::steering::{process, transparent};
use numasteer_model::huge_pages::{Chunk, Kernel, Usage};
use numasteer_model::{Bytes, Pid};

/// A larger segment is judged by an even sample.
const MOST_PROBES: u64 = 512;
/// The same for the page tables of more processes.
const MOST_PROCESSES: usize = 400;

/// The share on huge pages takes root. The rest any user can see who can see the segment.
pub fn inspect(postmaster: Pid) -> Result<Usage> {
    let (segment, mut usage) = (Segment::find(postmaster)?, Usage::default());
    outline(&mut usage, &segment, &transparent::kernel());
    count_page_tables(&mut usage, postmaster);
    count_huge_pages(&mut usage, &segment);
    Ok(usage)
}

/// All that takes no look at pages or backends.
pub(super) fn outline(usage: &mut Usage, segment: &Segment, kernel: &Kernel) {
    let is_disabled = transparent::is_disabled_for(segment.postmaster);
    usage.segment_bytes = segment.size();
    usage.is_reserved = segment.has_huge_pages();
    usage.is_aligned =
        usage.is_reserved || kernel.page_size.is_some_and(|it| segment.is_aligned_to(it));
    usage.obstacle = kernel.obstacle(usage.is_aligned, is_disabled).filter(|_| !usage.is_reserved);
}

pub(super) fn count_huge_pages(usage: &mut Usage, segment: &Segment) {
    let counted = match transparent::page_size() {
        _ if segment.has_huge_pages() => Ok((segment.size(), segment.size())),
        Some(size) => sample(segment, size).map_err(|why| why.to_string()),
        None => Err("this kernel has no transparent huge pages".into()),
    };
    usage.unavailable_reason = counted.as_ref().err().cloned();
    (usage.used_bytes, usage.huge_bytes) = counted.ok().unzip();
}

pub(super) fn count_page_tables(usage: &mut Usage, postmaster: Pid) {
    let Ok(children) = process::children(postmaster) else { return };
    let family = Vec::from_iter(children.into_iter().chain([postmaster]));
    (usage.processes, usage.page_table_bytes) =
        add_up(&family, |pid| process::page_tables(pid).ok());
}

/// The processes that still run, and their sizes together. One that has ended has no size.
fn add_up(family: &[Pid], size_of: impl Fn(Pid) -> Option<Bytes>) -> (usize, Option<Bytes>) {
    let asked = family.iter().step_by(family.len().div_ceil(MOST_PROCESSES));
    let sizes: Vec<Bytes> = asked.clone().filter_map(|pid| size_of(*pid)).collect();
    let scaled = |count: u64| count * family.len() as u64 / asked.len() as u64;
    let processes = scaled(sizes.len() as u64) as usize;
    (processes, (processes > 0).then(|| Bytes(scaled(sizes.into_iter().sum::<Bytes>().0))))
}

/// The bytes that are in memory, and those on huge pages.
fn sample(segment: &Segment, size: Bytes) -> Result<(Bytes, Bytes)> {
    if let Some(used) = segment.used_if_all_small()? {
        return Ok((used, Bytes::ZERO));
    }
    let (prober, chunks) = (segment.prober(size)?, segment.size().0 / size.0);
    let probes = chunks.min(MOST_PROBES);
    let (mut used, mut huge) = (0, 0);
    for probe in 0..probes {
        match prober.chunk(probe * chunks / probes)? {
            Chunk::Huge => (used, huge) = (used + size.0, huge + size.0),
            Chunk::Small { missing } => used += size.0 - missing.0,
        }
    }
    let scaled = |bytes: u64| Bytes(bytes * chunks / probes.max(1));
    Ok((scaled(used), scaled(huge)))
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    #[test]
    fn thousands_of_processes_are_judged_by_a_sample() {
        let (family, reads) = (Vec::from_iter((0..3200).map(Pid)), Cell::new(0));
        let older_half = |pid| {
            reads.set(reads.get() + 1);
            (pid < Pid(1600)).then_some(Bytes::mib(2))
        };
        assert_eq!(add_up(&family, older_half), (1600, Some(Bytes::mib(3200))));
        assert_eq!(reads.get(), MOST_PROCESSES);
        assert_eq!(add_up(&family[..7], older_half), (7, Some(Bytes::mib(14))));
        assert_eq!(add_up(&family[1600..], older_half), (0, None));
    }
}
