//! Transparent huge pages for a running server: the keys, the decisions and the status.

mod chunks;
mod keys;
mod nodes;
mod order;
mod room;
mod status;
mod throttle;
mod usage;

pub use self::chunks::{Chunk, Chunks, Margin, Signs};
pub use self::keys::HugePagesMode;
pub use self::nodes::{Placement, node_for};
pub use self::order::Heat;
pub use self::room::{NodeRoom, Room};
pub use self::status::{Hold, HugePagesStatus, State, Wait};
pub use self::throttle::{Attempt, Outcome, Throttle, duty};
pub use self::usage::{Kernel, Obstacle, Usage};
