//! The kernel's account of a server's processes. The cost is bounded, however many there are.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use numasteer_linux::steering::own_memory::OwnMemory;
use numasteer_linux::steering::process::exit::ExitWatch;
use numasteer_linux::steering::process::{self, CpuTimes, TimesFile, usage};
use numasteer_model::activity::{Kind, Sample, Session, State};
use numasteer_model::incident::Culprit;
use numasteer_model::watch::{Clients, Measured, culprit};
use numasteer_model::{Bytes, Pid};

use super::surroundings::is_due;
use crate::activity::Feed;

/// The processes whose scheduling is read. The others' is estimated from the samples.
const MOST_TRACKED: usize = 64;
/// After this long with no work, one gives way to any other.
const RESTED: Duration = Duration::from_secs(10);
/// The sizes that are read in one tick, in turn, of the processes that have done anything.
const SIZES_AT_ONCE: usize = 16;
/// Unless it is in a long statement, each is read again after this long at the earliest: if it had
/// changed, and if not.
const SIZE_LASTS: (Duration, Duration) = (Duration::from_secs(5), Duration::from_secs(30));
/// Samples can be missed, so the list of processes is checked this often.
const RECOUNT: Duration = Duration::from_secs(10);
/// Ticks and samples are out of step by less than this.
const LATE: Duration = Duration::from_millis(1500);
/// A process in a statement of this age has its size and its I/O read at each tick.
const LONG: Duration = Duration::from_millis(250);

#[derive(Default)]
pub struct Backends {
    tracked: BTreeMap<Pid, Tracked>,
    sizes: BTreeMap<Pid, Size>,
    /// The last whose size was read in turn.
    turn: Option<Pid>,
    measured_at: Option<Instant>,
    counted_at: Option<Instant>,
    arrivals: Vec<Pid>,
    newcomers: Option<Culprit>,
    most_slots: Option<(Culprit, u32)>,
}

struct Tracked {
    session: Session,
    times: CpuTimes,
    times_file: Option<TimesFile>,
    traffic: Option<Bytes>,
    worked_at: Instant,
    exit: Option<ExitWatch>,
}

#[derive(Clone, Copy, Default)]
struct Size {
    bytes: Option<Bytes>,
    is_current: bool,
    lasts_until: Option<Instant>,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Work {
    is_long: bool,
    /// The samples in which it had no wait event.
    on_cpu: u32,
}

impl Backends {
    pub fn contains(&self, pid: Pid) -> bool {
        self.sizes.contains_key(&pid)
    }

    pub fn some_pids(&self) -> impl Iterator<Item = Pid> {
        self.tracked.keys().copied()
    }

    /// Those that died of a signal, which the postmaster takes for a crash.
    pub fn killed(&self) -> Vec<(Culprit, Signal)> {
        let killed = |it: &Tracked| Some((it.exit.as_ref()?.killed_by()?, culprit(&it.session)));
        self.tracked.values().filter_map(killed).map(|(signal, who)| (who, signal)).collect()
    }

    /// Those that have worked since the last call. `descriptors` is for how many it may keep files open.
    pub fn measure(
        &mut self,
        samples: &[&Sample],
        feed: &Feed,
        descriptors: usize,
    ) -> BTreeMap<Pid, Measured> {
        let now = Instant::now();
        // After a rest, all the work was done in the time of these samples.
        let covered: Duration = samples.iter().map(|sample| sample.covers).sum();
        let passed = self.measured_at.replace(now).map(|at| now - at);
        let passed = passed.map(|it| if it > covered + LATE { covered } else { it });
        let work = self.follow(samples, feed);
        let sessions = feed.with_sessions(|all| {
            let tracked = self.tracked.keys().filter(|pid| work.contains_key(pid));
            Vec::from_iter(tracked.filter_map(|pid| all.get(pid).cloned()))
        });
        let mut measured = BTreeMap::new();
        for session in sessions.unwrap_or_default() {
            let (pid, is_long) = (session.pid, work[&session.pid].is_long);
            let (Some(tracked), Some(passed)) = (self.tracked.get_mut(&pid), passed) else {
                continue;
            };
            measured.extend(tracked.renew(session, is_long, passed).map(|it| (pid, it)));
            if is_long {
                self.read_size(pid);
            }
        }
        self.admit(&work, feed, descriptors);
        self.read_sizes_in_turn();
        measured
    }

