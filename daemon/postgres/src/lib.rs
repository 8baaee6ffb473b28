//! Stock PostgreSQL from the outside: finding, launching and reading it.

pub mod account;
pub mod activity;
pub mod attachment;
pub mod buffers;
pub mod catalog;
pub mod discover;
mod error;
mod estimate;
pub mod install;
pub mod launch;
pub mod lineup;
mod lock_file;
pub mod needs;
pub mod neighbours;
pub mod pooler;
pub mod prewarm;
mod scratch;
mod selinux;
pub mod service;
mod settings;
pub mod sql;
pub mod standby;
pub mod title;
pub mod vacancy;
pub mod vouch;

pub use error::{Error, Result};
