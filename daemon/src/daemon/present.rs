//! Handing the present to the history.

use std::time::Duration;

use numasteer_controllers::threads::lock;
use numasteer_model::history::Event;
use numasteer_model::status::Status;

use super::Daemon;
use super::status::WORRYING_SILENCE;
use crate::history::Present;

/// How long a reply, and the daemon's end, wait for the history to have what was done.
const REPLY_PATIENCE: Duration = Duration::from_millis(200);
const STOP_PATIENCE: Duration = Duration::from_secs(2);

impl Daemon {
    /// Returns the status that it read.
    pub fn note_present(&self) -> Status {
        // Read under the lock, so that no thread notes an older present after a newer one.
        let mut past = lock(&self.past);
        let present = self.present();
        past.note(&present);
        present.status
    }

    pub fn note_change(&self) {
        self.note_present();
        self.outbox.await_written(REPLY_PATIENCE);
    }

    pub(super) fn note_end(&self) {
        let mut past = lock(&self.past);
        past.end(&self.present());
    }

    pub(super) fn await_history(&self) {
        self.outbox.await_written(STOP_PATIENCE);
    }

    fn present(&self) -> Present {
        let (mut decisions, mut readings) = (Vec::new(), Vec::new());
        for cluster in self.clusters(None).into_iter().map(|engine| engine.cluster) {
            let taken = cluster.history.with(|history| history.take_unstored());
            readings.extend(taken.into_iter().map(|reading| (cluster.name.clone(), reading)));
            for mut decision in cluster.history.with(|history| history.take_news()) {
                decision.cluster = cluster.label.get();
                decisions.push(Event::of_decision(cluster.name.clone(), decision));
            }
        }
        Present {
            status: self.status(None),
            policy: self.runtime.clusters.policy(),
            is_stuck: self.silence() > WORRYING_SILENCE,
            readings,
            decisions,
        }
    }
}
