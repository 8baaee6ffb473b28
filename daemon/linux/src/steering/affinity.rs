//! The CPUs that a process may run on. nix's own set ends at CPU 1023.

use nix::errno::Errno;
use numasteer_model::{CpuSet, Pid};

use super::mask::Mask;
use crate::root::Root;
use crate::{Context, Result};

/// The kernel refuses to fill a mask shorter than its own, whose limit is 8192 today.
const MOST_CPUS: usize = 16_384;

/// The online CPUs that its affinity and its cpuset both allow.
pub fn get(pid: Pid) -> Result<CpuSet> {
    let mut mask = Mask::with_room_for(MOST_CPUS);
    // SAFETY: the kernel writes at most `bytes()` bytes, which is the buffer's length.
    let result = unsafe {
        libc::syscall(libc::SYS_sched_getaffinity, pid.0, mask.bytes(), mask.0.as_mut_ptr())
    };
    Errno::result(result).doing(format_args!("reading the CPUs of process {pid}"))?;
    Ok(mask.ids())
}

/// Its mask as the kernel keeps it, with the CPUs that are offline or only just coming online.
pub fn mask(pid: Pid) -> Result<CpuSet> {
    let list = super::process::status_field(pid, "Cpus_allowed_list")?;
    list.and_then(|list| list.parse().ok()).map_or_else(|| get(pid), Ok)
}

pub fn set(pid: Pid, cpus: &CpuSet) -> Result<()> {
    apply(pid, &Mask::of(cpus))
}

/// Allows every CPU of its cpuset. From Linux 6.2, that has those that come online later too.
pub fn clear(pid: Pid) -> Result<()> {
    let mut mask = Mask::with_room_for(MOST_CPUS);
    mask.0.fill(!0);
    apply(pid, &mask)
}

/// Slots in which a CPU could be added do not count.
pub fn is_any_cpu_offline() -> bool {
    let listed = |name| Root::live().parse::<CpuSet>(&format!("sys/devices/system/cpu/{name}"));
    listed("present") != listed("online")
}

fn apply(pid: Pid, mask: &Mask) -> Result<()> {
    // SAFETY: the kernel reads at most `bytes()` bytes, which is the buffer's length.
    let result =
        unsafe { libc::syscall(libc::SYS_sched_setaffinity, pid.0, mask.bytes(), mask.0.as_ptr()) };
    Errno::result(result).map(drop).doing(format_args!("setting the CPUs of process {pid}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_child_is_pinned_and_freed() {
        let mut child = std::process::Command::new("sleep").arg("60").spawn().unwrap();
        let pid = Pid(child.id());
        let all = get(pid).unwrap();
        let one = CpuSet::single(all.last().unwrap());
        let seen = [set(pid, &one).and_then(|()| get(pid)), clear(pid).and_then(|()| get(pid))];
        child.kill().and_then(|()| child.wait()).unwrap();
        let [pinned, freed] = seen.map(Result::unwrap);
        assert_eq!(pinned, one);
        assert!(all.is_subset(&freed));
    }
}
