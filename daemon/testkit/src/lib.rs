//! One way for tests to make a server, a daemon and a wait.

mod cluster;
mod command;
mod enclosure;
pub mod launched;
mod port;
mod site;
mod wait;

pub use cluster::{Cluster, Place, programs_of};
pub use command::{assert_fails, can_weigh, complaint, program, run, send};
pub use enclosure::Enclosure;
pub use port::free_port;
pub use site::{PLAIN, Site};
pub use wait::{wait_for, wait_until};
