//! numasteer's access to the kernel, and the only crate with `unsafe`.

pub mod clock;
pub mod durable;
pub mod error;
pub mod ledger;
pub mod root;
pub mod steering;
pub mod tuning;

pub use error::{Context, Error, Result};
