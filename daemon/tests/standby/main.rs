//! A standby beside a real primary, through every fault that takes no second node.

mod answers;
mod deleting;
mod faults;
mod no_daemon;
mod operator;
mod pair;
mod primarys_safety;
mod small_disk;
