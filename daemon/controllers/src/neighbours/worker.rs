//! Keeps the units in line with the policy.

use std::time::{Duration, Instant};

use anyhow::Result;
use numasteer_model::neighbours::{Neighbour, NeighbourStatus};
use numasteer_model::{CpuSet, Pid};
use numasteer_postgres::service::under_systemd;

use super::{drop_ins, limits};
use crate::controller::{Cause, Wake, Worker};
use crate::runtime::context::Context;

/// For `status`, for instances that have started, and to give way to the operator's settings.
const LOOK_EVERY: Duration = Duration::from_secs(10);

struct Neighbours {
    context: Context,
    last: Option<(Wanted, Instant)>,
    statuses: Vec<NeighbourStatus>,
    /// For "did you mean".
    known_units: Vec<String>,
}

#[derive(PartialEq)]
struct Wanted {
    neighbours: Vec<Neighbour>,
    /// Each one's CPUs, or why they are all to be left alone.
    limits: Result<Vec<(Neighbour, Option<CpuSet>)>, String>,
    /// No unit that holds one of these is limited.
    servers: Vec<Pid>,
}

pub fn start(context: Context) -> Box<dyn Worker> {
    // The JSON has the field even while the first tick waits for systemd.
    let statuses = Vec::new();
    context.publish(&statuses);
    Box::new(Neighbours { context, last: None, statuses, known_units: Vec::new() })
}

impl Worker for Neighbours {
    fn tick(&mut self, _: Wake) -> Result<Option<Duration>> {
        let wanted = self.wanted();
        let unchanged_for = self.last.as_ref().filter(|(last, _)| *last == wanted);
        if let Some(left) = unchanged_for.and_then(|(_, at)| LOOK_EVERY.checked_sub(at.elapsed())) {
            return Ok(Some(left));
        }
        let statuses = self.apply(&wanted).unwrap_or_else(|why| {
            let status = |it: &Neighbour| NeighbourStatus {
                unit: it.unit.clone(),
                reason: Some(why.clone()),
                ..NeighbourStatus::default()
            };
            wanted.neighbours.iter().map(status).collect()
        });
        if wanted.limits.is_ok() {
            log_news(&statuses, &self.statuses);
        }
        self.context.publish(&statuses);
        self.statuses = statuses;
        self.last = (!wanted.neighbours.is_empty()).then(|| (wanted, Instant::now()));
        Ok(self.last.as_ref().map(|_| LOOK_EVERY))
    }

    fn let_go(&mut self, cause: Cause) -> Result<()> {
        self.last = None;
        if cause == Cause::Stall {
            // The next tick puts back whatever the watchdog has removed. Freeing the rest first
            // would reload systemd twice more.
            return Ok(());
        }
        Ok(drop_ins::release(self.context.state_dir(), cause)?)
    }
}

impl Neighbours {
    fn wanted(&self) -> Wanted {
        let (policy, clusters) = (self.context.policy(), &self.context.clusters);
        let limits = || {
            if policy.neighbours.is_empty() {
                return Ok(Vec::new());
            } else if !under_systemd() {
                return Err("changing a unit takes root and systemd".into());
            } else if clusters.switches.get().has_no_host {
                return Err("the daemon runs with --no-host".into());
            }
            policy.weights.permit()?;
            self.context.permit()?;
            let topology = clusters.topology().map_err(|why| why.to_string())?;
            policy.neighbours_on(&topology).map_err(|why| why.message)
        };
        let engines = clusters.all().into_iter().map(|it| it.cluster.engine.get());
        let servers = engines.filter(|it| !it.is_stranger).filter_map(|it| Some(it.server?.pid));
        Wanted {
            neighbours: policy.neighbours.clone(),
            limits: limits(),
            servers: servers.collect(),
        }
    }

    fn apply(&mut self, wanted: &Wanted) -> Result<Vec<NeighbourStatus>, String> {
        let state_dir = self.context.state_dir();
        match &wanted.limits {
            Ok(all) if !all.is_empty() => {
                limits::tend(state_dir, all, &wanted.servers, &mut self.known_units)
                    .map_err(|why| why.to_string())
            }
            withheld => {
                drop_ins::release(state_dir, Cause::Exit).map_err(|why| {
                    log::error!("could not take the neighbours' limits back: {why}");
                    format!("its limits could not be taken back: {why}")
                })?;
                withheld.clone().map(|_| Vec::new())
            }
        }
    }
}

fn log_news(now: &[NeighbourStatus], before: &[NeighbourStatus]) {
    for NeighbourStatus { unit, reason, .. } in now {
        let is_known = before.iter().any(|it| (&it.unit, &it.reason) == (unit, reason));
        if let Some(why) = reason.as_ref().filter(|_| !is_known) {
            log::warn!(event = "neighbour", unit = unit.as_str(); "the neighbour {unit}: {why}");
        }
    }
}
