//! Which causes show in one second, and how many sessions each holds up.
//!
//! More load brings more of every wait, so waiting alone proves nothing. Each cause needs a sign
//! of its own. A wait that only passes another cause on is not counted as a cause.

use super::second::Second;
use super::time::Spent;
use super::usual::{Usual, stretch};
use crate::incident::Cause;

/// Fewer sessions than this are not felt.
const FELT: f64 = 0.05;
/// One whole session, less what sampling misses.
const ONE: f64 = 0.9;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Signal {
    /// A checkpoint shows as `Disk`: only its finding tells the two apart.
    pub cause: Cause,
    pub held: f64,
    pub shows: bool,
    /// It is an incident however usual it has become.
    pub is_grave: bool,
    /// It follows from another cause, but is worth telling.
    pub is_symptom: bool,
}

impl Signal {
    fn new(cause: Cause, held: f64, shows: bool) -> Self {
        Self { cause, held, shows, is_grave: false, is_symptom: false }
    }
}

/// One for each cause but a crash and a checkpoint.
pub fn all(second: &Second, usual: &Usual) -> [Signal; 10] {
    let outer = [throttled(second), steal(second), memory(second), other_process(second, usual)];
    let [throttled, steal, memory, other_process] = outer;
    let is_starved = outer.iter().any(|it| it.shows);

    let mut disk = disk(second, usual, is_starved);
    // Pages that were reclaimed are read again.
    disk.shows &= !memory.shows;
    let mut own_load = own_load(second, usual, other_process.shows);
    own_load.shows &= !(throttled.shows || steal.shows || memory.shows);
    let mut lwlock = lwlock(second);
    lwlock.shows &= !is_starved && !disk.shows;
    let late = second.late[Spent::Other];
    let unknown =
        Signal::new(Cause::Unknown, late, late >= ONE && !throttled.shows && !memory.shows);

    let is_slowed = is_starved || disk.shows || own_load.shows || lwlock.shows || unknown.shows;
    let is_passed_on = second.holder.as_ref().is_some_and(|holder| {
        (holder.waits_for_disk && disk.shows) || (holder.waits_for_other && unknown.shows)
    });
    let mut lock = lock(second, is_slowed);
    lock.shows &= !is_passed_on;

    let mut connections = connections(second);
    let waiting = second.time.held_up() - second.time[Spent::Queued];
    connections.is_symptom = (is_starved || disk.shows || lock.shows || unknown.shows)
        && waiting >= 0.25 * f64::from(second.clients.connected);
    own_load.shows &= !is_storm(second);
    [throttled, steal, memory, other_process, disk, own_load, lwlock, unknown, lock, connections]
}

fn throttled(second: &Second) -> Signal {
    let held = second.time[Spent::Throttled];
    Signal::new(Cause::Throttled, held, held >= (0.5 * second.time[Spent::Running]).max(FELT))
}

/// Waking an idle CPU counts as stolen time, so a light load can have a large share of it.
fn steal(second: &Second) -> Signal {
    let held = second.time[Spent::Stolen];
    Signal::new(Cause::Steal, held, second.host.steal >= 0.25 && held >= 0.5)
}

fn memory(second: &Second) -> Signal {
    let held = second.time[Spent::Reclaiming] + second.time[Spent::Disk] * second.host.memory_stall;
    Signal::new(Cause::Memory, held, second.host.is_short_of_memory() && held >= FELT)
}

fn other_process(second: &Second, usual: &Usual) -> Signal {
    let (taken, _) = usual.intruders(second);
    let share = (taken / second.host.cpus.max(1.0)).min(1.0);
    let (running, queued) = (second.time[Spent::Running], second.time[Spent::Queued]);
    let is_felt = queued >= (0.7 * running).max(FELT);
    let shows = second.host.is_saturated() && share >= 0.2 && is_felt;
    Signal::new(Cause::OtherProcess, queued * share, shows)
}

