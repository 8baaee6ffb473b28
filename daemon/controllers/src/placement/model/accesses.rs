//! The recent samples, summed up: how much is remote, between which nodes, and on what.

use std::collections::BTreeMap;
use std::time::Duration;

use super::samples::{Subject, Target, Touch};
use crate::NodeId;
use crate::status::{Access, Pace};
use crate::tunables::TUNABLES;

#[derive(Clone, Copy, Debug, Default)]
struct Count {
    all: f64,
    remote: f64,
}

#[derive(Clone, Debug, Default)]
pub struct Accesses {
    targets: BTreeMap<Target, Count>,
    /// Data accesses, from a CPU's node to the memory's.
    routes: BTreeMap<(NodeId, NodeId), f64>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Heat<T> {
    pub of: T,
    pub share: f64,
    pub remote_share: f64,
}

impl Accesses {
    pub fn add(&mut self, touches: &[Touch], elapsed: Duration, pace: Pace) {
        let data = touches.iter().filter(|touch| matches!(touch.target, Target::Data(_)));
        let rate = data.clone().count() as f64 / elapsed.as_secs_f64().max(0.1);
        let longest = if pace == Pace::Resting {
            TUNABLES.shares.resting_memory_seconds
        } else {
            TUNABLES.shares.memory_seconds.1
        };
        let memory = (TUNABLES.shares.samples_kept / rate.max(1e-9))
            .clamp(TUNABLES.shares.memory_seconds.0, longest);
        let factor = (-elapsed.as_secs_f64() / memory).exp();
        self.targets.retain(|_, count| {
            *count = Count { all: count.all * factor, remote: count.remote * factor };
            count.all > TUNABLES.shares.faded
        });
        self.routes.retain(|_, count| {
            *count *= factor;
            *count > TUNABLES.shares.faded
        });
        for touch in touches {
            let count = self.targets.entry(touch.target).or_default();
            count.all += 1.0;
            count.remote += if touch.cpu_node == touch.memory_node { 0.0 } else { 1.0 };
        }
        for touch in data {
            *self.routes.entry((touch.cpu_node, touch.memory_node)).or_default() += 1.0;
        }
    }

    pub fn remote_share_of_data(&self) -> Option<f64> {
        share(self.sum(|target| matches!(target, Target::Data(_))))
    }

    pub fn remote_share_of_all(&self) -> Option<f64> {
        share(self.sum(|_| true))
    }

    pub fn routes(&self) -> Vec<Access> {
        let all: f64 = self.routes.values().sum();
        let routes = self.routes.iter().filter(|_| all >= TUNABLES.shares.fewest_samples);
        routes
            .map(|(&(cpu_node, memory_node), count)| Access {
                cpu_node,
                memory_node,
                share: count / all,
            })
            .collect()
    }

    /// Each with its share of the data accesses.
    pub fn hottest_subjects(&self, most: usize) -> Vec<Heat<Subject>> {
        let subject =
            |target| if let Target::Data(subject) = target { Some(subject) } else { None };
        self.hottest(subject, self.sum(|target| subject(target).is_some()), most)
    }

    /// Each with its share of all accesses.
    pub fn hottest_regions(&self, most: usize) -> Vec<Heat<Option<usize>>> {
        let region = |target| if let Target::Shared(region) = target { Some(region) } else { None };
        self.hottest(region, self.sum(|_| true), most)
    }

    fn hottest<T>(
        &self,
        pick: impl Fn(Target) -> Option<T>,
        whole: Count,
        most: usize,
    ) -> Vec<Heat<T>> {
        let heat = |(&target, count): (&Target, &Count)| {
            Some(Heat {
                of: pick(target)?,
                share: count.all / whole.all,
                remote_share: count.remote / count.all,
            })
        };
        let mut heats: Vec<_> = self
            .targets
            .iter()
            .filter(|_| whole.all >= TUNABLES.shares.fewest_samples)
            .filter_map(heat)
            .collect();
        heats.sort_by(|a, b| b.share.total_cmp(&a.share));
        heats.truncate(most);
        heats
    }

    fn sum(&self, counts: impl Fn(Target) -> bool) -> Count {
        let counted = self.targets.iter().filter(|(target, _)| counts(**target));
        counted.fold(Count::default(), |sum, (_, count)| Count {
            all: sum.all + count.all,
            remote: sum.remote + count.remote,
        })
    }
}

fn share(count: Count) -> Option<f64> {
    (count.all >= TUNABLES.shares.fewest_samples).then(|| count.remote / count.all)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Pid;

    #[test]
    fn shares_need_samples_and_become_unknown_when_they_stop() {
        let touch = |memory: u32, target| Touch {
            pid: Pid(1),
            cpu_node: NodeId(0),
            memory_node: NodeId(memory),
            target,
        };
        let data = Target::Data(Subject::Range(3));
        let (mut accesses, second) = (Accesses::default(), Duration::from_secs(1));
        assert_eq!(accesses.remote_share_of_data(), None);
        let touches = [
            vec![touch(0, data); 75],
            vec![touch(1, data); 25],
            vec![touch(1, Target::Shared(None)); 100],
        ];
        accesses.add(&touches.concat(), second, Pace::Full);
        assert_eq!(
            (accesses.remote_share_of_data(), accesses.remote_share_of_all()),
            (Some(0.25), Some(0.625))
        );
        assert_eq!(
            accesses.routes().iter().map(|route| route.share).collect::<Vec<_>>(),
            [0.75, 0.25]
        );
        accesses.add(&[], 30 * second, Pace::Full);
        assert_eq!((accesses.remote_share_of_data(), accesses.routes()), (None, vec![]));
    }
}
