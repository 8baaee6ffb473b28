//! A process's two nice values, and real-time priority for a thread of ours.
//!
//! Each backend starts a session, so with autogroups it is a scheduling group of its own, and only
//! that group's value counts. Without them, or in a cgroup with the CPU controller, only the process's
//! does. Either can change at any moment, so both are set.

use std::fs;
use std::path::Path;

use nix::errno::Errno;
use numasteer_model::Pid;
use numasteer_model::classes::{Nice, Weighing};
use serde::{Deserialize, Serialize};

use super::limits::MOUNT;
use super::process;
use crate::root::Root;
use crate::{Context, Error, Result};

const CAP_SYS_NICE: u32 = 23;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Priority {
    pub nice: Nice,
    /// `None` unless it has a group to itself.
    pub autogroup: Option<Nice>,
}

pub fn nice(pid: Pid) -> Result<Nice> {
    // SAFETY: it takes no pointer. Unlike the C library's, its result is never -1 on success.
    let result = unsafe { libc::syscall(libc::SYS_getpriority, libc::PRIO_PROCESS, pid.0) };
    let raised =
        Errno::result(result).doing(format_args!("reading the priority of process {pid}"))?;
    Ok(Nice(20 - raised as i8))
}

pub(super) fn set_nice(pid: Pid, Nice(value): Nice) -> Result<()> {
    // SAFETY: it takes no pointer.
    let result = unsafe { libc::setpriority(libc::PRIO_PROCESS, pid.0, value.into()) };
    Errno::result(result).map(drop).doing(format_args!("setting the priority of process {pid}"))
}

impl Priority {
    pub fn of(pid: Pid) -> Result<Self> {
        let leads_session = nix::unistd::getsid(Some(process::raw(pid))) == Ok(process::raw(pid));
        let group = leads_session.then(|| process::read_short(pid, "autogroup").ok()).flatten();
        let autogroup =
            group.and_then(|line| line.split_whitespace().last()?.parse().ok().map(Nice));
        Ok(Self { nice: nice(pid)?, autogroup })
    }

    /// Changes what differs from `present`, and fails unless the kernel then shows it.
    pub fn set(self, pid: Pid, present: Self) -> Result<()> {
        if self.nice != present.nice {
            set_nice(pid, self.nice)?;
        }
        if let Some(Nice(value)) = self.autogroup.filter(|_| self.autogroup != present.autogroup) {
            let path = process::path(pid, "autogroup");
            fs::write(&path, value.to_string()).at(&path)?;
        }
        match Self::of(pid)? == self {
            true => Ok(()),
            false => {
                Err(Error::invalid(format_args!("process {pid}"), "its priority did not change"))
            }
        }
    }
}

/// Which of the two counts for a server's backends, or why neither can be used.
pub fn weighing_for(postmaster: Pid) -> std::result::Result<Weighing, String> {
    let ours = process::status_field(Pid(std::process::id()), "CapEff").ok().flatten();
    let ours = ours.and_then(|mask| u64::from_str_radix(&mask, 16).ok()).unwrap_or(0);
    if ours & 1 << CAP_SYS_NICE == 0 {
        return Err("without root, a priority that is lowered cannot be put back".into());
    }
    // SAFETY: it takes no pointer.
    let policy = unsafe { libc::sched_getscheduler(postmaster.0 as i32) };
    if policy > 0 && policy & libc::SCHED_RESET_ON_FORK == 0 && policy != libc::SCHED_BATCH {
        return Err(
            "the server has a real-time or idle scheduling policy, which knows no weights".into()
        );
    }
    let has_autogroups =
        Root::live().value::<u8>("proc/sys/kernel/sched_autogroup_enabled").is_ok_and(|on| on > 0);
    let membership = process::read(postmaster, "cgroup").map_err(|why| why.to_string())?;
    let handed_down = fs::read_to_string(Path::new(MOUNT).join("cgroup.subtree_control"));
    Ok(match has_autogroups && !has_cpu_cgroup(&membership, &handed_down.unwrap_or_default()) {
        true => Weighing::Autogroup,
        false => Weighing::Nice,
    })
}

/// While it lasts, the calling thread has the lowest real-time priority.
pub(super) struct Unbroken;

impl Unbroken {
    /// `None` where that is not allowed, or an operator has given the daemon another policy.
    pub fn begin() -> Option<Self> {
        // SAFETY: it takes no pointer.
        let is_ordinary = unsafe { libc::sched_getscheduler(0) } == libc::SCHED_OTHER;
        if is_ordinary && set_scheduler(libc::SCHED_FIFO, 1) { Some(Self) } else { None }
    }
}

impl Drop for Unbroken {
    fn drop(&mut self) {
        set_scheduler(libc::SCHED_OTHER, 0);
    }
}

pub(super) fn set_scheduler(policy: libc::c_int, sched_priority: libc::c_int) -> bool {
    // SAFETY: the kernel only reads the parameter, which outlives the call.
    unsafe { libc::sched_setscheduler(0, policy, &libc::sched_param { sched_priority }) == 0 }
}

/// `handed_down` are the controllers that the root of cgroup v2 gives to its children.
fn has_cpu_cgroup(membership: &str, handed_down: &str) -> bool {
    membership.lines().any(|line| match line.splitn(3, ':').collect::<Vec<_>>()[..] {
        [_, _, "/"] => false,
        [_, "", _] => handed_down.split_whitespace().any(|name| name == "cpu"),
        [_, controllers, _] => controllers.split(',').any(|name| name == "cpu"),
        _ => false,
    })
}

#[cfg(test)]
mod tests {
    use super::has_cpu_cgroup;

    #[test]
    fn a_cpu_cgroup_of_either_version_ends_autogroups() {
        assert!(has_cpu_cgroup("0::/system.slice/a.service", "cpuset cpu memory"));
        assert!(has_cpu_cgroup("2:cpu,cpuacct:/docker/1\n0::/", ""));
        assert!(!has_cpu_cgroup("0::/system.slice/a.service", "cpuset memory"));
        assert!(!has_cpu_cgroup("3:cpuset:/a\n2:cpu,cpuacct:/\n0::/a", ""));
    }
}
