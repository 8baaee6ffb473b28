//! Stock PostgreSQL from the outside: finding, launching and reading it.

pub mod account;
pub mod attachment;
pub mod buffers;
pub mod catalog;
pub mod discover;
mod error;
pub mod install;
pub mod launch;
mod lock_file;
pub mod needs;
pub mod pooler;
pub mod prewarm;
pub mod service;
pub mod sql;
pub mod title;
pub mod vacancy;

pub use error::{Error, Result};
