//! What /proc says about one process.

pub mod exit;
pub mod lifeline;
pub mod usage;

use std::fs::{self, File};
use std::io::{ErrorKind, Read};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::time::Duration;

use nix::unistd::{SysconfVar, Uid, sysconf};
use numasteer_model::{CpuId, Pid};
use procfs_core::FromRead;
use procfs_core::process::Schedstat;
use serde::{Deserialize, Serialize};
use sysinfo::{ProcessRefreshKind, ProcessesToUpdate, System};

use crate::root::Root;
use crate::{Context, Error, Result};

/// A process, told apart from any later one that is given its pid.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Process {
    pub pid: Pid,
    /// Clock ticks from boot to its start.
    pub start_ticks: u64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Stat {
    pub process: Process,
    pub parent: Pid,
    pub zombie: bool,
    pub cpu_time: Duration,
    /// The CPU time of the children that it has reaped.
    pub children_cpu_time: Duration,
    pub last_cpu: CpuId,
}

/// The scheduler's account of a process since it started.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct CpuTimes {
    pub ran: Duration,
    /// Time on a run queue; `None` on a kernel that does not count it.
    pub waited: Option<Duration>,
}

impl Process {
    pub fn find(pid: Pid) -> Result<Self> {
        stat(pid).map(|stat| stat.process)
    }

    pub fn is_alive(&self) -> bool {
        stat(self.pid).is_ok_and(|stat| stat.process == *self && !stat.zombie)
    }

    /// When it started, in seconds since 1970 by today's clock.
    pub fn unix_start_time(&self) -> u64 {
        System::boot_time() + ticks(self.start_ticks).as_secs()
    }

    /// Sends `signal`, unless the pid has passed to another process.
    pub fn signal(&self, signal: nix::sys::signal::Signal) -> Result<()> {
        if !self.is_alive() {
            return Ok(());
        }
        nix::sys::signal::kill(raw(self.pid), signal)
            .doing(format_args!("sending {signal} to process {}", self.pid))
    }
}

/// Start times count from this boot, so a stored [`Process`] means nothing under another.
pub fn boot_id() -> Result<String> {
    Root::live().value("proc/sys/kernel/random/boot_id")
}

pub(crate) fn raw(pid: Pid) -> nix::unistd::Pid {
    nix::unistd::Pid::from_raw(pid.0 as i32)
}

pub fn path(pid: Pid, file: &str) -> PathBuf {
    format!("/proc/{pid}/{file}").into()
}

/// One of its files, whole.
pub fn read(pid: Pid, file: &str) -> Result<String> {
    Root::live().read_exactly(&format!("proc/{pid}/{file}"), u64::MAX)
}

/// Reads a short file in one call; these are polled for many processes.
pub(super) fn read_short(pid: Pid, file: &str) -> Result<String> {
    let path = path(pid, file);
    let mut buffer = [0; 1024];
    let length = File::open(&path).and_then(|mut file| file.read(&mut buffer)).at(&path)?;
    Ok(String::from_utf8_lossy(&buffer[..length]).into_owned())
}

pub(crate) fn ticks(count: u64) -> Duration {
    let per_second = sysconf(SysconfVar::CLK_TCK).ok().flatten().unwrap_or(100);
    Duration::from_secs_f64(count as f64 / per_second as f64)
}

pub fn stat(pid: Pid) -> Result<Stat> {
    parse_stat(pid, &read_short(pid, "stat")?)
        .ok_or_else(|| Error::invalid(path(pid, "stat").display(), "unexpected format"))
}

fn parse_stat(pid: Pid, text: &str) -> Option<Stat> {
    let stat = procfs_core::process::Stat::from_read(text.as_bytes()).ok()?;
    Some(Stat {
        process: Process { pid, start_ticks: stat.starttime },
        parent: Pid(stat.ppid.try_into().ok()?),
        zombie: matches!(stat.state, 'Z' | 'X'),
        cpu_time: ticks(stat.utime + stat.stime),
        children_cpu_time: ticks((stat.cutime + stat.cstime).try_into().ok()?),
        last_cpu: CpuId(stat.processor?.try_into().ok()?),
    })
}

pub fn cpu_times(pid: Pid) -> Result<CpuTimes> {
    match TimesFile::open(pid).and_then(|file| file.read()) {
        Some(times) => Ok(times),
        None => stat(pid).map(|stat| CpuTimes { ran: stat.cpu_time, waited: None }),
    }
}

/// A process's `schedstat`. Opening it costs several times what reading it does.
pub struct TimesFile(File);

impl TimesFile {
    /// `None` on a kernel that has no such file, too.
    pub fn open(pid: Pid) -> Option<Self> {
        File::open(path(pid, "schedstat")).ok().map(Self)
    }

    /// `None` once the process has ended, even if another has its pid.
    pub fn read(&self) -> Option<CpuTimes> {
        let mut buffer = [0; 64];
        let length = self.0.read_at(&mut buffer, 0).ok()?;
        let times = Schedstat::from_read(&buffer[..length]).ok()?;
        let [ran, waited] = [times.sum_exec_runtime, times.run_delay].map(Duration::from_nanos);
        Some(CpuTimes { ran, waited: Some(waited) })
    }
}

