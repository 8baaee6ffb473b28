//! CPU weights: for each cluster's classes, and for other units. Both have threads of their own,
//! since one waits for PostgreSQL and the other for systemd.

mod family;
mod keeper;
mod usage;
mod worker;

pub use self::worker::{Classes, Task};
pub use crate::neighbours::worker::{Neighbours, Wishes};
