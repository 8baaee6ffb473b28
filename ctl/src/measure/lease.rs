//! Keeping one of two policies in force for as long as this process asks for it.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use numasteer_model::Pid;
use numasteer_model::protocol::{ClusterStatus, Overview, Request};
use numasteer_model::status::EngineState;
use numasteer_model::trial::{Lease, Side, Step};
use serde::de::DeserializeOwned;

use super::interrupt::Interrupt;
use crate::live::client;

const RENEW_EVERY: Duration = Duration::from_secs(1);
/// The default budget moves a whole segment in ten minutes.
const LONGEST_MOVE: Duration = Duration::from_secs(900);
const ATTACH_PATIENCE: Duration = Duration::from_secs(10);

/// Dropping it puts the daemon's own policy back.
pub struct Leased {
    pub lease: Lease,
    socket: PathBuf,
    postmaster: Pid,
    interrupt: Interrupt,
}

impl Leased {
    pub fn begin(
        socket: PathBuf,
        sources: [String; 2],
        postmaster: Pid,
        interrupt: Interrupt,
    ) -> Result<Self> {
        let mut leased = Self { lease: Lease::default(), socket, postmaster, interrupt };
        if leased.interrupt.wait_for(ATTACH_PATIENCE, || leased.find_cluster())?.is_none() {
            bail!("the daemon's policy is not for this server, so no other would act on it");
        }
        leased.lease = leased.ask(Step::Begin { sources })?;
        Ok(leased)
    }

    pub fn cluster(&self) -> Result<ClusterStatus> {
        match self.find_cluster()? {
            None => bail!("the server has stopped"),
            Some(cluster) => Ok(cluster),
        }
    }

    /// Returns whether that was a change.
    pub fn switch_to(&self, side: Side) -> Result<bool> {
        self.ask(Step::Hold { lease: self.lease.id, side })
    }

    pub fn hold(&self, side: Side, time: Duration) -> Result<()> {
        let end = Instant::now() + time;
        while let Some(left) = end.checked_duration_since(Instant::now()) {
            self.interrupt.wait_for(left.min(RENEW_EVERY), || Ok(None::<()>))?;
            self.switch_to(side)?;
        }
        Ok(())
    }

    /// Waits until no page has had to move, and no shape has changed, for `quiet`. Returns false if
    /// it gave up.
    pub fn settle(&self, side: Side, quiet: Duration) -> Result<bool> {
        let (began, mut shape, mut quiet_for) = (Instant::now(), None, Duration::ZERO);
        while quiet_for < quiet {
            if began.elapsed() > LONGEST_MOVE + quiet {
                return Ok(false);
            }
            self.hold(side, RENEW_EVERY)?;
            let placement = self.cluster()?.report.placement;
            let now = (placement.shape, placement.nodes);
            let is_same = shape.replace(now.clone()).is_none_or(|earlier| earlier == now);
            quiet_for =
                if placement.settled && is_same { quiet_for + RENEW_EVERY } else { Duration::ZERO };
        }
        Ok(true)
    }

    fn find_cluster(&self) -> Result<Option<ClusterStatus>> {
        let Overview { clusters, .. } = client::call(&self.socket, &Request::Status)?;
        let cluster = clusters.into_iter().find(|it| {
            let engine = &it.report.engine;
            (engine.pid, engine.state) == (Some(self.postmaster), EngineState::Running)
        });
        if cluster.as_ref().is_some_and(|cluster| cluster.paused) {
            bail!("the daemon is paused, so no policy would act: run `resume`");
        }
        Ok(cluster)
    }

    fn ask<T: DeserializeOwned>(&self, step: Step) -> Result<T> {
        client::send(&self.socket, &Request::Trial(step).into())?
            .ok_or_else(|| client::not_running(&self.socket))
    }
}

impl Drop for Leased {
    /// A lease that cannot be ended lapses.
    fn drop(&mut self) {
        if self.lease != Lease::default() {
            let _ = self.ask::<()>(Step::End { lease: self.lease.id });
        }
    }
}
