//! A second process that frees the backends if the daemon dies or stops turning, with or without
//! systemd. Nobody would widen a full pool then.

use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Context;
use numasteer_linux::steering::identity;

use crate::threads::Shared;

pub const PATIENCE: Duration = Duration::from_secs(8);

/// The daemon's end. The process is started before the first change, and ends with the daemon.
#[derive(Default)]
pub struct Watchdog {
    running: Option<(Child, UnixStream)>,
    pulse: Pulse,
}

/// When the watchdog was last fed. Other threads stop changing things once it may have timed out.
#[derive(Clone, Default)]
pub struct Pulse(Arc<Shared<Option<Instant>>>);

impl Pulse {
    pub fn has_stalled(&self) -> bool {
        self.0.get().is_some_and(|at| at.elapsed() > PATIENCE * 7 / 8)
    }
}

impl Watchdog {
    pub fn start(&mut self, state_dir: &Path) -> anyhow::Result<()> {
        self.running.take_if(|(child, _)| !matches!(child.try_wait(), Ok(None)));
        if self.running.is_none() {
            self.running = Some(spawn(state_dir).context("starting the watchdog")?);
            self.pulse.0.with(|fed_at| _ = fed_at.get_or_insert_with(Instant::now));
        }
        Ok(())
    }

    pub fn pulse(&self) -> &Pulse {
        &self.pulse
    }

    /// Returns true if the watchdog may have timed out since the last call.
    pub fn feed(&mut self) -> bool {
        let Some((_, leash)) = &mut self.running else { return false };
        let _is_started_again_if_gone = leash.write(&[0]);
        let has_stalled = self.pulse.has_stalled();
        self.pulse.0.set(Some(Instant::now()));
        has_stalled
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
