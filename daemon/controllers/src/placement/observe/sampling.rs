//! The one sampler, on the CPUs that the working clusters use and at the pace that they need.

use std::collections::BTreeMap;

use numasteer_linux::steering::maps::Segment;
use numasteer_linux::steering::sampler::{RegisterSampler, Sample};
use numasteer_model::status::Pace;
use numasteer_model::{CpuSet, Pid};

#[derive(Default)]
pub struct Sampling {
    sampler: Option<(CpuSet, Result<RegisterSampler, String>)>,
    pub pace: Pace,
    /// Of the full rate.
    pub share: f64,
}

/// What one cluster needs.
pub struct Need {
    pub cpus: CpuSet,
    pub pace: Pace,
    /// Of the full rate.
    pub share: f64,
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

    /// Until the next call.
    pub fn aim(&mut self, needs: &[Need]) {
        let Need { cpus, pace, share } = for_all(needs);
        self.sampler.take_if(|(sampled, _)| *sampled != cpus);
        let (_, sampler) = self.sampler.get_or_insert_with(|| {
            let opened = RegisterSampler::open(&cpus).map_err(|why| why.to_string());
            (cpus, opened)
        });
        (self.pace, self.share) = if sampler.is_ok() { (pace, share) } else { (Pace::Off, 0.0) };
        if let Ok(Err(why)) = sampler.as_mut().map(|sampler| sampler.set_share(share)) {
            log::warn!("{why}");
        }
    }

    pub fn failure(&self) -> Option<&String> {
        self.sampler.as_ref()?.1.as_ref().err()
    }
}

/// While all are idle the sampler stays open, so that `status` can say if it cannot be.
fn for_all(needs: &[Need]) -> Need {
    let is_needed = |pace: &Pace| needs.iter().any(|need| need.pace == *pace);
    let pace = [Pace::Full, Pace::Resting].into_iter().find(is_needed).unwrap_or(Pace::Off);
    let working = || needs.iter().filter(|need| need.pace != Pace::Off);
    let sampled = needs.iter().filter(|need| need.pace != Pace::Off || pace == Pace::Off);
    Need {
        cpus: sampled.flat_map(|need| need.cpus.iter()).collect(),
        share: working().map(|need| need.share).fold(0.0, f64::max),
        pace,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_cpus_of_an_idle_cluster_are_not_interrupted_for_a_busy_one() {
        let needs = [("0-1", Pace::Off, 1.0), ("2", Pace::Resting, 0.1), ("3", Pace::Full, 1.0)]
            .map(|(cpus, pace, share)| Need { cpus: cpus.parse().unwrap(), pace, share });
        let for_first = |count: usize| {
            let Need { cpus, pace, share } = for_all(&needs[..count]);
            (cpus.to_string(), pace, share)
        };
        assert_eq!(for_first(3), ("2-3".into(), Pace::Full, 1.0));
        assert_eq!(for_first(2), ("2".into(), Pace::Resting, 0.1));
        assert_eq!(for_first(1), ("0-1".into(), Pace::Off, 0.0));
    }
}
