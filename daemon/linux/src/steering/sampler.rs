//! Seeing which pages backends work on.
//!
//! A timer on each CPU records the user registers of whatever runs there. A register that points
//! into the segment names a page that the backend is working on. This needs no hardware counter,
//! and sees huge pages. Samples of other programs are dropped at once, and only offsets are kept.

use nix::errno::Errno;
use numasteer_model::status::Pace;
use numasteer_model::{CpuId, CpuSet, Pid};
use perf_event_open_sys::bindings::{self, perf_event_attr};

use super::maps::Segment;
use super::ring::Ring;
use crate::{Context, Error, Result};

/// Not a round number, so that it does not keep step with the scheduler's tick.
const HIGHEST_RATE_A_CPU: usize = 997;
const RESTING_RATE_A_CPU: usize = 199;
const HIGHEST_TOTAL_RATE: usize = 8000;
const LOWEST_RATE_A_CPU: usize = 7;

/// The general registers in the kernel's `perf_regs.h`, and the program counter's place among them.
const REGISTERS: Option<(u64, usize)> = if cfg!(target_arch = "x86_64") {
    Some((0x00ff_01ff, 8))
} else if cfg!(any(target_arch = "aarch64", target_arch = "powerpc64")) {
    Some((0x1_ffff_ffff, 32))
} else {
    None
};

/// A backend on a CPU, at work on one place in the segment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sample {
    pub pid: Pid,
    pub cpu: CpuId,
    pub offset: u64,
}

/// A source of samples. Hardware load sampling would be a second one.
pub trait Sampler {
    /// The samples of the engine since the last call. A process that `is_backend` does not know,
    /// such as one that has ended already, counts if it was running the server's code.
    fn drain(&mut self, segment: &Segment, is_backend: &dyn Fn(Pid) -> bool) -> Vec<Sample>;

    /// A new sampler runs at the full pace.
    fn set_pace(&mut self, pace: Pace) -> Result<()>;
}

pub struct RegisterSampler {
    rings: Vec<(CpuId, Ring)>,
    program_counter: usize,
    full_rate: usize,
    /// On each CPU; 0 while it is off.
    rate: usize,
}

impl RegisterSampler {
    pub fn open(cpus: &CpuSet) -> Result<Self> {
        let (registers, program_counter) = REGISTERS
            .ok_or_else(|| Error::invalid("sampling", "not built for this architecture"))?;
        let rate =
            (HIGHEST_TOTAL_RATE / cpus.len().max(1)).clamp(LOWEST_RATE_A_CPU, HIGHEST_RATE_A_CPU);
        let mut attributes = perf_event_attr {
            size: size_of::<perf_event_attr>() as u32,
            type_: bindings::PERF_TYPE_SOFTWARE,
            config: bindings::PERF_COUNT_SW_CPU_CLOCK.into(),
            sample_type: u64::from(bindings::PERF_SAMPLE_TID)
                | u64::from(bindings::PERF_SAMPLE_REGS_USER),
            sample_regs_user: registers,
            ..Default::default()
        };
        attributes.__bindgen_anon_1.sample_period = period(rate);
        attributes.set_exclude_kernel(1);
        attributes.set_exclude_hv(1);
        // A second and a half of samples; the caller drains them every second.
        let bytes = rate * 12 * (3 + registers.count_ones() as usize);
        let open = |cpu| Ring::open(attributes, cpu, bytes).map(|ring| (cpu, ring));
        let rings = cpus.iter().map(open).collect::<nix::Result<_>>();
        let what = match rings {
            Err(Errno::EACCES | Errno::EPERM) => {
                "sampling needs root (CAP_SYS_ADMIN): perf_event_open"
            }
            _ => "perf_event_open",
        };
        Ok(Self { rings: rings.doing(what)?, program_counter, full_rate: rate, rate })
    }

    /// Samples at this share of the full rate, or at 0 not at all.
    pub fn set_share(&mut self, share: f64) -> Result<()> {
        self.set_rate((self.full_rate as f64 * share).ceil() as usize)
    }

    fn set_rate(&mut self, rate: usize) -> Result<()> {
        if std::mem::replace(&mut self.rate, rate) == rate {
            return Ok(());
        }
        let switch = |(_, ring): &(CpuId, Ring)| {
            ring.set_period(period(rate.max(1)))?;
            ring.set_enabled(rate > 0)
        };
        self.rings.iter().try_for_each(switch).doing("switching the sampler")
    }

