//! Working towards a plan: pinning backends, and moving shared and private pages.

pub mod batch;
pub mod heaps;
pub mod imprint;
pub mod pinner;
pub mod sweep;
