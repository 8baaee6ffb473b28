//! Which of a tenant's relations are worth moving, and which of those go first.
//!
//! A database's home is inherited by all of its relations, but only those that samples have hit are
//! taken there. An archive that nobody reads would cost its whole size and gain nothing.

use std::collections::{BTreeMap, BTreeSet};

use super::samples::{Subject, Target};
use crate::Bytes;
use crate::ids::Oid;
use crate::tunables::TUNABLES;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct ExpectedGain {
    /// The databases in which only the relations that are `read` move.
    pub sifted: BTreeSet<Oid>,
    pub read: BTreeSet<Subject>,
    /// Those that go ahead of the rest, as chosen when the plan was new.
    pub hottest: BTreeSet<Subject>,
}

impl ExpectedGain {
    /// Catalogs are small and read by every backend, if too briefly to be sampled.
    pub fn holds_for(&self, subject: Subject) -> bool {
        let is_sifted = subject.database().is_some_and(|database| self.sifted.contains(&database));
        !is_sifted || self.read.contains(&subject) || Target::Data(subject).is_catalog()
    }

    /// A database whose load is spread over more relations than samples can single out moves whole.
    pub fn note(&mut self, samples: &BTreeMap<Subject, f64>) {
        let is_read = |(_, count): &(&Subject, &f64)| **count >= TUNABLES.benefit.read;
        self.read.extend(samples.iter().filter(is_read).map(|(subject, _)| *subject));
        let mut by_database: BTreeMap<Oid, (f64, f64)> = BTreeMap::new();
        for (&subject, count) in samples {
            let Some(database) = subject.database() else { continue };
            let (missed, all) = by_database.entry(database).or_default();
            *missed += if self.holds_for(subject) { 0.0 } else { *count };
            *all += count;
        }
        let (least, share) = TUNABLES.benefit.missed;
        self.sifted.retain(|database| {
            by_database.get(database).is_none_or(|(missed, all)| *missed < least.max(share * all))
        });
    }

    /// The relations that have far more samples for their size than the mean.
    pub fn rank(&mut self, samples: &BTreeMap<Subject, f64>, size_of: impl Fn(Subject) -> Bytes) {
        let bytes = |subject: &Subject| size_of(*subject).0 as f64;
        let mean = samples.values().sum::<f64>() / samples.keys().map(bytes).sum::<f64>();
        let is_hot = |(subject, count): &(&Subject, &f64)| {
            **count > TUNABLES.benefit.hot * mean * bytes(subject)
        };
        self.hottest = samples.iter().filter(is_hot).map(|(subject, _)| *subject).collect();
    }
}

#[cfg(test)]
mod tests {
    use super::super::samples::Relation;
    use super::*;

    fn table(number: u32) -> Subject {
        Subject::Relation(Relation { database: Oid(1), file: Oid(20_000 + number) })
    }

    fn after(samples: impl IntoIterator<Item = (u32, f64)>) -> ExpectedGain {
        let mut worth = ExpectedGain { sifted: [Oid(1)].into(), ..ExpectedGain::default() };
        worth.note(&samples.into_iter().map(|(number, count)| (table(number), count)).collect());
        worth
    }

    #[test]
    fn a_table_that_nobody_reads_stays_though_a_stray_sample_hits_it() {
        let worth = after([(1, 200.0), (2, 4.0), (3, 1.0)]);
        assert_eq!([1, 2, 3, 4].map(|it| worth.holds_for(table(it))), [true, true, false, false]);
    }

    #[test]
    fn a_database_of_many_lightly_used_tables_moves_whole() {
        assert!(after((0..100).map(|number| (number, 1.0))).holds_for(table(500)));
    }

    #[test]
    fn an_index_goes_before_its_table_and_equals_go_together() {
        let hottest = |sizes: [u64; 2]| {
            let mut worth = ExpectedGain::default();
            let size_of = |subject| Bytes::mib(sizes[usize::from(subject == table(1))]);
            worth.rank(&[(table(0), 60.0), (table(1), 40.0)].into(), size_of);
            Vec::from_iter(worth.hottest)
        };
        assert_eq!(hottest([6, 40]), [table(0)]);
        assert_eq!([hottest([40, 40]), hottest([0, 0])], [[], []]);
    }
}
