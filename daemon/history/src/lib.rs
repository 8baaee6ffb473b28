//! The history's store: one SQLite database under the state directory.
//!
//! It has a write-ahead log, so that after any crash it reads without a repair, which would be a
//! write. [`Writer`] alone changes its files; [`Reader`] changes none, even as root.

mod files;
mod reader;
mod room;
mod rows;
mod store;
mod writer;

use std::io;
use std::path::PathBuf;

use numasteer_model::Bytes;
use rusqlite::ErrorCode;

pub use self::files::size_on_disk;
pub use self::reader::{Reader, Snapshot};
pub use self::store::Store;
pub use self::writer::Writer;

/// SQLite's `user_version`.
pub const VERSION: u32 = 1;

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("no history is stored in {}", .0.display())]
    Empty(PathBuf),
    #[error("{}: permission denied; run as root, or join the numasteer group to read", .0.display())]
    Denied(PathBuf),
    #[error("the history is of format {0}, from a newer numasteer; this one reads up to {VERSION}")]
    Newer(u32),
    #[error("the history is damaged: {0}")]
    Damaged(String),
    #[error("the disk is nearly full, and its last {} are left to others", .0.human())]
    DiskFull(Bytes),
    #[error("a reader has kept it open for too long")]
    HeldOpen,
    #[error(transparent)]
    Database(rusqlite::Error),
    #[error(transparent)]
    Io(#[from] io::Error),
}

impl From<rusqlite::Error> for Error {
    fn from(error: rusqlite::Error) -> Self {
        match error.sqlite_error_code() {
            // Our statements are fixed, so one that does not fit has met another schema or value.
            None
            | Some(ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase | ErrorCode::Unknown) => {
                Self::Damaged(error.to_string())
            }
            Some(_) => Self::Database(error),
        }
    }
}
