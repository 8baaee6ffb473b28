//! Finding, starting and ending the process that keeps a cluster's poolers.

use std::fs::File;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::thread::sleep;
use std::time::Duration;

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, fcntl};
use nix::libc;
use nix::sys::signal::Signal;
use numasteer_linux::Context;
use numasteer_linux::steering::process::Process;
use numasteer_model::Pid;
use numasteer_postgres::account::Account;
use numasteer_postgres::service::Service;
use numasteer_postgres::{Error, Result};

use super::files::{self, KEEPER_LOCK, KEEPER_LOG};

/// Tells a keeper that another has tied the poolers to itself, and waits for the lock.
pub const HAND_OVER: Signal = Signal::SIGUSR1;
use crate::threads::wait;

const START_PATIENCE: Duration = Duration::from_secs(20);
const STOP_PATIENCE: Duration = Duration::from_secs(2);
const POLL: Duration = Duration::from_millis(20);

const UNIT_PROPERTIES: [&str; 14] = [
    "SyslogIdentifier=numasteer-keeper",
    // It exits with 0 when it is stopped, replaced or no longer wanted.
    "Restart=on-failure",
    "RestartSec=1",
    "StartLimitIntervalSec=0",
    // Its death is the poolers' too.
    "OOMScoreAdjust=-900",
    // It has the stored passwords in memory.
    "LimitCORE=0",
    "CapabilityBoundingSet=CAP_SYS_PTRACE CAP_SETUID CAP_SETGID CAP_DAC_OVERRIDE CAP_CHOWN CAP_KILL",
    "NoNewPrivileges=yes",
    "ProtectSystem=full",
    "ProtectKernelTunables=yes",
    "ProtectKernelModules=yes",
    "ProtectControlGroups=yes",
    "MemoryDenyWriteExecute=yes",
    "RestrictNamespaces=yes",
];

/// Held by the one keeper of a directory. It is a POSIX lock, whose holder the kernel names.
pub struct Lock(#[expect(dead_code, reason = "held for its lock")] File);

impl Lock {
    /// Asks the present keeper to hand over, and waits until it has.
    pub fn take_over(state_dir: &Path) -> Result<Self> {
        let path = files::dir(state_dir).join(KEEPER_LOCK);
        let file = File::options().append(true).create(true).mode(0o600).open(&path).at(&path)?;
        loop {
            match fcntl(&file, FcntlArg::F_SETLK(&whole_file())) {
                Err(Errno::EAGAIN | Errno::EACCES) => {}
                locked => return Ok(locked.map(|_| Self(file)).at(&path)?),
            }
            if let Some(keeper) = holder(&file) {
                let _may_have_just_ended = keeper.signal(HAND_OVER);
            }
            sleep(POLL);
        }
    }
}

/// Not for the keeper itself: closing the file would drop its lock.
pub fn find(state_dir: &Path) -> Option<Process> {
    holder(&File::open(files::dir(state_dir).join(KEEPER_LOCK)).ok()?)
}

fn holder(file: &File) -> Option<Process> {
    let mut lock = whole_file();
    fcntl(file, FcntlArg::F_GETLK(&mut lock)).ok()?;
    Process::find(Pid(u32::try_from(lock.l_pid).ok()?)).ok()
}

fn whole_file() -> libc::flock {
    let (l_type, l_whence) = (libc::F_WRLCK as _, libc::SEEK_SET as _);
    libc::flock { l_type, l_whence, l_start: 0, l_len: 0, l_pid: 0 }
}

/// Runs `numasteerd` as the keeper, in place of any that there is.
pub fn start(state_dir: &Path, numasteerd: &Path) -> Result<()> {
    let before = find(state_dir);
    let service = Service {
        name: "numasteer-keeper".into(),
        description: "Keeper of the poolers that numasteer launched".into(),
        account: Account::current()?,
        program: numasteerd.into(),
        arguments: vec![
            "--state-dir".into(),
            std::path::absolute(state_dir).at(state_dir)?.into(),
            "--keep-poolers".into(),
        ],
        properties: UNIT_PROPERTIES.map(String::from).into(),
        log_file: files::dir(state_dir).join(KEEPER_LOG),
    };
    let started = service.start()?;
    let has_lock = || find(state_dir).is_some_and(|keeper| Some(keeper) != before);
    wait(START_PATIENCE, || has_lock() || !started.is_alive());
    if has_lock() {
        return Ok(());
    }
    let words = started.last_words();
    Err(Error::Refused(if words.is_empty() { "it did not take over".into() } else { words }))
}

pub(super) fn stop(state_dir: &Path) -> Result<()> {
    for signal in [Signal::SIGTERM, Signal::SIGKILL] {
        let Some(keeper) = find(state_dir) else { break };
        keeper.signal(signal)?;
        wait(STOP_PATIENCE, || !keeper.is_alive());
    }
    Ok(())
}
