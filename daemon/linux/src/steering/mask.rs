//! The kernel's bit masks of CPUs and nodes, sized at run time.

use libc::c_ulong;
use numasteer_model::idset::{IdSet, Numbered};

pub struct Mask(pub Vec<c_ulong>);

impl Mask {
    pub fn with_room_for(bits: usize) -> Self {
        Self(vec![0; bits.div_ceil(c_ulong::BITS as usize)])
    }

    pub fn of<T: Numbered>(ids: &IdSet<T>) -> Self {
        let mut mask = Self::with_room_for(Self::maxnode(ids));
        for id in ids.iter().map(Into::<u32>::into) {
            mask.0[(id / c_ulong::BITS) as usize] |= 1 << (id % c_ulong::BITS);
        }
        mask
    }

    /// The memory policy calls read one bit fewer than they are told to.
    pub fn maxnode<T: Numbered>(ids: &IdSet<T>) -> usize {
        ids.last().map_or(0, Into::<u32>::into) as usize + 2
    }

    pub fn bytes(&self) -> usize {
        size_of_val(&self.0[..])
    }

    pub fn ids<T: Numbered>(&self) -> IdSet<T> {
        let words = self.0.iter().zip(0..).filter(|(word, _)| **word != 0);
        let bits = |(&word, at): (&c_ulong, u32)| {
            (0..c_ulong::BITS)
                .filter(move |bit| word >> bit & 1 == 1)
                .map(move |bit| at * c_ulong::BITS + bit)
        };
        words.flat_map(bits).map(T::from).collect()
    }
}

#[cfg(test)]
mod tests {
    use numasteer_model::{CpuSet, NodeSet};

    use super::*;

    #[test]
    fn high_ids_survive() {
        let cpus: CpuSet = "0,1023-1025,8191".parse().unwrap();
        assert_eq!(Mask::of(&cpus).ids(), cpus);
    }

    #[test]
    fn the_kernel_reads_the_highest_node_and_stays_inside_the_mask() {
        for highest in [0, 62, 63, 64, 255] {
            let nodes: NodeSet = highest.to_string().parse().unwrap();
            assert_eq!(Mask::maxnode(&nodes), highest + 2);
            assert!(Mask::of(&nodes).bytes() * 8 >= highest + 2);
            assert_eq!(Mask::of(&nodes).ids(), nodes);
        }
    }
}
