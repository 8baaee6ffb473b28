//! Some slots' names, and after them their entries, to be compared with an earlier copy.

use super::arrays::Arrays;
use super::layout::{Fields, NAME_BYTES};
use crate::Result;

pub struct SecondCopy {
    bytes: Vec<u8>,
    count: usize,
    entry_bytes: usize,
}

impl SecondCopy {
    /// Neighbours take two pieces together.
    pub fn of_run(arrays: &Arrays, first: usize, count: usize) -> Result<Self> {
        let entry_bytes = arrays.layout.entry_bytes;
        let names = (arrays.name_at(first), count * NAME_BYTES);
        let entries = (arrays.entry_at(first), count * entry_bytes);
        Ok(Self { bytes: arrays.segment.read_ranges(&[names, entries])?, count, entry_bytes })
    }

    pub fn of_each(arrays: &Arrays, slots: &[usize]) -> Result<Self> {
        let entry_bytes = arrays.layout.entry_bytes;
        let names = slots.iter().map(|&slot| (arrays.name_at(slot), NAME_BYTES));
        let entries = slots.iter().map(|&slot| (arrays.entry_at(slot), entry_bytes));
        let bytes = arrays.segment.read_ranges(&Vec::from_iter(names.chain(entries)))?;
        Ok(Self { bytes, count: slots.len(), entry_bytes })
    }

    /// The name and the entry, by their place among those that were copied.
    pub fn at(&self, place: usize) -> (Fields<'_>, Fields<'_>) {
        let (names, entries) = self.bytes.split_at(self.count * NAME_BYTES);
        let name = &names[place * NAME_BYTES..][..NAME_BYTES];
        (Fields(name), Fields(&entries[place * self.entry_bytes..][..self.entry_bytes]))
    }
}