/// Far more sessions than CPUs, with no heavy statement to blame.
pub fn is_surge(second: &Second) -> bool {
    second.time[Spent::Queued] >= 3.0 * second.host.cpus + 10.0 && !has_heavy_work(second)
}

fn has_heavy_work(second: &Second) -> bool {
    second.heavy() >= 0.2 * second.host.cpus
}

fn own_load(second: &Second, usual: &Usual, has_intruder: bool) -> Signal {
    let (cpus, queued) = (second.host.cpus.max(1.0), second.time[Spent::Queued]);
    let is_saturated = second.host.is_saturated();
    if !has_heavy_work(second) {
        let shows = is_saturated && is_surge(second) && !has_intruder;
        return Signal::new(Cause::OwnLoad, if queued > cpus { queued } else { 0.0 }, shows);
    }
    let usual_stretch = usual.stretch.get().unwrap_or(1.0);
    let slows_others = second.light[Spent::Queued] >= FELT
        && stretch(second).is_some_and(|now| now >= (1.25 * usual_stretch).max(1.5));
    let slow_each_other = queued - second.light[Spent::Queued] >= cpus.max(2.0 * ONE);
    // Beside an intruder, a heavy statement or two are victims.
    let is_alone = !has_intruder || second.heavy() >= 0.4 * cpus;
    let shows = is_saturated && is_alone && (slows_others || slow_each_other);
    let share = if has_intruder { second.heavy() / cpus } else { 1.0 };
    Signal { is_grave: slows_others, ..Signal::new(Cause::OwnLoad, queued * share, shows) }
}

fn disk(second: &Second, usual: &Usual, is_starved: bool) -> Signal {
    let late = second.late[Spent::Disk];
    let slow = usual.disk_latency.get().map_or(0.02, |usual| (3.0 * usual).max(0.005));
    let is_slow = second.host.disk_latency().is_some_and(|latency| latency >= slow);
    let is_blamed = is_slow || second.host.io_limit.is_some();
    // With no CPU to be had, whoever flushes the WAL is slow too.
    let has_cpus = !is_starved && second.time[Spent::Queued] < second.late_commits;
    let shows = (is_blamed && late >= 0.5) || (has_cpus && second.late_commits >= ONE);
    Signal::new(Cause::Disk, late, shows)
}

fn lwlock(second: &Second) -> Signal {
    let held = second.time[Spent::Lwlock];
    let working = second.time.total() - second.time[Spent::Client];
    let shows = held >= (0.25 * second.host.cpus).max(2.0) && held >= 0.35 * working;
    Signal::new(Cause::Lwlock, held, shows)
}

/// One transaction has kept others waiting for a second or more.
pub fn is_stall(second: &Second) -> bool {
    second.stuck >= ONE && second.holder.as_ref().is_none_or(|holder| holder.age >= 1.0)
}

fn lock(second: &Second, is_slowed: bool) -> Signal {
    let held = second.late[Spent::Lock];
    let is_queue = held >= 2.0 && held >= 0.5 * second.time[Spent::Lock] && !is_slowed;
    // Applications wait for advisory locks on purpose, some for ever.
    let is_grave = is_stall(second) && second.top_event(&["Lock"]) != Some("Lock:advisory");
    Signal { is_grave, ..Signal::new(Cause::Lock, held, is_stall(second) || is_queue) }
}

/// The CPUs go on starting and ending backends.
pub fn is_storm(second: &Second) -> bool {
    let host = &second.host;
    host.is_saturated()
        && host.churn >= 0.25 * host.cpus
        && host.forks >= 5.0
        && second.parallel_workers < 0.25
}

fn connections(second: &Second) -> Signal {
    let is_full = second.clients.is_full();
    let churn = if is_storm(second) { second.host.churn } else { 0.0 };
    Signal::new(Cause::Connections, f64::from(is_full) + churn, is_full || is_storm(second))
}
