//! The thread that guards some servers. It writes no file and no log line, asks no other program
//! and takes no order from the runtime, so it goes on when the rest of the daemon is held up.

use std::collections::BTreeMap;
use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use numasteer_linux::clock::{thread_cpu_time, unix_time};
use numasteer_linux::root::Root;
use numasteer_linux::steering::headroom::{self, Headroom};
use numasteer_linux::steering::pressure::{self, Trigger};
use numasteer_linux::steering::{home_node, load};
use numasteer_model::memory_guard::{
    Action, Backend, Held, LEAST_TO_END, LONGEST_WAIT, Reason, RoomLeft, RoomWatch, SHORTEST_WAIT,
    Scope, Shortage, Verdict,
};
use numasteer_model::{Bytes, ClusterName, CpuSet};

use super::report::NAME;
use super::server::{Sent, Server, Ward};
use super::suspects::Suspects;
use crate::threads;

const FIND_SCOPES_EVERY: Duration = Duration::from_secs(5);
/// With room to spare, all backends are read for the status and as a baseline: after this multiple
/// of the CPU time that it last took, within these bounds.
const READ_ALL_EVERY: (u32, Duration, Duration) =
    (2000, Duration::from_secs(5), Duration::from_secs(120));
/// The least wait after a look, as a multiple of its CPU time, unless it has to act soon.
const REST_WHEN_ACTING: u32 = 10;
const REST_WHEN_REPORTING: u32 = 100;

/// Servers that are judged together. To each party, the others are like any other process.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Party {
    /// Otherwise the guard only reports.
    pub acts: bool,
    /// A stranger's server is a party of its own. So no other cluster's query is ended for it, and
    /// nothing that it does can hold up the others' thread.
    pub stranger: Option<ClusterName>,
}

/// Dropping it ends the thread.
pub struct GuardThread {
    bell: UnixStream,
    /// Why it does not run ahead of the backends, though it should.
    pub not_first: Arc<OnceLock<String>>,
}

struct Guard {
    started: Instant,
    acts: bool,
    cpus: usize,
    servers: Vec<Server>,
    scopes: BTreeMap<Scope, Watched>,
    find_scopes_at: Duration,
    read_rooms_at: Duration,
    read_large_at: Duration,
    read_all_at: Duration,
}

struct Watched {
    /// Places in the guard's `servers`.
    members: Vec<usize>,
    watch: RoomWatch,
    suspects: Option<Suspects>,
    is_reported: bool,
}

impl GuardThread {
    /// `all_cpus` are the daemon's, if the caller has fewer. A `trigger` wakes it early.
    pub fn start(
        party: &Party,
        wards: Vec<Ward>,
        all_cpus: Option<&CpuSet>,
        trigger: Option<Trigger>,
    ) -> io::Result<Self> {
        let (acts, runs_first) = (party.acts, party.acts && party.stranger.is_none());
        // One that acts must not wait for a full node while another has a free CPU.
        let cpus = all_cpus.filter(|_| acts).cloned();
        let (ours, its) = UnixStream::pair()?;
        ours.set_nonblocking(true)?;
        let thread = Self { bell: ours, not_first: Arc::default() };
        let not_first = thread.not_first.clone();
        threads::spawn(NAME, move || {
            let has_cpus = cpus.as_ref().map_or(Ok(()), home_node::leave);
            let is_first = if runs_first { pressure::run_first() } else { Ok(()) };
            if let Err(why) = is_first.and(has_cpus) {
                not_first.get_or_init(|| why.to_string());
            }
            let guard = Guard {
                started: Instant::now(),
                acts,
                cpus: load::online_cpus().map_or(1, |cpus| cpus.len()),
                servers: wards.into_iter().map(|ward| Server::new(ward, acts)).collect(),
                scopes: BTreeMap::new(),
                find_scopes_at: Duration::ZERO,
                read_rooms_at: Duration::ZERO,
                read_large_at: Duration::ZERO,
                read_all_at: Duration::ZERO,
            };
            guard.run(its, trigger);
        });
        Ok(thread)
    }

    pub fn wake(&mut self) {
        let _is_being_woken_if_full = self.bell.write(&[0]);
    }
}

