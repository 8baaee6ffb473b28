//! CPU weights and CPUs for other systemd units.

pub mod drop_ins;
pub mod limits;
mod units;
pub mod worker;
