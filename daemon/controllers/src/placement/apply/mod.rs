//! Making the system calls that change a server, recording each first and reading each back.

mod batch;
pub mod clients;
mod files;
mod heaps;
pub mod held_client;
mod huge;
mod masks;
pub mod mover;
pub mod pages;
pub mod pins;
pub mod undo;
mod unpin;