impl Guard {
    fn run(mut self, mut bell: UnixStream, mut trigger: Option<Trigger>) {
        loop {
            let wait = PollTimeout::try_from(self.look()).unwrap_or(PollTimeout::MAX);
            let mut files = vec![PollFd::new(bell.as_fd(), PollFlags::POLLIN)];
            files.extend(trigger.iter().map(|it| PollFd::new(it.as_fd(), PollFlags::POLLPRI)));
            let _looks_again_if_interrupted = poll(&mut files, wait);
            let events =
                |at: usize| files.get(at).and_then(PollFd::revents).unwrap_or(PollFlags::empty());
            let (rung, pressure) = (events(0), events(1));
            if !rung.is_empty() && bell.read(&mut [0; 64]).is_ok_and(|count| count == 0) {
                return;
            } else if !(rung | pressure).is_empty() {
                // The pressure may come from a limit that has just been set.
                (self.find_scopes_at, self.read_rooms_at) = (Duration::ZERO, Duration::ZERO);
            }
            trigger.take_if(|_| pressure.contains(PollFlags::POLLERR));
        }
    }

    /// Returns the time until the next look.
    fn look(&mut self) -> Duration {
        let (mut now, cpu_before) = (self.started.elapsed(), thread_cpu_time());
        self.servers.iter_mut().for_each(Server::follow_policy);
        if now >= self.find_scopes_at {
            self.find_scopes_at = now + FIND_SCOPES_EVERY;
            self.find_scopes();
        }
        // Without the figure, the limits are held to the pace of the other readings.
        let has_limits = self.servers.iter().any(|server| server.limits.is_some());
        let allocated = has_limits.then(|| headroom::allocated(&Root::live()).ok()).flatten();
        // A wait is cut to whole milliseconds.
        let mut reads_rooms = now + Duration::from_millis(1) >= self.read_rooms_at;
        if reads_rooms {
            self.read_rooms(now);
        }
        let is_wanted = reads_rooms && self.scopes.values().any(|it| it.watch.wants_backends());
        if is_wanted || now >= self.read_all_at {
            (now, reads_rooms) = (self.read_all(now, allocated.unwrap_or_default()), true);
        } else {
            self.read_where_due(now, allocated, reads_rooms);
        }
        self.hold_to_limits(now);
        if reads_rooms {
            self.make_room(now);
            let next = self.scopes.values().map(|it| it.watch.next_look()).min();
            self.read_rooms_at = now + next.unwrap_or(LONGEST_WAIT);
        }

        let limits = self.servers.iter().filter_map(|it| Some(it.limits?.next_look(allocated?)));
        let mut wait = limits.fold(self.read_rooms_at.saturating_sub(now), Duration::min);
        let is_pending = self.servers.iter().any(|server| server.signals.are_pending(now));
        if is_pending {
            wait = wait.min(SHORTEST_WAIT);
        }
        let nears_limit = |it: &Backend| it.limit.is_some() && it.is_growing();
        let is_urgent = is_pending
            || self.scopes.values().any(|it| it.watch.is_running_out())
            || self.servers.iter().flat_map(|server| &server.backends).any(nears_limit);
        let rest = match (self.acts, is_urgent) {
            (true, true) => 0,
            (true, false) | (false, true) => REST_WHEN_ACTING,
            (false, false) => REST_WHEN_REPORTING,
        };
        // A reading that a fall has called for is no reason to be late for the next.
        let rest = if is_wanted && !self.is_short() { 0 } else { rest };
        wait.max((thread_cpu_time() - cpu_before) * rest).clamp(SHORTEST_WAIT / 2, LONGEST_WAIT)
    }

    fn is_short(&self) -> bool {
        self.scopes.values().any(|it| it.watch.is_short())
    }

