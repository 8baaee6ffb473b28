//! Taking our masks off a server and off the programs that it has started, and no other mask.

use std::fs;

use numasteer_linux::Result;
use numasteer_linux::steering::affinity;
use numasteer_linux::steering::limits::Cpuset;
use numasteer_linux::steering::process::{self, Process};
use numasteer_model::{CpuSet, Pid};

use super::masks::Masks;

/// With no mask of its own to go back to, it follows its cpuset, wherever that goes later.
pub fn restore(pid: Pid, original: Option<&CpuSet>) -> Result<()> {
    match original.map(|cpus| affinity::set(pid, cpus)) {
        // Its cpuset has none of those CPUs any more.
        Some(Err(why)) if why.kind() == std::io::ErrorKind::InvalidInput => affinity::clear(pid),
        Some(outcome) => outcome,
        None => affinity::clear(pid),
    }
}

pub fn unpin(postmaster: Process, masks: &Masks, original: Option<&CpuSet>) -> Result<()> {
    let cpuset = Cpuset::of(postmaster.pid)?.cpus;
    // The postmaster goes first, so that it hands our mask to no more children.
    if masks.explain_server(postmaster, &affinity::get(postmaster.pid)?, &cpuset) {
        restore(postmaster.pid, original)?;
    }
    let (mut theirs, mut programs) = (Vec::new(), Vec::new());
    let mut outcome = Ok(());
    for stat in process::all()?.into_iter().filter_map(|pid| process::stat(pid).ok()) {
        let pid = stat.process.pid;
        if stat.parent != postmaster.pid {
            programs.push(stat);
        } else if let Ok(seen) = affinity::get(pid) {
            if !masks.explain_server(stat.process, &seen, &cpuset) {
                theirs.push((pid, seen));
            } else if let Err(why) = restore(pid, original)
                && stat.process.is_alive()
            {
                outcome = Err(why);
            }
        }
    }
    for program in programs.iter().filter(|stat| stat.process != postmaster) {
        let pid = program.process.pid;
        let ours = |seen: &CpuSet| masks.explain_program(seen, &cpuset);
        let Some(seen) = affinity::get(pid).ok().filter(ours) else { continue };
        let from_the_server = match child_above(pid, postmaster.pid) {
            Some(backend) => !theirs.contains(&(backend, seen)),
            None => is_left_behind(program.process, postmaster),
        };
        for thread in process::threads(pid).into_iter().flatten().filter(|_| from_the_server) {
            if affinity::get(thread).is_ok_and(|seen| ours(&seen)) {
                let _ended_meanwhile = restore(thread, original);
            }
        }
    }
    outcome
}

/// The postmaster's child from which a process descends.
fn child_above(mut pid: Pid, postmaster: Pid) -> Option<Pid> {
    loop {
        match process::stat(pid).ok()?.parent {
            parent if parent == postmaster => return Some(pid),
            parent => pid = parent,
        }
    }
}

/// A program that has outlived its backend still has the server's user, cgroup and directory.
fn is_left_behind(program: Process, postmaster: Process) -> bool {
    let traits = |pid| {
        let cwd = fs::read_link(process::path(pid, "cwd")).ok()?;
        Some((cwd, process::owner(pid).ok()?, fs::read(process::path(pid, "cgroup")).ok()?))
    };
    program.start_ticks > postmaster.start_ticks
        && traits(program.pid).is_some_and(|its| Some(its) == traits(postmaster.pid))
}
