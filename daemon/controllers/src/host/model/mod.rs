//! Host tuning: which settings there are, and what to do about them.

pub mod catalog;
pub mod drift;
pub mod hugepages;
pub mod journal;
mod kernel_keys;
pub(crate) mod keys;
pub mod knob;
pub mod memory;
pub mod report;
mod resize;
mod salvage;
pub(crate) mod server_settings;
pub(crate) mod status;
pub mod sysctls;
mod target;
pub mod tuned;
pub mod value;

pub use report::{ApplyReport, Plan, RollbackReport, Verification};
pub use target::Target;
pub use value::Wanted;
