//! Working towards a plan: pinning backends, and moving shared and private pages.

pub mod batch;
mod heaps;
pub mod imprint;
pub mod mover;
pub mod pinner;
mod sweep;