    fn find_scopes(&mut self) {
        let mut members = BTreeMap::<Scope, Vec<usize>>::new();
        for (at, server) in self.servers.iter_mut().enumerate() {
            server.find_scopes();
            for scope in server.headroom.iter().flat_map(Headroom::scopes) {
                members.entry(scope.clone()).or_default().push(at);
            }
        }
        self.scopes.retain(|scope, watched| members.get(scope) == Some(&watched.members));
        for (scope, members) in members {
            self.scopes.entry(scope).or_insert_with(|| {
                self.read_rooms_at = Duration::ZERO;
                Watched {
                    members,
                    watch: RoomWatch::new(self.cpus),
                    suspects: None,
                    is_reported: false,
                }
            });
        }
    }

    fn read_rooms(&mut self, now: Duration) {
        let host = headroom::of_host(&Root::live());
        self.scopes.retain(|scope, Watched { members, watch, .. }| {
            let Ok(host) = &host else { return false };
            let all = members.iter().filter_map(|at| self.servers[*at].headroom.as_ref());
            // They differ only in the swap that each may use.
            let all = all.take(if host.swap > Bytes::ZERO { usize::MAX } else { 1 });
            let least =
                all.filter_map(|it| Some((it, it.room(scope, host)?))).min_by_key(|it| it.1.swap);
            least
                .map(|(headroom, room)| watch.look(now, room, || headroom.stalled_share(scope)))
                .is_some()
        });
        for (at, server) in self.servers.iter().enumerate() {
            let room = self.tightest(at);
            server.ward.status.with(|status| {
                if room.is_some() || host.is_err() {
                    status.unavailable_reason = host.as_ref().err().map(ToString::to_string);
                }
                status.room = room;
            });
        }
    }

    fn tightest(&self, server: usize) -> Option<RoomLeft> {
        let its = self.scopes.iter().filter(|(_, it)| it.members.contains(&server));
        let (scope, watched) = its.min_by_key(|(_, it)| it.watch.usable())?;
        Some(watched.watch.left_in(scope))
    }

    /// Reads every backend and then the rooms, and returns the time by then.
    fn read_all(&mut self, began: Duration, allocated: Bytes) -> Duration {
        let (cpu_before, is_first) = (thread_cpu_time(), self.read_all_at.is_zero());
        let tolerance =
            self.scopes.values().map(|it| it.watch.tolerance()).min().unwrap_or_default();
        let mut held = Vec::new();
        for server in &mut self.servers {
            server.read_all(began, tolerance, allocated);
            held.push(server.held());
            let largest = server.backends.first().filter(|it| it.size >= LEAST_TO_END);
            let largest = largest.map(|backend| server.holder(backend));
            server.ward.status.with(|status| status.largest = largest);
        }
        let now = self.started.elapsed();
        self.read_rooms(now);
        for Watched { members, watch, .. } in self.scopes.values_mut() {
            let sum = |part: fn(&Held) -> Bytes| members.iter().map(|at| part(&held[*at])).sum();
            let held = Held { backends: sum(|it| it.backends), segments: sum(|it| it.segments) };
            watch.mark(now, held, now - began);
        }
        let (times, least, most) = READ_ALL_EVERY;
        let took = if is_first { Duration::ZERO } else { thread_cpu_time() - cpu_before };
        self.read_all_at = now + (took * times).clamp(least, most);
        now
    }

    fn read_where_due(&mut self, now: Duration, allocated: Option<Bytes>, has_read_rooms: bool) {
        // A class can change while nothing grows.
        let is_time = now >= self.read_large_at;
        if is_time {
            self.read_large_at = now + LONGEST_WAIT;
        }
        for server in &mut self.servers {
            let limits = server.limits.zip(allocated);
            let has_parallel_query = server.backends.iter().any(|it| it.dynamic > Bytes::ZERO);
            if let Some((limits, allocated)) =
                limits.filter(|(it, allocated)| it.wants_all(*allocated))
            {
                server.read_all(now, limits.tolerance(), allocated);
            } else if limits.is_some_and(|(it, allocated)| is_time || it.wants_large(allocated))
                || server.signals.are_pending(now)
                || has_read_rooms && (has_parallel_query || !server.actions.is_empty())
            {
                server.read_large(now, allocated.unwrap_or_default());
            }
        }
    }

