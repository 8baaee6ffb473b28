//! The memory guard: its key, its decisions and its status.

mod backend;
mod finding;
mod keys;
mod limits;
mod room;
mod shortage;
mod signals;
#[cfg(test)]
mod simulation;
mod status;

pub use self::backend::{Backend, Growth, LEAST_TO_END};
pub use self::finding::Footprint;
pub use self::keys::GuardMode;
pub use self::limits::LimitWatch;
pub use self::room::{Room, Scope};
pub use self::shortage::{Held, LONGEST_WAIT, RoomWatch, SHORTEST_WAIT, Verdict};
pub use self::signals::{Signals, Standing, Step};
pub use self::status::{Action, Count, GuardStatus, Holder, Reason, RoomLeft, Shortage};
