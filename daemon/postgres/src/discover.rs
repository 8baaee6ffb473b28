//! Finding running clusters, without trusting what the database user can write.

use std::fs::{self, File};
use std::io::{ErrorKind, Read};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use nix::fcntl::OFlag;
use nix::unistd::Uid;
use numasteer_linux::Context;
use numasteer_linux::steering::maps;
use numasteer_linux::steering::process::{self, Process};
use numasteer_model::Pid;

use crate::account::Account;
use crate::{Error, Result};

const SERVER_NAMES: [&str; 2] = ["postgres", "postmaster"];

/// A live server whose lock file agrees with what the kernel says of it.
#[derive(Clone, Debug, PartialEq)]
pub struct Postmaster {
    pub pid: Pid,
    pub process: Process,
    pub data_dir: PathBuf,
    /// Its first Unix socket directory; empty if it has none yet, or listens only on TCP.
    pub socket_dir: PathBuf,
    pub port: u16,
    pub owner: Account,
    pub bin_dir: PathBuf,
    pub phase: Phase,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    Starting,
    /// It takes connections, or is a standby that never will.
    Ready,
    Stopping,
}

#[derive(Debug, PartialEq)]
struct LockFile {
    pid: Pid,
    unix_start_time: u64,
    port: u16,
    socket_dir: PathBuf,
    interlock_id: Option<u64>,
    phase: Phase,
}

impl Postmaster {
    /// The server that runs in `data_dir`. A lock file left by a dead one means none.
    pub fn of(data_dir: &Path) -> Result<Option<Self>> {
        let path = data_dir.join("postmaster.pid");
        let (text, writer) = match read_untrusted(&path) {
            Err(Error::System(error)) if error.kind() == ErrorKind::NotFound => return Ok(None),
            read => read?,
        };
        let Some(lock) = parse_lock_file(&text) else { return Ok(None) };
        let Some(process) = Process::find(lock.pid).ok().filter(Process::is_alive) else {
            return Ok(None);
        };
        let Some(program) = confirm(&lock, process, writer, data_dir) else { return Ok(None) };
        Ok(Some(Self {
            pid: lock.pid,
            process,
            data_dir: data_dir.into(),
            socket_dir: lock.socket_dir,
            port: lock.port,
            owner: Account::with_uid(writer)?,
            bin_dir: program.parent().unwrap_or(Path::new("/")).into(),
            phase: lock.phase,
        }))
    }
}

/// The server's program, if the process that the lock file names is the one that wrote it.
fn confirm(lock: &LockFile, process: Process, writer: Uid, data_dir: &Path) -> Option<PathBuf> {
    let pid = process.pid;
    let identity = |dir: &Path| fs::metadata(dir).map(|dir| (dir.dev(), dir.ino())).ok();
    let program = process::executable(pid).ok()?;
    // A step of the clock shifts the start time; the segment that the file names then decides.
    let same_start = process.unix_start_time().abs_diff(lock.unix_start_time) <= 5
        || (maps::read(pid).ok()?.iter())
            .any(|mapping| mapping.is_system_v() && Some(mapping.inode) == lock.interlock_id);
    let parent = process::stat(pid).ok()?.parent;
    let confirmed = same_start
        && !writer.is_root()
        && process::owner(pid).ok()? == writer
        && SERVER_NAMES.iter().any(|name| program.ends_with(name))
        && identity(&process::path(pid, "cwd"))? == identity(data_dir)?
        && process::executable(parent).ok().as_ref() != Some(&program);
    confirmed.then_some(program)
}

/// Every cluster that runs on this host and that we may look at.
pub fn running_clusters() -> Vec<Postmaster> {
    let cluster_of = |pid: Pid| {
        let data_dir = fs::read_link(process::path(pid, "cwd")).ok()?;
        Postmaster::of(&data_dir).ok().flatten().filter(|server| server.pid == pid)
    };
    process::eldest_named(&SERVER_NAMES).into_iter().filter_map(cluster_of).collect()
}

/// The cluster in `data_dir`, or else the only one that runs.
pub fn attachable(data_dir: Option<&Path>) -> Result<Option<Postmaster>> {
    if let Some(dir) = data_dir {
        return Postmaster::of(dir);
    }
    let mut clusters = running_clusters();
    if clusters.len() > 1 {
        let describe =
            |server: &Postmaster| format!("{} (port {})", server.data_dir.display(), server.port);
        let listed: Vec<String> = clusters.iter().map(describe).collect();
        return Err(Error::Refused(format!(
            "several clusters are running; name one in engine.data_dir: {}",
            listed.join(", ")
        )));
    }
    Ok(clusters.pop())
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

/// The start of a plain file, and its owner. Links, pipes and devices are refused.
fn read_untrusted(path: &Path) -> Result<(String, Uid)> {
    let flags = OFlag::O_NOFOLLOW | OFlag::O_NONBLOCK | OFlag::O_NOCTTY;
    let file = File::options().read(true).custom_flags(flags.bits()).open(path).at(path)?;
    let about = file.metadata().at(path)?;
    if !about.is_file() {
        return Err(Error::Refused(format!("{} is not a plain file", path.display())));
    }
    let mut bytes = Vec::new();
    file.take(8192).read_to_end(&mut bytes).at(path)?;
    Ok((String::from_utf8_lossy(&bytes).into_owned(), Uid::from_raw(about.uid())))
}

/// The lines are those of PostgreSQL's `pidfile.h`; the later ones appear as it starts.
fn parse_lock_file(text: &str) -> Option<LockFile> {
    let lines: Vec<&str> = text.lines().collect();
    Some(LockFile {
        pid: Pid(lines.first()?.parse().ok()?),
        unix_start_time: lines.get(2)?.parse().ok()?,
        port: lines.get(3)?.parse().ok()?,
        socket_dir: lines.get(4).copied().unwrap_or_default().into(),
        interlock_id: lines.get(6).and_then(|line| line.split_whitespace().nth(1)?.parse().ok()),
        phase: match lines.get(7).map(|status| status.trim()) {
            Some("ready" | "standby") => Phase::Ready,
            Some("stopping") => Phase::Stopping,
            _ => Phase::Starting,
        },
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lock_file_is_read_at_each_stage_of_a_start() {
        assert_eq!(parse_lock_file("41\n/data\n"), None);
        assert_eq!(parse_lock_file("41\n/data\n99\n5433\n\n").unwrap().phase, Phase::Starting);
        let ready =
            parse_lock_file("41\n/data\n99\n5433\n/run/pg\n*\n  77   3\nready   \n").unwrap();
        assert_eq!((ready.port, ready.interlock_id, ready.phase), (5433, Some(3), Phase::Ready));
    }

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
