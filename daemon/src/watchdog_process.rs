//! `numasteerd --watchdog`: frees everything if the daemon dies or stops answering.

use std::io::{self, Read};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::path::Path;

use numasteer_controllers::runtime::release::{self, Cause};
use numasteer_controllers::runtime::watchdog::PATIENCE;

use crate::state_dir;

/// It is fed on its standard input.
pub fn run(state_dir: &Path) -> anyhow::Result<()> {
    let mut leash = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let mut patience = Some(PATIENCE);
    loop {
        leash.set_read_timeout(patience)?;
        match leash.read(&mut [0; 4096]) {
            Ok(0) => break,
            Ok(_) => patience = Some(PATIENCE),
            Err(why) if why.kind() == io::ErrorKind::Interrupted => {}
            Err(why) if why.kind() == io::ErrorKind::WouldBlock => {
                log::error!("the daemon has stopped answering, so its changes are taken back");
                release::everything(state_dir, Cause::Stall)
                    .unwrap_or_else(|why| log::error!("{why}"));
                patience = None;
            }
            Err(_) => break,
        }
    }
    // A daemon that has the directory already takes the changes back itself.
    match state_dir.exists().then(|| state_dir::claim(state_dir)) {
        Some(Ok(_claim)) => release::everything(state_dir, Cause::Exit),
        _ => Ok(()),
    }
}
