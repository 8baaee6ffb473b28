//! Everything that numasteer changes, one controller a folder, and the runtime that drives them.
//!
//! A folder's `model/` has the controller's keys and decisions. It is compiled into
//! `numasteer-model`, which cannot do I/O.

pub mod activity;
pub mod classes;
pub mod clusters;
mod controller;
pub mod host;
pub mod huge_pages;
pub mod memory_guard;
pub mod neighbours;
pub mod packets;
pub mod placement;
pub mod poolers;
mod registry;
pub mod runtime;
pub mod standby;
pub mod threads;
pub mod watch;

pub use self::controller::Controller;
pub use self::registry::{REGISTRY, facts, series};
