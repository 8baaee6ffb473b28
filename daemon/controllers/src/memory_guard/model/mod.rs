//! The memory guard: its keys, its decisions and its status.

mod room;

pub use self::room::{Room, Scope};
