//! Host tuning: which settings there are, and what to do about them.

pub mod catalog;
pub mod sysctls;
mod target;
pub mod value;

pub use target::Target;
pub use value::Wanted;