    pub fn clients(&mut self, sample: &Sample, feed: &Feed) -> Clients {
        let connections = sample.connections;
        let (mut known, mut total, mut largest) = (0, Bytes::ZERO, None);
        for (size, pid) in self.sizes.iter().filter_map(|(pid, size)| Some((size.bytes?, *pid))) {
            (known, total, largest) = (known + 1, total + size, largest.max(Some((size, pid))));
        }
        let mut clients = Clients {
            connected: connections.clients,
            limit: connections.most.saturating_sub(connections.reserved),
            memory_bytes: (known * 10 >= self.sizes.len() * 9).then_some(total),
            ..Clients::default()
        };
        let arrivals = std::mem::take(&mut self.arrivals);
        let _unavailable = feed.with_sessions(|all| {
            clients.largest = largest.and_then(|(size, pid)| Some((culprit(all.get(&pid)?), size)));
            // It goes over every session.
            if !clients.is_full() {
                self.most_slots = None;
            } else if self.most_slots.is_none() || !arrivals.is_empty() {
                self.most_slots = commonest(all.values());
            }
            let newcomers = commonest(arrivals.iter().filter_map(|pid| all.get(pid)));
            self.newcomers = newcomers.map(|(who, _)| who).or(self.newcomers.take());
        });
        Clients {
            newcomers: self.newcomers.clone(),
            most_slots: self.most_slots.clone(),
            ..clients
        }
    }

    /// Notes who has come and gone, and returns who has worked.
    fn follow(&mut self, samples: &[&Sample], feed: &Feed) -> BTreeMap<Pid, Work> {
        let mut work = BTreeMap::<Pid, Work>::new();
        for sample in samples {
            for pid in &sample.ended {
                work.remove(pid);
                self.sizes.remove(pid);
                self.tracked.remove(pid);
            }
            sample.stirred.iter().for_each(|pid| _ = work.entry(*pid).or_default());
            for session in sample.sessions.iter().filter(|it| it.state == State::Active) {
                let its = work.entry(session.pid).or_default();
                its.on_cpu += u32::from(session.wait.is_none());
                its.is_long |= its.on_cpu > 0 && session.running_for(sample.at) >= Some(LONG);
            }
        }
        for pid in work.keys() {
            let size = self.sizes.entry(*pid).or_insert_with(|| {
                self.arrivals.push(*pid);
                Size::default()
            });
            size.is_current = false;
        }
        if is_due(&mut self.counted_at, RECOUNT) {
            let _unavailable = feed.with_sessions(|all| {
                self.sizes.retain(|pid, _| all.contains_key(pid));
                self.tracked.retain(|pid, _| all.contains_key(pid));
                all.keys().for_each(|pid| _ = self.sizes.entry(*pid).or_default());
                // While there is room, idle ones are tracked too, in case they are killed.
                let idle = all.keys().take(MOST_TRACKED - self.tracked.len());
                idle.for_each(|pid| _ = work.entry(*pid).or_default());
            });
        }
        work
    }

