//! Turning what the kernel and PostgreSQL say into an observation. Nothing here changes anything.

mod backends;
mod clients;
mod connections;
pub mod host;
pub mod memory_limits;
mod page_nodes;
mod private_locality;
pub mod sampling;
pub mod server;
mod sql;
pub mod touches;

/// A cheap, evenly spread sequence for choosing what to look at: the multiples of the golden ratio.
#[derive(Default)]
pub struct Draws(u64);

impl Draws {
    pub fn below(&mut self, bound: u64) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        ((u128::from(self.0) * u128::from(bound)) >> 64) as u64
    }
}
