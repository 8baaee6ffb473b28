//! Transparent huge pages among small ones. Each moves whole, so it is placed as one page.

use std::ops::Range;

use anyhow::Result;
use numasteer_model::placement::PagePlan;

use super::pages::Pages;
use crate::placement::observe::touches::SegmentMap;
use crate::placement::reconcile::sweep::Sweep;

/// Shows `sweep` the huge pages that go with this slice of `small` pages, and returns the runs of
/// the slice that are in none.
pub fn look(
    huge: &Pages,
    small: &Pages,
    slice: &Range<u64>,
    plan: &PagePlan,
    map: &SegmentMap,
    sweep: &mut Sweep,
) -> Result<Vec<Range<u64>>> {
    // Without the kernel's page flags none is seen, and none is made either.
    let Ok(prober) = huge.segment.prober(huge.size) else { return Ok(vec![slice.clone()]) };
    let (parts, count) = (huge.size.0 / small.size.0, huge.segment.size().0 / huge.size.0);
    let is_huge = |chunk: u64| Ok::<_, anyhow::Error>(chunk < count && prober.is_huge(chunk)?);
    // They are evened out in groups, each as the sweep comes to its start.
    let group = huge.geometry().pages_a_slice.next_multiple_of(plan.spread.len().max(1) as u64);
    let first = slice.start.div_ceil(parts * group) * group;
    if first * parts < slice.end {
        let (mut nodes, mut homes) = (Vec::new(), Vec::new());
        for chunk in first..first + group {
            if is_huge(chunk)? {
                let page = chunk * huge.size.0 / huge.segment.page_size.0;
                nodes.extend(map.nodes_of(&huge.segment, page..page + 1)?);
                homes.extend(huge.homes(chunk..chunk + 1, plan, map, &mut sweep.found.mixing)?);
            } else {
                nodes.push(None);
                homes.push(None);
            }
        }
        sweep.saw_huge(first, parts, &nodes, &homes);
    }
    let mut runs = Vec::new();
    for chunk in slice.start / parts..slice.end.div_ceil(parts) {
        if !is_huge(chunk)? {
            runs.push(slice.start.max(chunk * parts)..slice.end.min((chunk + 1) * parts));
        }
    }
    Ok(runs)
}
