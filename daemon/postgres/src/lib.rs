//! Stock PostgreSQL from the outside: finding, launching and reading it.

pub mod account;
pub mod discover;
mod error;
pub mod install;
pub mod launch;
pub mod needs;
pub mod pooler;
pub mod service;
pub mod sql;

pub use error::{Error, Result};
