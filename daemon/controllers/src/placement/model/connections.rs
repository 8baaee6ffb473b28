//! Where each backend's packets arrive, and whether the network card keeps them there.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::situation::Situation;
use crate::packets::SteeringState;
use crate::tunables::TUNABLES;
use crate::{CpuId, PoolId};

/// One look at a busy backend whose client is on another host.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Connection {
    /// The CPU that took in its last packet.
    pub arrives_on: CpuId,
    pub runs_on: CpuId,
    /// Packets with data, a second.
    pub packets: f64,
}

/// What the looks at one backend's connection have shown.
#[derive(Clone, Copy, Debug, Default)]
pub struct Flow {
    /// Where the card delivers its packets. It cannot be seen while we steer them elsewhere.
    pub arrives_in: Option<PoolId>,
    pub is_away: bool,
    pub packets: f64,
    pub moved_at: Option<Duration>,
    /// A backend does not chase packets that keep moving.
    pub wanders_until: Duration,
}

/// A card that hashes delivers to one place wherever the backend is. One that follows the sender,
/// like the operator's own RFS, delivers to the backend.
#[derive(Clone, Debug, Default)]
pub struct Card {
    /// Recent looks at which packets had stayed away from their backend, and had gone after it.
    stayed: f64,
    followed: f64,
    pub hashes: bool,
    /// Whether a hashing card's packets came to another pool in the last looks.
    pub has_moved_a_queue: bool,
}

impl Card {
    /// Whether backends have been seen to change pools, and their packets to go after them.
    pub fn follows(&self) -> bool {
        !self.hashes && self.followed >= TUNABLES.packets.fewest_looks.max(2.0 * self.stayed)
    }

    /// Updates the flows of the backends that have just been looked at.
    pub fn learn<'a>(
        &mut self,
        situation: &Situation,
        looks: impl Iterator<Item = (&'a Connection, &'a mut Flow)>,
    ) {
        let (tunables, now) = (&TUNABLES.packets, situation.now);
        let is_steered = situation.host.packet_steering == SteeringState::On;
        let (mut stayed, mut followed, mut moved) = (0.0, 0.0, false);
        for (seen, flow) in looks {
            let pools = [seen.arrives_on, seen.runs_on].map(|it| situation.setting.pool_of_cpu(it));
            let [Some(arrives_in), Some(runs_in)] = pools else { continue };
            flow.is_away = arrives_in != runs_in;
            flow.packets = seen.packets;
            if is_steered {
                continue;
            }
            match flow.arrives_in.replace(arrives_in) {
                Some(earlier) if earlier == arrives_in => stayed += f64::from(flow.is_away),
                Some(_) => {
                    followed += f64::from(!flow.is_away);
                    moved = true;
                    if flow.moved_at.replace(now).is_some_and(|at| now < at + tunables.wandering) {
                        flow.wanders_until = now + tunables.wandering;
                    }
                }
                None => {}
            }
        }
        // Backends that are all with their packets show nothing, so counts do not fade with time.
        let kept = 0.5f64.powf((stayed + followed) / tunables.looks_kept);
        self.stayed = kept * self.stayed + stayed;
        self.followed = kept * self.followed + followed;
        self.hashes = match self.hashes {
            true => self.stayed >= self.followed / 2.0,
            false => self.stayed >= tunables.fewest_looks.max(2.0 * self.followed),
        };
        self.has_moved_a_queue = self.hashes && moved;
    }
}
