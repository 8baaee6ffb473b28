//! Stock PostgreSQL from the outside: finding, launching and reading it.

pub mod account;
pub mod activity;
pub mod attachment;
pub mod buffers;
pub mod catalog;
pub mod discover;
pub mod error;
pub mod estimate;
pub mod install;
pub mod launch;
pub mod lineup;
pub mod lock_file;
pub mod prewarm;
pub mod scratch;
mod selinux;
pub mod service;
pub mod settings;
pub mod sql;
pub mod title;
pub mod vacancy;
pub mod vouch;

pub use error::{Error, Result};
