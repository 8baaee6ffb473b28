//! The one sampler, on the CPUs that the working clusters use and at the pace that they need.

use std::collections::BTreeMap;

use numasteer_linux::steering::maps::Segment;
use numasteer_linux::steering::sampler::{RegisterSampler, Sample, Sampler};
use numasteer_model::status::Pace;
use numasteer_model::{CpuSet, Pid};

#[derive(Default)]
pub struct Sampling {
    sampler: Option<(CpuSet, Result<RegisterSampler, String>)>,
    pub pace: Pace,
}

impl Sampling {
    /// A list for each segment. `backends` gives the place of each known process's among them.
    pub fn drain(
        &mut self,
        segments: &[&Segment],
        backends: &BTreeMap<Pid, usize>,
    ) -> Vec<Vec<Sample>> {
        match &mut self.sampler {
            Some((_, Ok(sampler))) => {
                sampler.drain_among(segments, &|pid| backends.get(&pid).copied())
            }
            _ => vec![Vec::new(); segments.len()],
        }
    }

    /// Until the next call. Each cluster gives its CPUs and its pace.
    pub fn aim(&mut self, needs: &[(CpuSet, Pace)]) {
        let (cpus, pace) = for_all(needs);
        self.sampler.take_if(|(sampled, _)| *sampled != cpus);
        let (_, sampler) = self.sampler.get_or_insert_with(|| {
            let opened = RegisterSampler::open(&cpus).map_err(|why| why.to_string());
            (cpus, opened)
        });
        self.pace = if sampler.is_ok() { pace } else { Pace::Off };
        if let Ok(Err(why)) = sampler.as_mut().map(|sampler| sampler.set_pace(pace)) {
            log::warn!("{why}");
        }
    }

    pub fn failure(&self) -> Option<&String> {
        self.sampler.as_ref()?.1.as_ref().err()
    }
}

/// While all are idle the sampler stays open, so that `status` can say if it cannot be.
fn for_all(needs: &[(CpuSet, Pace)]) -> (CpuSet, Pace) {
    let is_needed = |pace: &Pace| needs.iter().any(|(_, needed)| needed == pace);
    let pace = [Pace::Full, Pace::Resting].into_iter().find(is_needed).unwrap_or(Pace::Off);
    let working = needs.iter().filter(|(_, needed)| *needed != Pace::Off || pace == Pace::Off);
    (working.flat_map(|(cpus, _)| cpus.iter()).collect(), pace)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_cpus_of_an_idle_cluster_are_not_interrupted_for_a_busy_one() {
        let needs = [("0-1", Pace::Off), ("2", Pace::Resting), ("3", Pace::Full)];
        let (cpus, pace) = for_all(&needs.map(|(cpus, pace)| (cpus.parse().unwrap(), pace)));
        assert_eq!((cpus.to_string(), pace), ("2-3".into(), Pace::Full));
    }
}
