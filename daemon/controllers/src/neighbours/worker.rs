//! The thread that keeps other units' weights and CPUs.

use std::path::Path;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::time::Duration;

use numasteer_model::neighbours::{Neighbour, NeighbourStatus};
use numasteer_model::{CpuSet, Pid};
use numasteer_postgres::service::under_systemd;

use super::limits;
use crate::runtime::release::Cause;
use crate::runtime::watchdog::Pulse;
use crate::threads::{self, Shared};

/// For `status`, for instances that have started, and to give way to the operator's settings.
const LOOK_EVERY: Duration = Duration::from_secs(10);
/// It is well within the watchdog's.
const PATIENCE: Duration = Duration::from_secs(4);
/// Taking CPUs back has systemd reload twice. The unit allows a stop 25 s.
const PATIENCE_AT_A_STOP: Duration = Duration::from_secs(15);

#[derive(Clone, Default, PartialEq)]
pub struct Wishes {
    pub neighbours: Vec<(Neighbour, Option<CpuSet>)>,
    pub servers: Vec<Pid>,
    /// Why they are all to be left alone.
    pub withheld: Option<String>,
}

type Order = (Wishes, Sender<()>);

#[derive(Default)]
pub struct Neighbours {
    told: Wishes,
    orders: Option<Sender<Order>>,
}

impl Neighbours {
    /// It waits for systemd only where something is to be taken back, and then not for long.
    pub fn follow(
        &mut self,
        wishes: Wishes,
        state_dir: &Path,
        seen: &Arc<Shared<Vec<NeighbourStatus>>>,
        pulse: &Pulse,
    ) {
        if wishes == self.told || wishes.neighbours.is_empty() && self.orders.is_none() {
            return;
        }
        self.orders.get_or_insert_with(|| {
            let ((orders, inbox), state_dir, seen) =
                (mpsc::channel(), state_dir.to_owned(), seen.clone());
            let pulse = pulse.clone();
            threads::spawn("neighbours", move || keep(&state_dir, &inbox, &seen, &pulse));
            orders
        });
        self.tell(wishes, PATIENCE);
    }

    pub fn let_go(&mut self, cause: Cause) {
        match cause {
            // A look finds whatever the watchdog has removed. Freeing first would reload systemd twice more.
            Cause::Stall => self.tell(self.told.clone(), Duration::ZERO),
            _ => self.tell(Wishes::default(), PATIENCE_AT_A_STOP),
        }
    }

    fn tell(&mut self, wishes: Wishes, patience: Duration) {
        let (done, finished) = mpsc::channel();
        let is_taking_back = !self.told.is_void() && wishes.is_void();
        self.told = wishes.clone();
        let is_sent =
            self.orders.as_ref().is_some_and(|orders| orders.send((wishes, done)).is_ok());
        if is_sent && is_taking_back {
            let _ = finished.recv_timeout(patience);
        }
    }
}

impl Wishes {
    fn is_void(&self) -> bool {
        self.neighbours.is_empty() || self.withheld.is_some()
    }
}

fn keep(
    state_dir: &Path,
    inbox: &Receiver<Order>,
    seen: &Shared<Vec<NeighbourStatus>>,
    pulse: &Pulse,
) {
    let mut wishes = Wishes::default();
    let mut known_units = Vec::new();
    loop {
        let done = match inbox.recv_timeout(LOOK_EVERY) {
            Ok((next, done)) => {
                wishes = next;
                Some(done)
            }
            // The watchdog is taking the limits back.
            Err(RecvTimeoutError::Timeout) if pulse.has_stalled() => continue,
            Err(RecvTimeoutError::Timeout) => None,
            Err(RecvTimeoutError::Disconnected) => return,
        };
        let (statuses, earlier) = (tend(state_dir, &wishes, &mut known_units), seen.get());
        for NeighbourStatus { unit, reason, .. } in &statuses {
            let is_news = |why: &&String| {
                !earlier.iter().any(|it| it.unit == *unit && it.reason.as_ref() == Some(why))
            };
            if let Some(why) = reason.as_ref().filter(is_news).filter(|_| wishes.withheld.is_none())
            {
                log::warn!(event = "neighbour", unit = unit.as_str(); "the neighbour {unit}: {why}");
            }
        }
        seen.set(statuses);
        done.map(|done| done.send(()));
    }
}

fn tend(state_dir: &Path, wishes: &Wishes, known_units: &mut Vec<String>) -> Vec<NeighbourStatus> {
    let outcome = match &wishes.withheld {
        _ if !under_systemd() => Err("changing a unit takes root and systemd".into()),
        None if !wishes.is_void() => {
            limits::tend(state_dir, &wishes.neighbours, &wishes.servers, known_units)
                .map_err(|why| why.to_string())
        }
        withheld => Err(match limits::release(state_dir, Cause::Exit) {
            Ok(()) => withheld.clone().unwrap_or_default(),
            Err(why) => {
                log::error!("could not take the neighbours' limits back: {why}");
                format!("its limits could not be taken back: {why}")
            }
        }),
    };
    outcome.unwrap_or_else(|why| {
        let status = |(it, _): &(Neighbour, _)| NeighbourStatus {
            unit: it.unit.clone(),
            reason: Some(why.clone()),
            ..NeighbourStatus::default()
        };
        wishes.neighbours.iter().map(status).collect()
    })
}
