//! The way to a standby's guard: its directory, its sockets and its lock.

use std::ffi::OsString;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::Duration;

use nix::sys::socket::{getsockopt, sockopt};
use nix::unistd::Uid;
use numasteer_linux::steering::process::Process;
use numasteer_model::Pid;
use numasteer_postgres::account::Account;
use numasteer_postgres::discover::Phase;
use numasteer_postgres::lock_file::{self, LockFile};
use numasteer_postgres::{Result, service};
use socket2::{Domain, SockAddr, Socket, Type};

use super::{APPLICATION, connection_string, readers, shell_word};

/// Only part of the relay's socket name.
const RELAY_PORT: u16 = 1;
const PATIENCE: Duration = Duration::from_secs(1);

/// For the database's user alone: whoever reaches the relay is that user to the primary.
pub fn dir(state_dir: &Path) -> PathBuf {
    state_dir.join("guard")
}

pub fn lock_file(state_dir: &Path) -> PathBuf {
    dir(state_dir).join("lock")
}

pub fn relay_socket(state_dir: &Path) -> PathBuf {
    readers::socket_in(&dir(state_dir), RELAY_PORT)
}

pub fn report_socket(state_dir: &Path) -> PathBuf {
    dir(state_dir).join("report")
}

pub fn check_paths(state_dir: &Path) -> Result<()> {
    readers::check_length(&dir(state_dir), RELAY_PORT)
}

/// The connection string of a copy or a stream. The primary drops one that hangs.
pub fn source(state_dir: &Path, owner: &Account) -> String {
    connection_string(&[
        ("host", &dir(state_dir).display().to_string()),
        ("port", &RELAY_PORT.to_string()),
        ("user", &owner.name),
        ("application_name", APPLICATION),
        ("options", "-c wal_sender_timeout=30s"),
    ])
}

/// A standby runs this whenever it has no stream, and shuts down at a status over 125. So it ends
/// as soon as no guard holds the lock, unless it has been promoted. Promotion asks for history files.
pub(super) fn restore_command(state_dir: &Path) -> String {
    format!(
        "case %f in *.history) exit 1;; esac; flock -ns -E 75 {} true; test $? = 75 && exit 1; \
         echo numasteer: the standby stops, since it has no guard >&2; exit 200",
        shell_word(&lock_file(state_dir))
    )
}

/// The guard, if one runs, and a connection on which it reports.
pub fn connect(state_dir: &Path) -> Option<(Process, UnixStream)> {
    let user = fs::symlink_metadata(dir(state_dir)).ok()?.uid();
    let dial = || {
        let socket = Socket::new(Domain::UNIX, Type::STREAM, None)?;
        socket.set_write_timeout(Some(PATIENCE))?;
        socket.set_read_timeout(Some(PATIENCE))?;
        socket.connect(&SockAddr::unix(report_socket(state_dir))?).map(|()| socket)
    };
    let socket = Account::with_uid(Uid::from_raw(user)).ok()?.acting(dial).ok()?.ok()?;
    // That user could lead us to a process of another, which we must not signal.
    let peer = getsockopt(&socket, sockopt::PeerCredentials).ok().filter(|it| it.uid() == user)?;
    Some((Process::find(Pid(peer.pid() as u32)).ok()?, socket.into()))
}

/// Runs a command to its end outside the daemon's sandbox.
pub fn run_outside(command: &[OsString]) -> Result<()> {
    service::run_as(&Account::current()?, &command.iter().map(|it| &**it).collect::<Vec<_>>())
}

/// When the server in `data_dir` started and how far it is, by its lock file alone.
pub fn lock_of(data_dir: &Path) -> Option<((Pid, u64), Phase)> {
    let lock =
        LockFile::parse(&lock_file::read_untrusted(&data_dir.join(lock_file::NAME)).ok()?.0)?;
    Some(((lock.pid, lock.unix_start_time), lock.phase))
}
