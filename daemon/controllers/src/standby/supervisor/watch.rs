//! One session on the standby, on a thread of its own, so that a standby which hangs is noticed.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use numasteer_linux::steering::process::Process;
use numasteer_model::standby::StandbyStatus;
use numasteer_postgres::discover::Postmaster;

use super::fitness::{self, Seen};
use crate::standby::server::{Lag, Reading, Unlogged};
use crate::threads::{self, Shared};

const EVERY: Duration = Duration::from_secs(2);
/// Listing the unlogged tables takes a session in each database that has some.
const UNLOGGED_EVERY: Duration = Duration::from_secs(10);

type Latest = Shared<Option<Result<Seen, String>>>;

/// The thread ends with this.
pub struct Watch {
    pub process: Process,
    latest: Arc<Latest>,
}

impl Watch {
    pub fn start(server: &Postmaster) -> Self {
        let (latest, standby) = (Arc::<Latest>::default(), server.clone());
        let its = Arc::downgrade(&latest);
        threads::spawn("standby", move || {
            while let Err(why) = keep_asking(&standby, &its)
                && its.upgrade().map(|latest| latest.set(Some(Err(why.to_string())))).is_some()
            {
                std::thread::sleep(EVERY);
            }
        });
        Self { process: server.process, latest }
    }

    pub fn latest(&self) -> Option<Seen> {
        self.latest.get()?.ok()
    }

    /// Whether it streams and has replayed what it was sent, or does so within a minute.
    pub fn is_streaming(&self) -> bool {
        self.latest().is_some_and(|seen| seen.lag.is_some_and(|lag| lag.as_secs() < 60))
    }

    /// Fills in the lag, and returns why it is not fit for readers.
    pub fn judge(&self, status: &mut StandbyStatus) -> Option<String> {
        let seen = match self.latest.get() {
            None => return Some("it has not answered yet".into()),
            Some(Err(why)) => return Some(format!("it cannot be asked: {why}")),
            Some(Ok(seen)) => seen,
        };
        let (Reading { sent, replayed, .. }, now) = (&seen.reading, Instant::now());
        if fitness::is_recent(&seen, now) {
            status.lag_seconds = seen.lag.map(|lag| lag.as_secs_f64());
            status.lag_bytes = sent.map(|sent| sent.beyond(*replayed));
        }
        status.unlogged = seen.unlogged.clone();
        fitness::unfit(&seen, now)
    }
}

fn keep_asking(standby: &Postmaster, latest: &Weak<Latest>) -> numasteer_postgres::Result<()> {
    let (limits, mut ask) = Reading::asker(standby.endpoint().connect_to_watch()?)?;
    let (mut lag, mut cut_off) = (Lag::default(), None);
    let (mut finder, mut unlogged, mut list_at) = (Unlogged::default(), Vec::new(), Instant::now());
    let began = Instant::now();
    loop {
        if Instant::now() >= list_at {
            (unlogged, list_at) = (finder.names(standby), Instant::now() + UNLOGGED_EVERY);
        }
        let reading = ask()?;
        cut_off = reading.sent.is_none().then(|| cut_off.unwrap_or(reading.at));
        let seen = Seen {
            limits: limits.clone(),
            lag: lag.after(&reading),
            reading,
            cut_off,
            unlogged: unlogged.clone(),
        };
        let has_caught_up = seen.lag.is_some();
        let Some(()) = latest.upgrade().map(|latest| latest.set(Some(Ok(seen)))) else {
            return Ok(());
        };
        let is_starting = !has_caught_up && began.elapsed() < 5 * EVERY;
        std::thread::sleep(if is_starting { EVERY / 8 } else { EVERY });
    }
}
