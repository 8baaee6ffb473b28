//! Rows from the segment: its status array, its application names, its `PGPROC`s and its locks.
//! Query text and table data are never read, and nothing stays mapped or open.
//!
//! The server's user can write anything there, so every pointer is checked before it is followed.

mod arrays;
mod holders;
mod layout;
mod proof;
mod reader;
mod second_copy;
mod wait_events;

pub use self::proof::{is_known, prove};
pub use self::reader::Reader;
