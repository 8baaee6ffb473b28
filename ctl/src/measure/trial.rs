//! Putting one of two policies in force, on a lease that lasts only while this process renews it.

use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use anyhow::{Result, bail};
use numasteer_model::protocol::Request;
use numasteer_model::status::Status;
use numasteer_model::trial::{Lease, Side, Step};
use serde::de::DeserializeOwned;

use super::own_daemon::OwnDaemon;
use crate::CommonOptions;
use crate::live::client;

const RENEW_EVERY: Duration = Duration::from_secs(1);

/// The daemon that holds the trial.
pub enum Daemon {
    Running(PathBuf),
    Own(OwnDaemon),
}

/// Dropping it puts the daemon's own policy back.
pub struct Trial {
    pub lease: Lease,
    socket: PathBuf,
    /// Locked during each request, so that a renewal never undoes a switch.
    side: Arc<Mutex<Option<Side>>>,
    /// Dropping it ends the thread that renews the lease.
    _renewing: Sender<()>,
}

impl Daemon {
    /// Where a daemon of our own keeps its state.
    pub fn own_dir(options: &CommonOptions) -> std::io::Result<PathBuf> {
        std::path::absolute(options.state_dir.join("compare"))
    }

    pub fn socket(&self) -> PathBuf {
        match self {
            Self::Running(socket) => socket.clone(),
            Self::Own(daemon) => daemon.socket(),
        }
    }

    pub fn status(&self) -> Result<Status> {
        client::call(&self.socket(), &Request::Status)
    }

    /// One that was running stays.
    pub fn finish(self) -> Result<()> {
        match self {
            Self::Running(_) => Ok(()),
            Self::Own(daemon) => daemon.undo(),
        }
    }
}

/// The outcome of a comparison, with that of putting things back after it.
pub fn with_cleanup<T>(outcome: Result<T>, cleanup: Result<()>) -> Result<(T, Result<()>)> {
    match (outcome, cleanup) {
        (Err(error), Err(cleaning)) => bail!("{error:#}\n{cleaning:#}"),
        (outcome, cleanup) => Ok((outcome?, cleanup)),
    }
}

impl Trial {
    pub fn begin(daemon: &Daemon, sources: [String; 2], is_benchmark: bool) -> Result<Self> {
        let socket = daemon.socket();
        let lease: Lease = ask(&socket, Step::Begin { sources, is_benchmark })?;
        let (side, (renewing, ended)) = (Arc::new(Mutex::new(None)), mpsc::channel());
        let (id, its_socket, its_side) = (lease.id, socket.clone(), side.clone());
        std::thread::spawn(move || {
            while ended.recv_timeout(RENEW_EVERY) == Err(RecvTimeoutError::Timeout) {
                let _shows_at_the_next_check = hold(&its_socket, id, &its_side, None);
            }
        });
        Ok(Self { lease, socket, side, _renewing: renewing })
    }

    /// Returns true if that was a change.
    pub fn switch_to(&self, side: Side) -> Result<bool> {
        hold(&self.socket, self.lease.id, &self.side, Some(side))
    }

    /// Fails if the trial has ended, since what was measured may then be of another policy.
    pub fn check(&self) -> Result<()> {
        hold(&self.socket, self.lease.id, &self.side, None).map(drop)
    }
}

impl Drop for Trial {
    /// A lease that cannot be ended lapses.
    fn drop(&mut self) {
        let _ = ask::<()>(&self.socket, Step::End { lease: self.lease.id });
    }
}

/// Renews the lease, for the `next` side or else the present one.
fn hold(
    socket: &Path,
    lease: u64,
    present: &Mutex<Option<Side>>,
    next: Option<Side>,
) -> Result<bool> {
    let mut present = present.lock().unwrap_or_else(PoisonError::into_inner);
    *present = next.or(*present);
    present.map_or(Ok(false), |side| ask(socket, Step::Hold { lease, side }))
}

fn ask<T: DeserializeOwned>(socket: &Path, step: Step) -> Result<T> {
    client::call(socket, &Request::Trial(step))
}
