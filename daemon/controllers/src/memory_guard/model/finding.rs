//! What `doctor` and `tune` go by.

use super::{Holder, RoomLeft};
use crate::Bytes;

const LARGE: Bytes = Bytes::gib(1);
const LARGE_WHERE_TIGHT: Bytes = Bytes::mib(64);

/// One look at a server's backends.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Footprint {
    pub largest: Option<Holder>,
    pub room: RoomLeft,
}

impl Footprint {
    /// Whether one more backend like the largest would not fit.
    pub fn is_at_risk(&self) -> bool {
        let least = self.room.left_bytes.max(LARGE_WHERE_TIGHT);
        self.largest.as_ref().is_some_and(|it| it.size_bytes >= least)
    }

    pub fn has_large_backend(&self) -> bool {
        self.is_at_risk() || self.largest.as_ref().is_some_and(|it| it.size_bytes >= LARGE)
    }

    pub fn text(&self) -> String {
        match &self.largest {
            Some(it) => {
                format!("the largest backend holds {}, with {}", it.text(), self.room.text())
            }
            None => format!("no backend is large now, with {}", self.room.text()),
        }
    }
}
