//! Working towards a plan: pinning backends, and moving shared and private pages.

pub mod batch;
mod by_hand;
mod heaps;
pub mod imprint;
mod masks;
pub mod mover;
mod pages;
pub mod pinner;
mod sweep;
mod unpin;
