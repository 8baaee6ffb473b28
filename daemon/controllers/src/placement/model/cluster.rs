//! Finding sets of backends that keep to their own data.
//!
//! Every backend starts as a cluster of one. A cluster is *distinct* when a good part of its
//! samples fall on subjects that hardly anyone else touches. In each round, every cluster that is
//! not distinct joins the one with which it has most in common, until nothing changes.
//!
//! Comparing all pairs would be quadratic. Instead each subject names its largest regular user,
//! and a cluster votes for the users that its subjects name. A tenant's subjects all name the same
//! one, so their votes add up, and outweigh a lookup table that every tenant reads.

use std::collections::HashMap;

use super::samples::Subject;
use crate::tunables::TUNABLES;

const MOST_ROUNDS: usize = 12;

#[derive(Clone, Copy)]
struct Use {
    cluster: u32,
    subject: u32,
    count: f32,
}

/// For each profile, the distinct cluster that it is in, if any. Clusters are numbered by one of
/// their profiles.
pub fn distinct_clusters(profiles: &[&[(Subject, f32)]]) -> Vec<Option<usize>> {
    let mut numbers: HashMap<Subject, u32> = HashMap::new();
    let mut uses = Vec::with_capacity(profiles.iter().map(|profile| profile.len()).sum());
    for (cluster, profile) in (0..).zip(profiles) {
        for &(subject, count) in *profile {
            let next = numbers.len() as u32;
            uses.push(Use { cluster, subject: *numbers.entry(subject).or_insert(next), count });
        }
    }
    let mut parents: Vec<u32> = (0..profiles.len() as u32).collect();
    let mut census = Census::of(&uses, profiles.len(), numbers.len());
    for _ in 0..MOST_ROUNDS {
        let joins = census.joins(&uses);
        if joins.is_empty() {
            break;
        }
        for (cluster, other) in joins {
            let (cluster, other) = (root(&mut parents, cluster), root(&mut parents, other));
            parents[cluster as usize] = other;
        }
        uses = merged(uses, &mut parents);
        census = Census::of(&uses, profiles.len(), numbers.len());
    }
    let cluster_of =
        |profile| Some(root(&mut parents, profile) as usize).filter(|&at| census.distinct[at]);
    (0..profiles.len() as u32).map(cluster_of).collect()
}

struct Census {
    distinct: Vec<bool>,
    /// For each subject, its two largest regular users.
    named: Vec<[Option<u32>; 2]>,
}

impl Census {
    fn of(uses: &[Use], clusters: usize, subjects: usize) -> Self {
        let mut size = vec![0.0; clusters];
        let (mut heat, mut heaviest) = (vec![0.0; subjects], vec![0.0f32; subjects]);
        for one in uses {
            size[one.cluster as usize] += one.count;
            heat[one.subject as usize] += one.count;
            heaviest[one.subject as usize] = heaviest[one.subject as usize].max(one.count);
        }
        let mut owned = vec![0.0; clusters];
        let mut named = vec![[None; 2]; subjects];
        for one in uses {
            let (cluster, subject) = (one.cluster as usize, one.subject as usize);
            if one.count
                >= (TUNABLES.grouping.owned.0 * heat[subject]).max(TUNABLES.grouping.owned.1)
            {
                owned[cluster] += one.count;
            }
            let outranks =
                |other: Option<u32>| other.is_none_or(|other| size[cluster] > size[other as usize]);
            let [first, second] = named[subject];
            if one.count >= TUNABLES.grouping.regular * heaviest[subject] && outranks(second) {
                let us = Some(one.cluster);
                named[subject] = if outranks(first) { [us, first] } else { [first, us] };
            }
        }
        let distinct = |(owned, size): (&f32, &f32)| {
            *owned >= (TUNABLES.grouping.distinct.0 * size).max(TUNABLES.grouping.distinct.1)
        };
        Self { distinct: owned.iter().zip(&size).map(distinct).collect(), named }
    }

    /// `uses` must have each cluster's entries together.
    fn joins(&self, uses: &[Use]) -> Vec<(u32, u32)> {
        let mut votes = vec![0.0f32; self.distinct.len()];
        let mut joins = Vec::new();
        for own in uses.chunk_by(|a, b| a.cluster == b.cluster) {
            let cluster = own[0].cluster;
            if self.distinct[cluster as usize] {
                continue;
            }
            let choice = |one: &Use| {
                self.named[one.subject as usize].into_iter().flatten().find(|&user| user != cluster)
            };
            let mut best: Option<u32> = None;
            for (other, count) in own.iter().filter_map(|one| Some((choice(one)?, one.count))) {
                // The root keeps one very hot subject from outvoting many that agree.
                votes[other as usize] += count.sqrt();
                if best.is_none_or(|best| votes[other as usize] > votes[best as usize]) {
                    best = Some(other);
                }
            }
            own.iter().filter_map(choice).for_each(|other| votes[other as usize] = 0.0);
            joins.extend(best.map(|other| (cluster, other)));
        }
        joins
    }
}

fn merged(mut uses: Vec<Use>, parents: &mut [u32]) -> Vec<Use> {
    for one in &mut uses {
        one.cluster = root(parents, one.cluster);
    }
    uses.sort_unstable_by_key(|one| u64::from(one.cluster) << 32 | u64::from(one.subject));
    uses.dedup_by(|next, kept| {
        let same = (next.cluster, next.subject) == (kept.cluster, kept.subject);
        if same {
            kept.count += next.count;
        }
        same
    });
    uses
}

fn root(parents: &mut [u32], mut cluster: u32) -> u32 {
    while parents[cluster as usize] != cluster {
        parents[cluster as usize] = parents[parents[cluster as usize] as usize];
        cluster = parents[cluster as usize];
    }
    cluster
}

#[cfg(test)]
mod tests {
    use super::*;

    fn clusters(profiles: &[&[(u32, f32)]]) -> Vec<Option<usize>> {
        let by_subject = |profile: &&[(u32, f32)]| -> Vec<_> {
            profile.iter().map(|&(range, count)| (Subject::Range(range), count)).collect()
        };
        let profiles: Vec<_> = profiles.iter().map(by_subject).collect();
        distinct_clusters(&profiles.iter().map(Vec::as_slice).collect::<Vec<_>>())
    }

    #[test]
    fn a_common_table_and_a_stray_sample_do_not_join_two_tenants() {
        let found = clusters(&[
            &[(1, 40.0), (2, 30.0), (9, 30.0), (3, 1.0)],
            &[(1, 20.0), (2, 20.0), (9, 20.0)],
            &[(3, 25.0), (4, 20.0), (9, 20.0)],
            &[(3, 20.0), (4, 15.0), (9, 15.0)],
        ]);
        assert!(found[0].is_some() && found[2].is_some());
        assert_eq!((found[0], found[2]), (found[1], found[3]));
        assert_ne!(found[0], found[2]);
    }

    #[test]
    fn backends_on_the_same_data_are_one_cluster() {
        let found =
            clusters(&[&[(1, 40.0), (2, 5.0)], &[(1, 9.0), (2, 50.0)], &[(1, 30.0), (2, 30.0)]]);
        assert!(found[0].is_some() && found.iter().all(|cluster| *cluster == found[0]));
    }

    #[test]
    fn a_few_samples_prove_nothing() {
        assert_eq!(clusters(&[&[(1, 4.0)], &[(2, 5.0)], &[]]), [None; 3]);
    }
}
