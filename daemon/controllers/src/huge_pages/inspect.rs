//! A quick look at a server's huge pages. It changes nothing, and needs no daemon.

use numasteer_linux::Result;
use numasteer_linux::steering::maps::Segment;
use numasteer_linux::steering::{process, transparent};
use numasteer_model::huge_pages::{Chunk, Kernel, Usage};
use numasteer_model::{Bytes, Pid};

/// A larger segment is judged by an even sample.
const MOST_PROBES: u64 = 2048;

/// The share on huge pages takes root. The rest any user can see who can see the segment.
pub fn inspect(postmaster: Pid) -> Result<Usage> {
    let (segment, kernel) = (Segment::find(postmaster)?, transparent::kernel());
    let mut usage = outline(&segment, &kernel);
    count_page_tables(&mut usage, postmaster);
    match kernel.page_size {
        _ if usage.is_reserved => {}
        None => usage.unavailable_reason = usage.obstacle.map(|why| why.to_string()),
        Some(size) => match sample(&segment, size) {
            Ok((used, huge)) => (usage.used_bytes, usage.huge_bytes) = (Some(used), Some(huge)),
            Err(why) => usage.unavailable_reason = Some(why.to_string()),
        },
    }
    Ok(usage)
}

/// All that takes no look at pages or backends.
pub(super) fn outline(segment: &Segment, kernel: &Kernel) -> Usage {
    let is_reserved = segment.has_huge_pages();
    let is_aligned = is_reserved || kernel.page_size.is_some_and(|it| segment.is_aligned_to(it));
    let is_disabled = transparent::is_disabled_for(segment.postmaster);
    Usage {
        segment_bytes: segment.size(),
        is_reserved,
        is_aligned,
        used_bytes: is_reserved.then(|| segment.size()),
        huge_bytes: is_reserved.then(|| segment.size()),
        obstacle: kernel.obstacle(is_aligned, is_disabled).filter(|_| !is_reserved),
        ..Usage::default()
    }
}

pub(super) fn count_page_tables(usage: &mut Usage, postmaster: Pid) {
    let Ok(children) = process::children(postmaster) else { return };
    let family = children.into_iter().chain([postmaster]);
    // A process that has ended meanwhile has none.
    let sizes: Vec<Bytes> = family.filter_map(|pid| process::page_tables(pid).ok()).collect();
    usage.processes = sizes.len();
    usage.page_table_bytes = (!sizes.is_empty()).then(|| sizes.into_iter().sum());
}

/// The bytes that are in memory, and those on huge pages.
fn sample(segment: &Segment, size: Bytes) -> Result<(Bytes, Bytes)> {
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
