//! The sampler, on the CPUs that the server uses and at the pace that it needs.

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
    pub fn drain(&mut self, segment: &Segment, is_backend: &dyn Fn(Pid) -> bool) -> Vec<Sample> {
        match &mut self.sampler {
            Some((_, Ok(sampler))) => sampler.drain(segment, is_backend),
            _ => Vec::new(),
        }
    }

    /// Until the next call.
    pub fn aim(&mut self, cpus: CpuSet, pace: Pace) {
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
