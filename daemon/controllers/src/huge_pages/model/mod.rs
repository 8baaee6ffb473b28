//! Transparent huge pages for a running server: the keys, the decisions and the status.

mod keys;
mod usage;

pub use self::keys::{HugePagesMode, MemoryPolicy};
pub use self::usage::{Kernel, Obstacle, Usage};

/// A part of the segment that is, or could be, one transparent huge page.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Chunk {
    Huge,
    /// `missing` is untouched or swapped out.
    Small {
        missing: crate::Bytes,
    },
}
