//! Other systemd units on the host: their keys and their status.

mod cpus;
pub(crate) mod keys;
mod status;

pub use self::keys::Neighbour;
pub use self::status::NeighbourStatus;
