//! The state directory, which one daemon holds at a time.

use std::fs::{DirBuilder, File, TryLockError};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::Path;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, bail};
use nix::fcntl::OFlag;
use nix::unistd::Uid;

/// A dead daemon's watchdog has the directory for a moment.
const PATIENCE: Duration = Duration::from_secs(2);

/// The kernel lets go of it when the process ends, however it ends.
pub struct Claim(#[expect(dead_code, reason = "held for its lock")] File);

pub fn claim(dir: &Path) -> anyhow::Result<Claim> {
    create_and_lock(dir).with_context(|| format!("state directory {}", dir.display()))
}

fn create_and_lock(dir: &Path) -> anyhow::Result<Claim> {
    DirBuilder::new().recursive(true).mode(0o755).create(dir)?;
    // The overrides kept here are as powerful as the policy itself.
    let about = dir.metadata()?;
    let us = Uid::effective();
    if about.uid() != us.as_raw() {
        bail!("it belongs to user {}; give --state-dir a directory of your own", about.uid());
    }
    if about.mode() & if us.is_root() { 0o022 } else { 0o002 } != 0 {
        bail!("others can write to it (chmod go-w mends it)");
    }
    let mut options = File::options();
    options.write(true).create(true).mode(0o600).custom_flags(OFlag::O_NOFOLLOW.bits());
    let file = options.open(dir.join("daemon.lock"))?;
    let deadline = Instant::now() + PATIENCE;
    loop {
        match file.try_lock() {
            Ok(()) => return Ok(Claim(file)),
            Err(TryLockError::WouldBlock) if Instant::now() < deadline => sleep(PATIENCE / 100),
            Err(TryLockError::WouldBlock) => bail!("another numasteerd is using it"),
            Err(TryLockError::Error(error)) => return Err(error.into()),
        }
    }
}
