//! A second process that frees the backends if the daemon dies or stops turning, with or without
//! systemd. Nobody would widen a full pool then.

use std::io::{self, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::Context;
use numasteer_linux::steering::{identity, weights};
use numasteer_postgres::standby::{self, readers};
use numasteer_postgres::{lineup, neighbours};

use super::undo;
use crate::clusters::poolers;
use crate::state_dir;

const PATIENCE: Duration = Duration::from_secs(8);

/// The daemon's end. The process is started before the first change, and ends with the daemon.
#[derive(Default)]
pub struct Watchdog {
    running: Option<(Child, UnixStream)>,
    fed_at: Option<Instant>,
}

impl Watchdog {
    pub fn start(&mut self, state_dir: &Path) -> anyhow::Result<()> {
        self.running.take_if(|(child, _)| !matches!(child.try_wait(), Ok(None)));
        if self.running.is_none() {
            self.running = Some(spawn(state_dir).context("starting the watchdog")?);
        }
        Ok(())
    }

    /// Returns whether it may have lost patience since the last call.
    pub fn feed(&mut self) -> bool {
        let Some((_, leash)) = &mut self.running else { return false };
        let _is_started_again_if_gone = leash.write(&[0]);
        self.fed_at.replace(Instant::now()).is_some_and(|at| at.elapsed() > PATIENCE * 7 / 8)
    }

    /// For a daemon that has taken everything back itself.
    pub fn dismiss(&mut self) {
        if let Some((mut child, _leash)) = self.running.take() {
            let _ = child.kill().and_then(|()| child.wait());
        }
    }
}

fn spawn(state_dir: &Path) -> io::Result<(Child, UnixStream)> {
    let (ours, its) = UnixStream::pair()?;
    ours.set_nonblocking(true)?;
    // This very program, even if an upgrade has replaced its file.
    let mut command = Command::new("/proc/self/exe");
    command.arg0("numasteerd").args(["--watchdog", "--state-dir"]).arg(state_dir);
    identity::detach(command.stdin(OwnedFd::from(its)).stdout(Stdio::null()));
    Ok((command.spawn()?, ours))
}

/// The process's end: it is fed on its standard input.
pub fn keep_watch(state_dir: &Path) -> anyhow::Result<()> {
    let mut leash = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let mut patience = Some(PATIENCE);
    loop {
        leash.set_read_timeout(patience)?;
        match leash.read(&mut [0; 4096]) {
            Ok(0) => break,
            Ok(_) => patience = Some(PATIENCE),
            Err(why) if why.kind() == io::ErrorKind::Interrupted => {}
            Err(why) if why.kind() == io::ErrorKind::WouldBlock => {
                log::error!("the daemon has stopped turning, so the backends are freed");
                for dir in lineup::state_dirs(state_dir) {
                    undo::unpin_stored(&dir).unwrap_or_else(|why| log::error!("{why}"));
                    weights::restore_stored(&dir).unwrap_or_else(|why| log::error!("{why}"));
                    readers::withdraw(&dir).unwrap_or_else(|why| log::error!("{why}"));
                }
                patience = None;
            }
            Err(_) => break,
        }
    }
    // A daemon that has the directory already takes the changes back itself.
    match state_dir.exists().then(|| state_dir::claim(state_dir)) {
        Some(Ok(_claim)) => release(state_dir, false),
        _ => Ok(()),
    }
}

/// Undoes what a daemon that is gone left on its servers: the pinning, the weights and the
/// segments' memory policies. One that is gone `for_good` takes its poolers and standbys along.
pub fn release(state_dir: &Path, for_good: bool) -> anyhow::Result<()> {
    let one = |dir: PathBuf| {
        let (server, poolers) = (undo::release(&dir), poolers::release(&dir, for_good));
        let standby = if for_good { standby::retire(&dir) } else { readers::withdraw(&dir) };
        weights::release(&dir).and(server)?;
        standby?;
        Ok(poolers?)
    };
    let clusters = lineup::state_dirs(state_dir).into_iter().map(one).fold(Ok(()), Result::and);
    clusters.and(neighbours::release(state_dir).map_err(Into::into))
}
