//! From what is desired and what the kernel has confirmed, to what is done next. Nothing here
//! makes a system call or reads a clock: times are given, on any clock that never goes back.

pub mod allowance;
pub mod by_hand;
pub mod files;
pub mod moves;
pub mod pins;
pub mod sweep;
