//! The daemon's end of the watchdog: a second process that takes every change back if the daemon
//! dies or stalls, with or without systemd.

use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use anyhow::Context;
use numasteer_linux::steering::identity;

use crate::threads::{Shared, lock};

pub const PATIENCE: Duration = Duration::from_secs(8);
/// It is not fed while some tick has taken longer.
const LONGEST_TICK: Duration = Duration::from_secs(1);
const FEED_EVERY: Duration = Duration::from_millis(500);

/// When a worker began the tick that it is in.
pub type BusySince = Shared<Option<Instant>>;

/// The process is started before the first change, and ends with the daemon.
pub struct Watchdog {
    state_dir: PathBuf,
    workers: Shared<Vec<Weak<BusySince>>>,
    process: Mutex<Option<(Child, UnixStream)>>,
    fed_at: Shared<Option<Instant>>,
    stalls: Shared<u64>,
}

impl Watchdog {
    pub fn new(state_dir: &Path) -> Self {
        Self {
            state_dir: state_dir.into(),
            workers: Shared::default(),
            process: Mutex::default(),
            fed_at: Shared::default(),
            stalls: Shared::default(),
        }
    }

    pub fn start(&self) -> anyhow::Result<()> {
        let mut process = lock(&self.process);
        process.take_if(|(child, _)| !matches!(child.try_wait(), Ok(None)));
        if process.is_none() {
            *process = Some(spawn(&self.state_dir).context("starting the watchdog")?);
            self.fed_at.with(|fed_at| _ = fed_at.get_or_insert_with(Instant::now));
        }
        Ok(())
    }

    pub fn watch(&self, worker: &Arc<BusySince>) {
        self.workers.with(|workers| workers.push(Arc::downgrade(worker)));
    }

    /// How long the slowest worker has been in its tick.
    pub fn silence(&self) -> Duration {
        self.workers.with(|workers| {
            workers.retain(|worker| worker.strong_count() > 0);
            let busy_since = workers.iter().filter_map(|worker| worker.upgrade()?.get());
            busy_since.min().map_or(Duration::ZERO, |since| since.elapsed())
        })
    }

    /// Whether the process may be taking changes back now. None may be made then.
    pub fn has_timed_out(&self) -> bool {
        self.fed_at.get().is_some_and(|at| at.elapsed() > PATIENCE * 7 / 8)
    }

    /// Feeds it unless a worker is stuck. Returns how often it may have timed out so far.
    pub fn feed(&self) -> u64 {
        let is_due = || self.fed_at.get().is_some_and(|at| at.elapsed() >= FEED_EVERY);
        if is_due()
            && self.silence() < LONGEST_TICK
            && let Some((_, leash)) = &mut *lock(&self.process)
        {
            let _is_started_again_if_gone = leash.write(&[0]);
            let has_timed_out = self.has_timed_out();
            self.stalls.with(|stalls| *stalls += u64::from(has_timed_out));
            self.fed_at.set(Some(Instant::now()));
        }
        self.stalls.get()
    }

    /// For a daemon that has taken everything back itself.
    pub fn dismiss(&self) {
        if let Some((mut child, _leash)) = lock(&self.process).take() {
            let _ = child.kill().and_then(|()| child.wait());
        }
    }
}

fn spawn(state_dir: &Path) -> io::Result<(Child, UnixStream)> {
    let (ours, its) = UnixStream::pair()?;
    ours.set_nonblocking(true)?;
    let mut command = own_program("--watchdog", state_dir);
    identity::detach(command.stdin(OwnedFd::from(its)).stdout(Stdio::null()));
    Ok((command.spawn()?, ours))
}

/// This very program in another role, even if an upgrade has replaced its file.
pub fn own_program(role: &str, state_dir: &Path) -> Command {
    let mut command = Command::new("/proc/self/exe");
    command.arg0("numasteerd").args([role, "--state-dir"]).arg(state_dir);
    command
}
