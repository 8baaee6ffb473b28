//! Ctrl-C as an error, so that everything on the way out is cleaned up.

use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, bail};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use numasteer_linux::steering::identity;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};

const POLL_INTERVAL: Duration = Duration::from_millis(50);

#[derive(Clone, Default)]
pub struct Interrupt(Arc<AtomicBool>);

impl Interrupt {
    pub fn watch() -> anyhow::Result<Self> {
        let interrupt = Self::default();
        for signal in [SIGINT, SIGTERM, SIGHUP] {
            signal_hook::flag::register(signal, interrupt.0.clone())?;
        }
        Ok(interrupt)
    }

    pub fn check(&self) -> anyhow::Result<()> {
        if self.0.load(Ordering::Relaxed) {
            bail!("interrupted");
        }
        Ok(())
    }

    /// Asks `ready` until it gives a value; `None` once `patience` has run out.
    pub fn wait_for<T>(
        &self,
        patience: Duration,
        mut ready: impl FnMut() -> anyhow::Result<Option<T>>,
    ) -> anyhow::Result<Option<T>> {
        let began = Instant::now();
        loop {
            self.check()?;
            match ready()? {
                None if began.elapsed() < patience => std::thread::sleep(POLL_INTERVAL),
                outcome => return Ok(outcome),
            }
        }
    }
}

/// A child that ends when this is dropped, or when this process is killed.
pub struct Supervised(pub Child);

impl Supervised {
    /// It gets its own process group, so that the terminal's Ctrl-C reaches only us.
    pub fn spawn(command: &mut Command) -> anyhow::Result<Self> {
        std::os::unix::process::CommandExt::process_group(command, 0);
        identity::end_with_parent(command);
        let child = command.stdin(Stdio::null()).spawn();
        child.map(Self).with_context(|| command.get_program().display().to_string())
    }

    pub fn stop(&mut self) {
        if matches!(self.0.try_wait(), Ok(None)) {
            let _ = kill(Pid::from_raw(self.0.id() as i32), Signal::SIGTERM);
            let _ = self.0.wait();
        }
    }
}

impl Drop for Supervised {
    fn drop(&mut self) {
        self.stop();
    }
}
