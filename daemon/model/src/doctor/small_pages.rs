//! What huge pages would save a server. `doctor`, `forecast` and `tune` all go by this.

use serde::Serialize;

use crate::Bytes;
use crate::huge_pages::{Obstacle, Usage};
use crate::status::SegmentStatus;
use crate::text::percent;

/// A smaller segment has few page tables, and much of it fits the TLB.
const LEAST_WORTHWHILE: Bytes = Bytes::mib(256);
/// With this share on huge pages, the rest is not worth a finding.
const NEARLY_ALL: f64 = 0.9;

/// A segment that is on small pages.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct SmallPages {
    pub segment_bytes: Bytes,
    pub page_table_bytes: Option<Bytes>,
    pub needs_restart: bool,
    /// Whether only a reserved pool can give it huge pages.
    pub needs_pool: bool,
    pub is_worthwhile: bool,
    pub evidence: String,
    /// From other servers' measurements, and worded so.
    pub expected: String,
}

impl SmallPages {
    pub(super) fn of(segment: &SegmentStatus, pages: &Usage) -> Option<Self> {
        if segment.huge_pages || (pages.is_aligned && pages.share() >= Some(NEARLY_ALL)) {
            return None;
        }
        let size = segment.size_bytes.human();
        let mut evidence = match pages.share().filter(|share| pages.is_aligned && *share >= 0.01) {
            Some(share) => {
                format!("only {} of its {size} segment is on huge pages", percent(share))
            }
            None => format!("its {size} segment is on {} pages", segment.page_size_bytes),
        };
        if let Some(tables) = pages.page_table_bytes {
            evidence += &format!(", and page tables take {}", tables.human());
        }
        let ends_at_a_restart = [Obstacle::NeedsRestart, Obstacle::HostDoesNotAlign];
        let lasting = pages.obstacle.filter(|it| !ends_at_a_restart.contains(it));
        if let Some(obstacle) = lasting {
            evidence += &format!("; {obstacle}");
        }
        let is_worthwhile = segment.size_bytes >= LEAST_WORTHWHILE;
        let expected = match is_worthwhile {
            true => format!(
                "faster reads from shared_buffers (a fifth more point selects on a test server with \
                 3 GB in them; not measured here), and up to {} less in page tables for each connection",
                page_tables_for(segment).human()
            ),
            false => format!("little, with a segment under {LEAST_WORTHWHILE}"),
        };
        Some(Self {
            segment_bytes: segment.size_bytes,
            page_table_bytes: pages.page_table_bytes,
            needs_restart: !pages.is_aligned || pages.obstacle.is_some(),
            needs_pool: lasting.is_some(),
            is_worthwhile,
            evidence,
            expected,
        })
    }
}

/// What one process needs to map all of it.
fn page_tables_for(segment: &SegmentStatus) -> Bytes {
    const ENTRY_BYTES: u64 = 8;
    Bytes(segment.size_bytes.0 / segment.page_size_bytes.0.max(1) * ENTRY_BYTES)
}