    /// As [`Sampler::drain`], with a list for each of several servers' segments. `server_of` gives
    /// a backend's place among them.
    pub fn drain_among(
        &mut self,
        segments: &[&Segment],
        server_of: &dyn Fn(Pid) -> Option<usize>,
    ) -> Vec<Vec<Sample>> {
        let mut samples = vec![Vec::new(); segments.len()];
        for (cpu, ring) in &mut self.rings {
            ring.drain(|record| {
                let Some((pid, registers)) = as_sample(record) else { return };
                let by_code = || only_server_at(*registers.get(self.program_counter)?, segments);
                if let Some(at) = server_of(pid).or_else(by_code) {
                    let sample = |offset| Sample { pid, cpu: *cpu, offset };
                    samples[at].extend(places(registers, segments[at]).map(sample));
                }
            });
        }
        samples
    }
}

impl Sampler for RegisterSampler {
    fn drain(&mut self, segment: &Segment, is_backend: &dyn Fn(Pid) -> bool) -> Vec<Sample> {
        self.drain_among(&[segment], &|pid| is_backend(pid).then_some(0)).pop().unwrap_or_default()
    }

    fn set_pace(&mut self, pace: Pace) -> Result<()> {
        self.set_rate(match pace {
            Pace::Off => 0,
            Pace::Resting => self.full_rate.min(RESTING_RATE_A_CPU),
            Pace::Full => self.full_rate,
        })
    }
}

/// Without address randomisation several servers have their code in one place, which then says nothing.
fn only_server_at(instruction: u64, segments: &[&Segment]) -> Option<usize> {
    let mut servers = (0..segments.len()).filter(|&at| segments[at].code.contains(&instruction));
    servers.next().filter(|_| servers.next().is_none())
}

/// In nanoseconds.
fn period(rate: usize) -> u64 {
    1_000_000_000 / rate as u64
}

/// A sample is a header, the pid and tid, the registers' ABI, and then the registers.
fn as_sample(record: &[u64]) -> Option<(Pid, &[u64])> {
    let first_half = |word: &u64| {
        let [a, b, c, d, ..] = word.to_ne_bytes();
        u32::from_ne_bytes([a, b, c, d])
    };
    let [header, ids, _abi, registers @ ..] = record else { return None };
    (first_half(header) == bindings::PERF_RECORD_SAMPLE).then(|| (Pid(first_half(ids)), registers))
}

/// The offsets that the registers point at. Several pointers into one 4 kB count once: that
/// is half a buffer, whatever size the kernel's pages have.
fn places<'a>(registers: &'a [u64], segment: &'a Segment) -> impl Iterator<Item = u64> + 'a {
    let first_in_its_page = |&(at, address): &(usize, &u64)| {
        registers[..at].iter().all(|earlier| earlier >> 12 != address >> 12)
    };
    (registers.iter().enumerate())
        .filter(|(_, address)| segment.addresses.contains(address))
        .filter(first_in_its_page)
        .map(|(_, address)| address - segment.addresses.start)
}

#[cfg(test)]
mod tests {
    use numasteer_model::Bytes;

    use super::*;

    #[test]
    #[cfg(target_endian = "little")]
    fn samples_are_picked_out_from_other_records() {
        let header = |kind: u32, words: u64| u64::from(kind) | (words * 8) << 48;
        let lost = [header(bindings::PERF_RECORD_LOST, 3), 1, 2];
        let sample = [header(bindings::PERF_RECORD_SAMPLE, 5), 77 | 78 << 32, 2, 10, 20];
        assert_eq!([as_sample(&lost), as_sample(&sample)], [None, Some((Pid(77), &[10, 20][..]))]);
    }

    #[test]
    fn only_pointers_into_the_segment_count_and_each_page_once() {
        let segment = Segment {
            postmaster: Pid(1),
            addresses: 0x10_0000..0x20_0000,
            inode: 1,
            page_size: Bytes::kib(4),
            code: 0..0,
        };
        let [one, two] = [1..5, 3..9].map(|code| Segment { code, ..segment.clone() });
        assert_eq!([2, 4, 8].map(|at| only_server_at(at, &[&one, &two])), [Some(0), None, Some(1)]);
        let registers = [5, 0x10_0010, 0x10_0020, 0x20_0000, 0x18_0000];
        assert_eq!(places(&registers, &segment).collect::<Vec<_>>(), [0x10, 0x8_0000]);
    }
}