    fn hold_to_limits(&mut self, now: Duration) {
        for at in 0..self.servers.len() {
            let past = self.servers[at].backends.iter().filter(|it| it.passed_limit().is_some());
            for backend in Vec::from_iter(past.cloned()) {
                let room = self.tightest(at);
                press(&mut self.servers[at], now, &backend, (Reason::ClassLimit, room), false);
            }
        }
    }

    fn make_room(&mut self, now: Duration) {
        for (scope, watched) in &mut self.scopes {
            let Watched { members, watch, .. } = watched;
            let servers = &mut self.servers;
            let was_short = watch.is_short();
            watch.provide_for(members.iter().flat_map(|at| servers[*at].standings(now, false)));
            if !watch.is_short() || !was_short {
                // If it has only now become short, the next look reads every backend first.
                watched.end_shortage(servers);
                continue;
            }
            members.iter().for_each(|at| servers[*at].identify(now, true));
            let headroom = members.iter().find_map(|at| servers[*at].headroom.as_ref());
            watch.add_uncounted(headroom.map_or(Bytes::ZERO, |it| it.free_on_cpus(scope)));
            let is_urgent = watch.is_urgent();
            let all = members.iter().flat_map(|at| servers[*at].standings(now, is_urgent));
            match watch.judge(now, &Vec::from_iter(all), self.acts) {
                Verdict::Wait => {}
                Verdict::NoHelp => watched.name_the_cause(now, scope, servers),
                Verdict::End(chosen) => {
                    for &at in members.iter() {
                        let its = servers[at].backends.iter().filter(|it| chosen.contains(&it.pid));
                        for backend in Vec::from_iter(its.cloned()) {
                            let why = (Reason::NoRoom, Some(watch.left_in(scope)));
                            press(&mut servers[at], now, &backend, why, is_urgent);
                        }
                    }
                }
            }
        }
    }
}

/// Takes the next step against a backend, if one is due, and records it.
fn press(
    server: &mut Server,
    now: Duration,
    backend: &Backend,
    (reason, room): (Reason, Option<RoomLeft>),
    is_urgent: bool,
) {
    let Some(step) = server.signals.press(now, backend, is_urgent) else { return };
    let holder = server.holder(backend);
    let not_sent = match server.send(backend, step) {
        Sent::Yes => None,
        Sent::No(why) => Some(why),
        Sent::Stale => return,
    };
    let action = Action {
        number: 0,
        unix_time: unix_time(),
        step,
        reason,
        backend: holder,
        limit_bytes: backend.passed_limit(),
        room,
        not_sent,
        is_freed: false,
    };
    let number = server.ward.status.with(|status| status.add(action));
    server.actions.insert(backend.pid, number);
}

impl Watched {
    fn name_the_cause(&mut self, now: Duration, scope: &Scope, servers: &[Server]) {
        let (left, reserve) = (self.watch.usable(), self.watch.reserve());
        if self.is_reported {
            return;
        }
        let members = || self.members.iter().map(|at| &servers[*at]);
        let suspects = self.suspects.get_or_insert_with(|| {
            let is_small =
                |pid| members().filter_map(|it| it.family.size_of(pid)).any(|it| it < LEAST_TO_END);
            let headroom = members().find_map(|it| it.headroom.as_ref());
            Suspects::gather(now, is_small, |pid| {
                headroom.is_some_and(|it| it.is_shared_with(scope, pid))
            })
        });
        if left < reserve && (suspects.have_been_watched(now) || 2 * left.0 < reserve.0) {
            let (room, process) = (self.watch.left_in(scope), suspects.likeliest(reserve));
            let shortage = Shortage { unix_time: unix_time(), ended: None, room, process };
            members().for_each(|it| {
                it.ward.status.with(|status| status.shortage = Some(shortage.clone()))
            });
            self.is_reported = true;
        }
    }

    fn end_shortage(&mut self, servers: &[Server]) {
        if self.watch.usable().0 < 2 * self.watch.reserve().0 {
            return;
        }
        self.suspects = None;
        if std::mem::take(&mut self.is_reported) {
            for server in self.members.iter().map(|at| &servers[*at]) {
                server.ward.status.with(|status| status.end_shortage(unix_time()));
            }
        }
    }
}
