//! What a controller gives the runtime.

use std::path::Path;
use std::time::Duration;

use anyhow::Result;
pub use numasteer_linux::ledger::Cause;
use numasteer_model::facts::Fact;
use numasteer_model::series::Series;
use numasteer_model::status::Status;
use numasteer_model::text::Block;

use crate::runtime::context::{ClusterContext, Context};

pub struct Controller {
    /// Names its threads, and its section of the status.
    pub name: &'static str,
    pub start: Start,
    /// Whether a tick may wait for another program. If any other tick takes long, the watchdog
    /// takes it that the daemon has stalled.
    pub may_block: bool,
    /// Takes back what the records in one state directory list. It runs with no daemon too, and
    /// must need no room on the disk.
    pub release: fn(&Path, Cause) -> Result<()>,
    pub series: fn(&Status) -> Vec<Series>,
    pub facts: fn(&Status) -> Vec<Fact>,
    /// Its part of `numasteerctl status`, below the clusters.
    pub text: fn(&Status) -> Vec<Block>,
}

/// Each worker gets a thread.
pub enum Start {
    NoWorker,
    ForTheHost(fn(Context) -> Box<dyn Worker>),
    ForEachCluster(fn(ClusterContext) -> Box<dyn Worker>),
}

pub trait Worker {
    /// Observes, decides, applies and publishes. Nothing may be changed without the context's
    /// `permit`. Returns the time until the next tick, or `None` to wait for a change. An error is
    /// shown in `status`, and the tick is tried again with back-off.
    fn tick(&mut self, wake: Wake) -> Result<Option<Duration>>;

    /// Takes back all that it holds, and forgets it. After a pause or a stall, ticks go on.
    fn let_go(&mut self, cause: Cause) -> Result<()>;
}

/// Why a tick is made.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wake {
    Timer,
    /// A server has come, gone or changed its state, or a CPU has.
    Server,
    /// The policy, a pause or a rollback has changed, or the worker has just started. Somebody
    /// may be waiting for the effect.
    Policy,
    /// Somebody asks for the status.
    Watched,
}
