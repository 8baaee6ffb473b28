//! Finding running clusters, without trusting what the database user can write.

use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use nix::unistd::Uid;
use numasteer_linux::steering::container::{self, is_same_file};
use numasteer_linux::steering::maps;
use numasteer_linux::steering::process::{self, Process};
use numasteer_model::Pid;

use crate::account::Account;
pub use crate::lock_file::Phase;
use crate::lock_file::{self, LockFile, read_untrusted};
use crate::{Error, Result};

pub(crate) const SERVER_NAMES: [&str; 2] = ["postgres", "postmaster"];

/// A live server whose lock file agrees with what the kernel says of it. Its pid and its
/// paths are as we see them, also where it is in a container.
#[derive(Clone, Debug, PartialEq)]
pub struct Postmaster {
    pub pid: Pid,
    pub process: Process,
    pub data_dir: PathBuf,
    /// Its first Unix socket directory; empty if it has none yet, or listens only on TCP.
    pub socket_dir: PathBuf,
    pub port: u16,
    pub owner: Account,
    /// Empty if it has a root directory of its own, whose programs are not ours to run.
    pub bin_dir: PathBuf,
    pub phase: Phase,
}

impl Postmaster {
    /// The server that can be seen to run in `data_dir`. That there is none does not make the
    /// directory safe to use: [`crate::vacancy`] decides that.
    pub fn of(data_dir: &Path) -> Result<Option<Self>> {
        let (text, about) = match read_untrusted(&data_dir.join(lock_file::NAME)) {
            Err(Error::System(error)) if error.kind() == ErrorKind::NotFound => return Ok(None),
            read => read?,
        };
        let Some(lock) = LockFile::parse(&text) else { return Ok(None) };
        let writer = Uid::from_raw(about.uid());
        let confirmed = |pid| confirm(&lock, pid, writer, data_dir);
        let in_a_namespace = || process::all().ok()?.into_iter().find_map(confirmed);
        let Some((process, program)) = confirmed(lock.pid).or_else(in_a_namespace) else {
            return Ok(None);
        };
        let pid = process.pid;
        let is_on_host = container::shares_our_root(pid);
        let bin_dir = program.parent().filter(|_| is_on_host);
        let socket_dir = match lock.socket_dir {
            dir if !dir.is_absolute() => dir,
            dir if is_on_host => container::reach(pid, &dir).unwrap_or(dir),
            dir => container::reach(pid, &dir).unwrap_or_default(),
        };
        Ok(Some(Self {
            pid,
            process,
            data_dir: data_dir.into(),
            socket_dir,
            port: lock.port,
            owner: Account::of_process(pid, writer)?,
            bin_dir: bin_dir.map(PathBuf::from).unwrap_or_default(),
            phase: lock.phase,
        }))
    }

    /// Whether it was ready and still is, at a fraction of the cost of finding it again.
    pub fn is_still_ready(&self) -> bool {
        let lock =
            || LockFile::parse(&read_untrusted(&self.data_dir.join(lock_file::NAME)).ok()?.0);
        self.phase == Phase::Ready
            && lock().is_some_and(|lock| lock.phase == Phase::Ready)
            && self.process.is_alive()
    }
}

/// The process and its program, if it is the one that wrote the lock file.
fn confirm(lock: &LockFile, pid: Pid, writer: Uid, data_dir: &Path) -> Option<(Process, PathBuf)> {
    container::names(pid).ok().filter(|names| names.own_pid == lock.pid)?;
    let stat = process::stat(pid).ok().filter(|stat| !stat.zombie)?;
    let program = process::executable(pid).ok()?;
    // A step of the clock shifts the start time; the segment that the file names then decides.
    let same_start = lock.has_start_of(stat.process)
        || (maps::read(pid).ok()?.iter())
            .any(|mapping| mapping.is_system_v() && Some(mapping.inode) == lock.interlock_id);
    let confirmed = same_start
        && !writer.is_root()
        && process::owner(pid).ok()? == writer
        && SERVER_NAMES.iter().any(|name| program.ends_with(name))
        && is_same_file(process::path(pid, "cwd"), data_dir)
        && process::executable(stat.parent).ok().as_ref() != Some(&program);
    confirmed.then_some((stat.process, program))
}

/// Every cluster that runs on this host and that we may look at.
pub fn running_clusters() -> Vec<Postmaster> {
    clusters_but(|_| false)
}

/// The same without those whose postmaster `is_known`, which are not looked at.
pub fn clusters_but(is_known: impl Fn(Pid) -> bool) -> Vec<Postmaster> {
    let cluster_of = |pid: Pid| {
        let data_dir = container::working_dir(pid).ok()?;
        Postmaster::of(&data_dir).ok().flatten().filter(|server| server.pid == pid)
    };
    process::eldest_named(&SERVER_NAMES)
        .into_iter()
        .filter(|&pid| !is_known(pid))
        .filter_map(cluster_of)
        .collect()
}

/// The major version that wrote the cluster.
pub fn cluster_version(data_dir: &Path) -> Result<u32> {
    let not_a_cluster = |why: String| {
        Error::Refused(format!("{} is not a PostgreSQL cluster: {why}", data_dir.display()))
    };
    let (text, _) = read_untrusted(&data_dir.join("PG_VERSION"))
        .map_err(|why| not_a_cluster(why.to_string()))?;
    let major = text.trim().split('.').next().and_then(|major| major.parse().ok());
    major.ok_or_else(|| not_a_cluster("PG_VERSION holds no version".into()))
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn a_lock_file_that_names_another_process_is_not_believed() {
        let dir = tempfile::tempdir().unwrap();
        let us = Process::find(Pid(std::process::id())).unwrap();
        let forged =
            format!("{}\n/data\n{}\n5432\n/tmp\n*\n1 1\nready\n", us.pid, us.unix_start_time());
        fs::write(dir.path().join("postmaster.pid"), forged).unwrap();
        assert_eq!(Postmaster::of(dir.path()).unwrap(), None);
    }

    #[test]
    fn links_and_pipes_in_the_data_directory_are_refused() {
        let dir = tempfile::tempdir().unwrap();
        fs::write(dir.path().join("elsewhere"), "15\n").unwrap();
        std::os::unix::fs::symlink("elsewhere", dir.path().join("PG_VERSION")).unwrap();
        assert!(cluster_version(dir.path()).is_err());
        nix::unistd::mkfifo(&dir.path().join("postmaster.pid"), nix::sys::stat::Mode::S_IRWXU)
            .unwrap();
        assert!(Postmaster::of(dir.path()).unwrap_err().to_string().contains("not a plain file"));
    }
}
