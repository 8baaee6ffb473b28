//! CPU weights: for each cluster's classes, and for other units. Both have threads of their own,
//! since one waits for PostgreSQL and the other for systemd.

mod classes;
mod family;
mod keeper;
mod neighbours;
mod usage;

pub use self::classes::{Classes, Task};
pub use self::neighbours::{Neighbours, Wishes};
