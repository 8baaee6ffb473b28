//! The guard's thread that talks to the primary: it moves the slot, and passes reloads on.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread::sleep;
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use numasteer_model::Bytes;
use numasteer_postgres::account::Account;
use numasteer_postgres::discover::Phase;
use numasteer_postgres::sql::Endpoint;

use super::facts::{Facts, recorded_copy};
use super::messages::Orders;
use crate::standby::server::{Slot, guard};
use crate::threads::{self, Shared};

/// Each question may be a line in the primary's log.
const EVERY: Duration = Duration::from_secs(2);
const STEP: Duration = Duration::from_millis(200);
/// The slot is moved sooner if the standby has come this far.
const STRIDE: Bytes = Bytes::mib(16);
/// A standby that has been silent for this long is dead or hung, and gets no WAL held for it.
const SILENCE: Duration = Duration::from_secs(30);

pub fn start(state_dir: PathBuf, orders: Orders, account: Account, facts: Arc<Shared<Facts>>) {
    let (socket_dir, role) = (orders.socket_dir.clone(), account.name.clone());
    let endpoint = Endpoint { socket_dir, port: orders.port, role, account };
    threads::spawn("session", move || {
        while orders.primary.is_alive() {
            if let Err(why) = follow(&state_dir, &orders, &endpoint, &facts) {
                facts.with(|facts| facts.trouble = Some(why.to_string()));
            }
            sleep(EVERY / 2);
        }
    });
}

/// The session ends as the primary begins to stop, since a smart shutdown would wait for it.
fn follow(
    state_dir: &Path,
    orders: &Orders,
    endpoint: &Endpoint,
    facts: &Shared<Facts>,
) -> numasteer_postgres::Result<()> {
    let goes_on = || {
        facts.with(|facts| facts.report.ending.is_none())
            && orders.primary.is_alive()
            && guard::lock_of(&orders.primary_dir).is_none_or(|(_, phase)| phase != Phase::Stopping)
    };
    if !goes_on() {
        return Ok(());
    }
    let mut slot = Slot::connect(endpoint, &orders.primary_dir)?;
    while goes_on() {
        let (Facts { received, heard_at, .. }, loaded_at) = (facts.get(), slot.loaded_at);
        slot.hold(heard_at.is_none_or(|at| at.elapsed() < SILENCE).then_some(received))?;
        let has_reloaded = slot.loaded_at != loaded_at;
        // It reads the primary's own pg_hba.conf and certificates. The daemon sees to the settings.
        if has_reloaded
            && let Some(standby) = recorded_copy(state_dir).ok().and_then(|it| it.server())
        {
            standby.process.signal(Signal::SIGHUP)?;
        }
        let asked_at = Instant::now();
        facts.with(|facts| {
            facts.followed_at = asked_at;
            facts.trouble = None;
            facts.max_wal_size = slot.max_wal_size;
            facts.report.is_ready = true;
            facts.report.reloads += u64::from(has_reloaded);
        });
        let has_moved = || facts.with(|facts| facts.received).beyond(received) >= STRIDE;
        while asked_at.elapsed() < EVERY && goes_on() && !has_moved() {
            sleep(STEP);
        }
    }
    Ok(())
}
