//! Keeps the cards in line with what placement asks for.

use std::time::{Duration, Instant};

use anyhow::Result;
use numasteer_linux::ledger;
use numasteer_linux::tuning::Root;
use numasteer_model::packets::{PacketsStatus, SteeringRequest, SteeringState};

use super::cards::Cards;
use super::changes::Changes;
use crate::controller::{Cause, Wake, Worker};
use crate::runtime::context::Context;

const TICK_EVERY: Duration = Duration::from_secs(2);
/// For cards that come and go, and for settings that something else has changed.
const LOOK_EVERY: Duration = Duration::from_secs(10);

struct Packets {
    context: Context,
    held: Option<Held>,
}

/// Each setting is written once, so one that the operator changes stays theirs.
struct Held {
    request: SteeringRequest,
    cards: Cards,
    changes: Changes,
    looked_at: Instant,
}

pub fn start(context: Context) -> Box<dyn Worker> {
    crate::threads::stay_on_one_node();
    context.publish(&PacketsStatus::default());
    Box::new(Packets { context, held: None })
}

impl Worker for Packets {
    fn tick(&mut self, wake: Wake) -> Result<Option<Duration>> {
        let clusters = self.context.clusters.clone();
        if wake == Wake::Policy && clusters.packet_steering.get() == SteeringState::Unavailable {
            self.let_go(Cause::Pause)?;
            clusters.packet_steering.set(SteeringState::Off);
        }
        let is_allowed =
            clusters.all().iter().any(|it| it.cluster.policy.get().placement.steer_packets);
        let request = clusters.packet_request.get().filter(|_| is_allowed);
        match request.filter(|_| clusters.why_suspended(None).is_none()) {
            Some(request) => self.hold(request)?,
            None if self.held.is_some() => self.let_go(Cause::Pause)?,
            None => self.context.publish(&PacketsStatus::default()),
        }
        Ok(is_allowed.then_some(TICK_EVERY))
    }

    fn let_go(&mut self, cause: Cause) -> Result<()> {
        ledger::release::<Changes>(self.context.state_dir(), cause)?;
        self.held = None;
        self.context.clusters.packet_steering.with(|state| {
            if *state == SteeringState::On {
                *state = SteeringState::Off;
            }
        });
        self.context.publish(&PacketsStatus::default());
        Ok(())
    }
}

impl Packets {
    fn hold(&mut self, request: SteeringRequest) -> Result<()> {
        let same = self.held.as_ref().filter(|held| held.request == request);
        if same.is_some_and(|held| held.looked_at.elapsed() < LOOK_EVERY) {
            return Ok(());
        }
        let (root, clusters) = (Root::live(), self.context.clusters.clone());
        let cards = Cards::in_use(&root);
        let applied = match self.held.take_if(|it| it.request == request && it.cards == cards) {
            Some(held) => Ok(held.changes),
            None => {
                self.let_go(Cause::Pause)?;
                self.apply(&root, &cards, &request)
            }
        };
        let status = match &applied {
            Ok(changes) => changes.status(&root, &cards),
            Err(why) => PacketsStatus { reason: Some(why.clone()), ..PacketsStatus::default() },
        };
        if request.brings {
            let is_on = status.rfs_queues > 0;
            let state = if is_on { SteeringState::On } else { SteeringState::Unavailable };
            clusters.packet_steering.set(state);
        }
        self.context.publish(&status);
        let looked_at = Instant::now();
        self.held = applied.ok().map(|changes| Held { request, cards, changes, looked_at });
        Ok(())
    }

    fn apply(
        &self,
        root: &Root,
        cards: &Cards,
        request: &SteeringRequest,
    ) -> Result<Changes, String> {
        let clusters = &self.context.clusters;
        if clusters.switches.get().has_no_host {
            return Err("the daemon runs with --no-host".into());
        }
        self.context.permit()?;
        let mut changes = Changes::plan(root, cards, request, &clusters.policy().defaults.host);
        // Placement must not take the first steered packets for the card's doing.
        if request.brings {
            clusters.packet_steering.set(SteeringState::On);
        }
        changes.apply(root, cards, self.context.state_dir()).map_err(|why| why.to_string())?;
        Ok(changes)
    }
}
