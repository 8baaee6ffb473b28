//! The queue of what is to be written, and the thread that hands it to the store's process.

use std::path::Path;
use std::sync::Arc;
use std::sync::mpsc::{self, SyncSender};
use std::thread::sleep;
use std::time::{Duration, Instant};

use numasteer_controllers::threads::{self, Shared};
use numasteer_model::history::Batch;

use super::store_process::StoreProcess;

/// The most that is queued while the disk is slow. Beyond that the oldest are dropped.
const MOST_MOMENTS: usize = 4;
const MOST_READINGS: usize = 1024;
const MOST_EVENTS: usize = 2048;
const WORRYING_WAIT: Duration = Duration::from_secs(30);

pub struct Outbox {
    state: Shared<State>,
    wake: SyncSender<()>,
}

#[derive(Default)]
struct State {
    waiting: Batch,
    writing_since: Option<Instant>,
    failure: Option<String>,
    is_to_close: bool,
}

impl Outbox {
    pub(super) fn start(state_dir: &Path) -> Arc<Self> {
        let (wake, woken) = mpsc::sync_channel(1);
        let outbox = Arc::new(Self { state: Shared::default(), wake });
        let (its, mut store) = (outbox.clone(), StoreProcess::new(state_dir));
        threads::spawn("history", move || {
            threads::stay_on_one_node();
            woken.iter().for_each(|()| its.write(&mut store));
        });
        outbox
    }

    /// Events wait for the next moment.
    pub(super) fn add(&self, batch: Batch) {
        let has_moment = !batch.moments.is_empty();
        self.state.with(|state| append(&mut state.waiting, batch));
        if has_moment {
            let _is_woken_already = self.wake.try_send(());
        }
    }

    /// For when `history` is turned off. The operator may go on to delete its files.
    pub(super) fn close(&self) {
        self.state.with(|state| {
            (state.waiting, state.failure) = Default::default();
            state.is_to_close = true;
        });
        let _is_woken_already = self.wake.try_send(());
    }

    /// For `status`.
    pub fn trouble(&self) -> Option<String> {
        let why = self.state.with(|state| match state.writing_since {
            Some(since) if since.elapsed() > WORRYING_WAIT => {
                Some("the disk does not answer".into())
            }
            _ => state.failure.clone(),
        });
        why.map(|why| format!("history is not stored: {why}"))
    }

    pub fn await_written(&self, patience: Duration) {
        let deadline = Instant::now() + patience;
        let is_busy = |it: &mut State| it.writing_since.is_some() || !it.waiting.moments.is_empty();
        while self.state.with(is_busy) && Instant::now() < deadline {
            sleep(Duration::from_millis(2));
        }
    }

    fn write(&self, store: &mut StoreProcess) {
        if self.state.with(|state| std::mem::take(&mut state.is_to_close)) {
            store.close();
        }
        let batch = self.state.with(|state| {
            (!state.waiting.moments.is_empty()).then(|| {
                state.writing_since = Some(Instant::now());
                std::mem::take(&mut state.waiting)
            })
        });
        let Some(mut batch) = batch else { return };
        let failure = store.write(&batch).err();
        let earlier = self.state.with(|state| {
            // The moments become a gap. Events are small, and are tried again.
            if failure.is_some() {
                batch.moments.clear();
                let newer = std::mem::replace(&mut state.waiting, batch);
                append(&mut state.waiting, newer);
            }
            state.writing_since = None;
            std::mem::replace(&mut state.failure, failure.clone())
        });
        match failure {
            _ if failure == earlier => {}
            Some(why) => log::warn!(event = "history"; "history is not stored: {why}"),
            None => log::info!(event = "history"; "history is stored again"),
        }
    }
}

fn append(all: &mut Batch, Batch { policy, steady_for, moments, late, events }: Batch) {
    (all.policy, all.steady_for) = (policy, steady_for);
    all.moments.extend(moments);
    all.moments.drain(..all.moments.len().saturating_sub(MOST_MOMENTS));
    all.late.extend(late);
    all.late.drain(..all.late.len().saturating_sub(MOST_READINGS));
    for event in events {
        all.events.retain(|earlier| !earlier.is_same_as(&event));
        all.events.push(event);
    }
    all.events.drain(..all.events.len().saturating_sub(MOST_EVENTS));
}
