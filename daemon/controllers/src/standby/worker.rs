//! Sees that readers are turned away from a standby whose lag nobody watches.

use std::path::Path;
use std::time::Duration;

use anyhow::Result;

use super::server::{readers, retire};
use crate::controller::{Cause, Wake, Worker};
use crate::runtime::context::ClusterContext;

/// A watchdog that has died is started again this soon.
const TICK: Duration = Duration::from_secs(5);

struct Readers(ClusterContext);

pub fn start(context: ClusterContext) -> Box<dyn Worker> {
    Box::new(Readers(context))
}

pub fn release(state_dir: &Path, cause: Cause) -> Result<()> {
    match cause {
        // A new daemon adopts it, and a paused one goes on watching it.
        Cause::Start | Cause::Pause => {}
        Cause::Stall | Cause::Exit => readers::withdraw(state_dir)?,
        Cause::Removal => retire(state_dir)?,
    }
    Ok(())
}

impl Worker for Readers {
    fn tick(&mut self, _: Wake) -> Result<Option<Duration>> {
        if self.0.policy().engine.standby_of.is_none() {
            return Ok(None);
        }
        self.0.host.watchdog.start()?;
        Ok(Some(TICK))
    }

    /// The engine's thread stops a standby that leaves the policy.
    fn let_go(&mut self, cause: Cause) -> Result<()> {
        release(self.0.state_dir(), if cause == Cause::Removal { Cause::Exit } else { cause })
    }
}
