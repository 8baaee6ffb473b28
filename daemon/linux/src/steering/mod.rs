//! Running processes: where they run, what they touch, and where their pages are.

pub mod identity;
pub mod load;
pub mod maps;
pub mod process;
