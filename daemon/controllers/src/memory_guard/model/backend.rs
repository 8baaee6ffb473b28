//! One backend, as the guard judges it.

use std::time::Duration;

use crate::classes::Weight;
use crate::{Bytes, Pid};

/// An ordinary session holds a few megabytes. Ending one that has less than this helps nobody.
pub const LEAST_TO_END: Bytes = Bytes::mib(8);
const LEAST_GROWTH: Bytes = Bytes::mib(1);
const GROWTH_WINDOW: Duration = Duration::from_secs(1);

/// A process of the server, with its parallel workers.
#[derive(Clone, Debug, PartialEq)]
pub struct Backend {
    pub pid: Pid,
    /// Anonymous memory, swap, page tables and `dynamic`.
    pub size: Bytes,
    /// The dynamic shared memory that only it and its workers use.
    pub dynamic: Bytes,
    /// How much it has grown lately.
    pub growth: Bytes,
    pub workers: u32,
    /// Its class's.
    pub weight: Weight,
    pub limit: Option<Bytes>,
    /// A cancel does nothing to it.
    pub is_idle: bool,
    /// It is not known to be an ordinary client's, or does work that must not be cut short.
    pub is_protected: bool,
}

impl Backend {
    /// A client's, which runs a query and is in no class.
    pub fn new(pid: Pid, size: Bytes) -> Self {
        Self {
            pid,
            size,
            dynamic: Bytes::ZERO,
            growth: Bytes::ZERO,
            workers: 0,
            weight: Weight::PLAIN,
            limit: None,
            is_idle: false,
            is_protected: false,
        }
    }

    pub fn is_growing(&self) -> bool {
        self.growth >= LEAST_GROWTH
    }

    /// Its class's limit, if it is past that.
    pub fn passed_limit(&self) -> Option<Bytes> {
        self.limit.filter(|limit| self.size > *limit && !self.is_protected)
    }

    /// PostgreSQL adds dynamic shared memory in segments of up to half of what there is. It fills
    /// each with zeroes at once, and takes no signal meanwhile.
    pub(super) fn next_segment(&self) -> Bytes {
        Bytes(self.dynamic.0 / 2)
    }
}

/// Growth since the start of the last full window of about a second.
#[derive(Clone, Copy, Debug, Default)]
pub struct Growth {
    earlier: Bytes,
    latest: Option<(Duration, Bytes)>,
}

impl Growth {
    pub fn up_to(&mut self, now: Duration, size: Bytes) -> Bytes {
        if self.latest.is_none_or(|(at, _)| now >= at + GROWTH_WINDOW) {
            self.earlier = self.latest.map_or(size, |(_, size)| size);
            self.latest = Some((now, size));
        }
        size.saturating_sub(self.earlier)
    }
}
