//! A process's scheduler slice, from Linux 6.12.
//!
//! The kernel does not say whether a slice is its own choice. So ours are lengths that nobody would
//! type, the daemon's is taken for the kernel's, and any other is the operator's and stays.

use std::time::Duration;

use nix::errno::Errno;
use numasteer_model::Pid;
use numasteer_model::classes::Slice;

use crate::{Context, Error, Result};

/// The kernel's default is 0.7 to 3 ms, by the number of CPUs.
const SHORT: Duration = Duration::from_nanos(500_017);
const LONG: Duration = Duration::from_nanos(5_000_017);
const THIS_THREAD: Pid = Pid(0);

/// Does nothing on an older kernel, or where the operator has chosen a slice or a default.
pub(super) fn set(pid: Pid, slice: Slice) -> Result<()> {
    let mut attributes = attributes(pid)?;
    let present = Duration::from_nanos(attributes.sched_runtime);
    let Some(wanted) = change(slice, present, length(THIS_THREAD)?) else { return Ok(()) };
    attributes.sched_runtime = wanted.as_nanos() as u64;
    // SAFETY: the kernel only reads the attributes, which outlive the call and hold their own size.
    let result = unsafe { libc::syscall(libc::SYS_sched_setattr, pid.0, &raw const attributes, 0) };
    Errno::result(result).doing(format_args!("setting the slice of process {pid}"))?;
    match ours(length(pid)?) == slice {
        true => Ok(()),
        false => Err(Error::invalid(format_args!("process {pid}"), "its slice did not change")),
    }
}

/// `None` if the kernel has no slices.
pub fn of(pid: Pid) -> Result<Option<Slice>> {
    Ok(Some(length(pid)?).filter(|it| !it.is_zero()).map(ours))
}

fn ours(length: Duration) -> Slice {
    match length {
        SHORT => Slice::Short,
        LONG => Slice::Long,
        _ => Slice::Usual,
    }
}

/// The length to ask for, where zero is the kernel's default.
fn change(slice: Slice, present: Duration, default: Duration) -> Option<Duration> {
    let is_free = present == default || ours(present) != Slice::Usual;
    let helps = SHORT < default && default < LONG;
    match slice {
        _ if !is_free || ours(present) == slice => None,
        Slice::Short => helps.then_some(SHORT),
        Slice::Usual => Some(Duration::ZERO),
        Slice::Long => helps.then_some(LONG),
    }
}

fn length(pid: Pid) -> Result<Duration> {
    Ok(Duration::from_nanos(attributes(pid)?.sched_runtime))
}

fn attributes(pid: Pid) -> Result<libc::sched_attr> {
    // SAFETY: it consists of integers.
    let mut attributes: libc::sched_attr = unsafe { std::mem::zeroed() };
    let (to, size) = (&raw mut attributes, size_of::<libc::sched_attr>());
    // SAFETY: the kernel writes at most `size` bytes.
    let result = unsafe { libc::syscall(libc::SYS_sched_getattr, pid.0, to, size, 0) };
    Errno::result(result).doing(format_args!("reading the slice of process {pid}"))?;
    Ok(attributes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_kernels_slice_and_ours_are_changed() {
        let [none, default, by_hand] = [0, 3, 20].map(Duration::from_millis);
        assert_eq!(change(Slice::Long, default, default), Some(LONG));
        assert_eq!(change(Slice::Short, LONG, default), Some(SHORT));
        assert_eq!(change(Slice::Usual, SHORT, default), Some(none));
        assert_eq!(change(Slice::Usual, default, default), None);
        for slice in [Slice::Short, Slice::Usual, Slice::Long] {
            assert_eq!(change(slice, by_hand, default), None);
            assert_eq!(change(slice, by_hand, by_hand), None);
            assert_eq!(change(slice, none, none), None);
        }
        assert_eq!(change(Slice::Usual, LONG, by_hand), Some(none));
    }
}