/// One line of `status`, without its name.
pub(super) fn status_field(pid: Pid, name: &str) -> Result<Option<String>> {
    let value = |line: &str| Some(line.strip_prefix(name)?.strip_prefix(':')?.trim().into());
    Ok(read(pid, "status")?.lines().find_map(value))
}

/// The memory that its page tables take. The kernel keeps the count, so no page is walked.
pub fn page_tables(pid: Pid) -> Result<numasteer_model::Bytes> {
    (status_field(pid, "VmPTE")?.and_then(|size| size.parse().ok()))
        .ok_or_else(|| Error::invalid(path(pid, "status").display(), "no VmPTE line"))
}

/// The real user, which unlike the owner of /proc/PID holds for undumpable processes too.
pub fn owner(pid: Pid) -> Result<Uid> {
    (status_field(pid, "Uid")?.and_then(|ids| ids.split_whitespace().next()?.parse().ok()))
        .map(Uid::from_raw)
        .ok_or_else(|| Error::invalid(path(pid, "status").display(), "no Uid line"))
}

/// The pid by which it knows itself, which in a pid namespace is not the one that we see.
pub fn own_pid(pid: Pid) -> Result<Pid> {
    let pids = status_field(pid, "NSpid")?;
    Ok(pids.and_then(|pids| pids.split_whitespace().last()?.parse().ok()).map_or(pid, Pid))
}

/// Every process on the host.
pub fn all() -> Result<Vec<Pid>> {
    numbered("/proc".into())
}

/// Each has CPUs of its own, and takes a pid's place in the calls that read and set them.
pub fn threads(pid: Pid) -> Result<Vec<Pid>> {
    numbered(path(pid, "task"))
}

fn numbered(dir: PathBuf) -> Result<Vec<Pid>> {
    let entries = fs::read_dir(&dir).at(&dir)?.flatten();
    Ok(entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok().map(Pid)).collect())
}

pub fn arguments(pid: Pid) -> Result<Vec<String>> {
    Ok(read(pid, "cmdline")?.split_terminator('\0').map(String::from).collect())
}

/// What `ps` shows for a process that rewrites its command line.
pub fn title(pid: Pid) -> Result<String> {
    Ok(read_short(pid, "cmdline")?.split('\0').next().unwrap_or_default().trim_end().into())
}

/// The program's path, also after an upgrade has replaced the file.
pub fn executable(pid: Pid) -> Result<PathBuf> {
    let link = path(pid, "exe");
    let target = fs::read_link(&link).at(&link)?;
    let replaced = target.to_str().and_then(|path| path.strip_suffix(" (deleted)"));
    Ok(replaced.map(PathBuf::from).unwrap_or(target))
}

/// The children of a process that has one thread.
pub fn children(parent: Pid) -> Result<Vec<Pid>> {
    match read(parent, &format!("task/{parent}/children")) {
        Ok(text) => Ok(text.split(' ').filter_map(|pid| pid.parse().ok().map(Pid)).collect()),
        // Without CONFIG_PROC_CHILDREN every process has to be asked.
        Err(error) if error.kind() == ErrorKind::NotFound => {
            let is_child = |pid: &Pid| stat(*pid).is_ok_and(|stat| stat.parent == parent);
            Ok(all()?.into_iter().filter(is_child).collect())
        }
        Err(error) => Err(error),
    }
}

/// The processes with one of these names whose parent has none of them.
pub fn eldest_named(names: &[&str]) -> Vec<Pid> {
    // Otherwise sysinfo keeps a descriptor open for every process on the host.
    sysinfo::set_open_files_limit(0);
    let mut system = System::new();
    let only_names = ProcessRefreshKind::nothing().without_tasks();
    system.refresh_processes_specifics(ProcessesToUpdate::All, true, only_names);
    let named = |process: &sysinfo::Process| names.iter().any(|name| process.name() == *name);
    let mut pids: Vec<Pid> = (system.processes().values())
        .filter(|process| named(process))
        .filter(|process| !process.parent().and_then(|pid| system.process(pid)).is_some_and(named))
        .map(|process| Pid(process.pid().as_u32()))
        .collect();
    pids.sort();
    pids
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_with_brackets_does_not_shift_the_fields() {
        let numbers: Vec<String> = (4..=52).map(|field| field.to_string()).collect();
        let stat = parse_stat(Pid(7), &format!("7 (a) Z (b) S {}", numbers.join(" "))).unwrap();
        assert_eq!((stat.parent, stat.zombie), (Pid(4), false));
        assert_eq!((stat.process.start_ticks, stat.last_cpu), (22, CpuId(39)));
    }

    #[test]
    fn a_reused_pid_is_another_process() {
        let us = Process::find(Pid(std::process::id())).unwrap();
        assert!(us.is_alive());
        assert!(!Process { start_ticks: us.start_ticks + 1, ..us }.is_alive());
    }
}