    /// The busiest take the places of those that have rested longest.
    fn admit(&mut self, work: &BTreeMap<Pid, Work>, feed: &Feed, descriptors: usize) {
        let mut waiting: Vec<_> =
            work.iter().filter(|it| !self.tracked.contains_key(it.0)).collect();
        waiting.sort_by_key(|(_, work)| Reverse(**work));
        for (pid, its) in waiting.into_iter().take(MOST_TRACKED) {
            if self.tracked.len() >= MOST_TRACKED {
                let claim =
                    |(pid, it): (&Pid, &Tracked)| (work.get(pid).copied(), it.worked_at, *pid);
                let Some((theirs, worked_at, weakest)) = self.tracked.iter().map(claim).min()
                else {
                    return;
                };
                let gives_way = match theirs {
                    Some(theirs) => its.is_long && !theirs.is_long,
                    None => its.on_cpu > 1 || worked_at.elapsed() >= RESTED,
                };
                if !gives_way {
                    return;
                }
                self.tracked.remove(&weakest);
            }
            let session = feed.with_sessions(|all| all.get(pid).cloned()).ok().flatten();
            let has_files = |it: &&Tracked| it.exit.is_some() || it.times_file.is_some();
            let has_room = self.tracked.values().filter(has_files).count() < descriptors;
            let times_file = has_room.then(|| TimesFile::open(*pid)).flatten();
            let Some((session, times)) = session.zip(cpu_times(*pid, times_file.as_ref())) else {
                continue;
            };
            let (exit, worked_at) =
                (has_room.then(|| ExitWatch::of(*pid)).flatten(), Instant::now());
            let tracked = Tracked { session, times, times_file, traffic: None, worked_at, exit };
            self.tracked.insert(*pid, tracked);
        }
    }

    fn read_sizes_in_turn(&mut self) {
        let (now, turn) = (Instant::now(), self.turn.unwrap_or(Pid(0)));
        let is_stale =
            |it: &Size| !it.is_current && it.lasts_until.is_none_or(|until| now >= until);
        let in_turn = self.sizes.range(turn..).chain(self.sizes.range(..turn));
        let due = in_turn.filter(|(_, it)| is_stale(it)).map(|(pid, _)| *pid);
        for pid in Vec::from_iter(due.take(SIZES_AT_ONCE)) {
            self.read_size(pid);
            self.turn = Some(pid);
        }
    }

    fn read_size(&mut self, pid: Pid) {
        match OwnMemory::of(pid) {
            Ok(own) => {
                let bytes = Some(own.total());
                let is_same = self.sizes.get(&pid).is_some_and(|it| it.bytes == bytes);
                let lasts = if is_same { SIZE_LASTS.1 } else { SIZE_LASTS.0 };
                let lasts_until = Some(Instant::now() + lasts);
                self.sizes.insert(pid, Size { bytes, is_current: true, lasts_until })
            }
            Err(_) => self.sizes.remove(&pid),
        };
    }
}

impl Tracked {
    fn renew(&mut self, session: Session, is_long: bool, passed: Duration) -> Option<Measured> {
        let now = cpu_times(session.pid, self.times_file.as_ref())?;
        let then = std::mem::replace(&mut self.times, now);
        let traffic = is_long.then(|| usage::disk_traffic(session.pid)).flatten();
        let moved = traffic.zip(std::mem::replace(&mut self.traffic, traffic));
        (self.session, self.worked_at) = (session.clone(), Instant::now());
        let share = |time: Duration| time.div_duration_f64(passed).min(1.0);
        let running = share(now.ran.saturating_sub(then.ran));
        let queued = share(now.waited?.saturating_sub(then.waited?)).min(1.0 - running);
        let io = moved.map(|(now, then)| now.saturating_sub(then).0 as f64 / passed.as_secs_f64());
        let is_stopped = is_long
            && running + queued < 0.01
            && usage::Usage::of(session.pid).is_some_and(|it| !it.is_runnable);
        Some(Measured { session, running, queued, is_stopped, io })
    }
}

fn cpu_times(pid: Pid, open: Option<&TimesFile>) -> Option<CpuTimes> {
    open.map_or_else(|| process::cpu_times(pid).ok(), TimesFile::read)
}

/// The names that most of these clients have, and how many.
fn commonest<'a>(sessions: impl Iterator<Item = &'a Session>) -> Option<(Culprit, u32)> {
    let mut counts = BTreeMap::new();
    for session in sessions.filter(|it| it.kind == Kind::Client && it.identity.role.is_some()) {
        let names = &session.identity;
        let key = (&names.database, &names.role, &names.application);
        counts.entry(key).or_insert((session, 0)).1 += 1;
    }
    let (session, count) = counts.into_values().max_by_key(|(_, count)| *count)?;
    Some((Culprit { pid: None, query_id: None, ..culprit(session) }, count))
}
