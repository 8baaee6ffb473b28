//! Which of a server's processes get the CPU first.

mod catalog;
mod class;
pub mod crowding;
pub(crate) mod keys;
mod names;
mod pattern;
mod slice;
mod status;
mod weigher;
mod weight;

pub use self::catalog::Catalog;
pub use self::class::{BackendKind, Class, classify};
pub use self::names::Names;
pub use self::slice::Slice;
pub use self::status::{ClassStatus, Weighing, WeightsStatus};
pub use self::weigher::{Member, Members, Weigher};
pub use self::weight::{Nice, Weight};

/// What reports call the processes that are in no class.
pub const NO_CLASS: &str = "(none)";
