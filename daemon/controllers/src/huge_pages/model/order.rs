//! The order in which chunks are collapsed: hottest first, and neighbours together.
//!
//! Neighbours mostly lie side by side in physical memory too. Collapsed one after another, they
//! free whole 2 MB blocks, which become the next huge pages. Scattered, each takes a new block.

use std::cmp::Reverse;

/// The mean usage count of some of a chunk's buffers, from 0 to 5.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Heat(pub f32);

impl Heat {
    /// Above any buffer's: every backend uses what is not a buffer.
    pub const STRUCTURES: Self = Self(100.0);
    /// A smaller difference may only be the chance of which buffers were looked at.
    const NOISE: f32 = 1.0;
}

/// Takes the chunks in address order, and returns them with the first to be collapsed last.
pub fn queue(chunks: &[(u64, Heat)]) -> Vec<u64> {
    let mut runs: Vec<(Heat, Vec<u64>)> = Vec::new();
    for &(index, Heat(heat)) in chunks {
        match runs.last_mut() {
            Some((Heat(mean), run)) if (heat - *mean).abs() < Heat::NOISE => {
                run.push(index);
                *mean += (heat - *mean) / run.len() as f32;
            }
            _ => runs.push((Heat(heat), vec![index])),
        }
    }
    runs.sort_by_key(|(heat, _)| Reverse((heat.0 / Heat::NOISE).round() as u32));
    runs.into_iter().flat_map(|(_, run)| run).rev().collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn order(heats: &[f32]) -> Vec<u64> {
        let chunks = Vec::from_iter((0..).zip(heats.iter().copied().map(Heat)));
        queue(&chunks).into_iter().rev().collect()
    }

    #[test]
    fn chunks_of_like_heat_go_in_address_order() {
        assert_eq!(order(&[3.4, 3.8, 3.1, 3.6, 4.1, 3.3]), [0, 1, 2, 3, 4, 5]);
    }

    #[test]
    fn hotter_chunks_go_first_even_among_cold_neighbours() {
        let structures = Heat::STRUCTURES.0;
        assert_eq!(order(&[1.0, 0.9, 5.0, 1.1, 2.9, 3.1, structures]), [6, 2, 4, 5, 0, 1, 3]);
    }
}
