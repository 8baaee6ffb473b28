//! Each process's weight: its class's, or more while heavier ones wait for it.
//!
//! Most locks are held for less time than lies between two samples. So a process that is caught
//! holding others up keeps their weight for a while, and for twice as long if it is caught again
//! after that. Each first catch is a stall, so the other connections of its pool are not waited for:
//! they return to weight 100 with it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use super::{Class, Slice, Weight};
use crate::Pid;
use crate::activity::{Kind, LockWait, Sample, Session, State, Wait, WaitKind};
use crate::analysis::wait_class::WaitClass;
use crate::back_off::BackOff;
use crate::tunables::TUNABLES;

#[derive(Clone, Debug, PartialEq)]
pub struct Member {
    pub session: Session,
    /// Its place among the classes.
    pub class: Option<usize>,
}

pub type Members = BTreeMap<Pid, Member>;

/// Processes that have been seen at something, each with the time until which that counts.
#[derive(Clone, Debug, Default)]
struct Lately(BTreeMap<Pid, Duration>);

impl Lately {
    fn note<'a>(
        &mut self,
        seen: impl Iterator<Item = &'a Session>,
        now: Duration,
        lasts: Duration,
    ) {
        self.0.retain(|_, until| now < *until);
        self.0.extend(seen.map(|session| (session.pid, now + lasts)));
    }

    fn has(&self, pid: Pid, now: Duration) -> bool {
        self.0.get(&pid).is_some_and(|until| now < *until)
    }
}

#[derive(Clone, Debug, Default)]
pub struct Weigher {
    classes: Vec<Weight>,
    /// By a parallel query's leader, or by the process itself.
    lifts: BTreeMap<Pid, Lift>,
    /// The pools of which a light client has been caught.
    pool_lifts: BTreeMap<Pool, Lift>,
    /// Those that are left out of their pool's lift, for having only read for long.
    readers: Lately,
    /// Those that count as running long transactions.
    long_runners: Lately,
    /// Those that waited for a lightweight lock at the last look, each with its statement.
    waiting: BTreeSet<(Pid, Option<SystemTime>)>,
}

/// A class, a database and a role.
type Pool = (usize, Option<Arc<str>>, Option<Arc<str>>);

#[derive(Clone, Debug, Default)]
struct Lift {
    weight: Weight,
    until: Duration,
    lasts: Duration,
    relapses: BackOff,
}

impl Lift {
    /// While others go on being held up, it does not lapse.
    fn renew(&mut self, weight: Weight, now: Duration) {
        if now >= self.until {
            self.lasts = self.relapses.fail(now, TUNABLES.lifting.lasts);
        }
        (self.weight, self.until) = (weight, now + self.lasts);
    }
}

impl Weigher {
    pub fn new(classes: &[Class]) -> Self {
        Self { classes: classes.iter().map(|class| class.weight).collect(), ..Self::default() }
    }

    /// A parallel worker is in its leader's.
    pub fn class_of(members: &Members, pid: Pid) -> Option<usize> {
        members.get(&leader_of(members, pid))?.class
    }

    pub fn weight_of(&self, members: &Members, pid: Pid, now: Duration) -> Weight {
        let own = self.own_weight(members, pid);
        let pid = leader_of(members, pid);
        let shares = !self.pool_lifts.is_empty() && !self.readers.has(pid, now);
        let shared = shares.then(|| self.pool_lifts.get(&pool_of(members.get(&pid)?)?)).flatten();
        let lifts = self.lifts.get(&pid).into_iter().chain(shared);
        lifts.filter(|lift| now < lift.until).map(|lift| lift.weight).fold(own, Weight::max)
    }

    /// A long transaction of a light class gives way at once. A short one that others wait for
    /// goes first; a long one must not, since it would keep the CPU.
    pub fn weight_and_slice(&self, members: &Members, pid: Pid, now: Duration) -> (Weight, Slice) {
        let weight = self.weight_of(members, pid, now);
        let slice = match self.long_runners.has(leader_of(members, pid), now) {
            true if weight < Weight::PLAIN => Slice::Long,
            false if weight > self.own_weight(members, pid) => Slice::Short,
            _ => Slice::Usual,
        };
        (weight, slice)
    }

    pub fn note_long_transactions(&mut self, sample: &Sample, now: Duration) {
        let long = sample.sessions.iter().filter(|it| is_long(it, sample.at));
        self.long_runners.note(long, now, TUNABLES.lifting.long_slice_for);
    }

    fn own_weight(&self, members: &Members, pid: Pid) -> Weight {
        match members.get(&leader_of(members, pid)) {
            // It reads for light scans too, so it weighs more only while a heavier one waits for it.
            Some(member) if member.session.kind == Kind::IoWorker => Weight::PLAIN,
            Some(member) if member.session.is_vital => self.heaviest(),
            Some(Member { class: Some(class), .. }) => self.classes[*class],
            _ => Weight::PLAIN,
        }
    }

    fn heaviest(&self) -> Weight {
        self.classes.iter().copied().fold(Weight::PLAIN, Weight::max)
    }

    /// Those that have a lift, or have had one.
    pub fn ever_lifted(&self) -> impl Iterator<Item = Pid> {
        self.lifts.keys().copied()
    }

    /// Whether a pool's lift may begin or end for a client that only runs short statements.
    pub fn has_recent_pool_lift(&self, now: Duration) -> bool {
        self.pool_lifts.values().any(|lift| now < lift.until + TUNABLES.lifting.lasts.0)
    }

    /// Whoever is known to be waited for is given the weight of the heaviest that waits.
    /// `working` are the sessions that are not idle.
    pub fn lift_holders(
        &mut self,
        members: &Members,
        working: &[Session],
        locks: &[LockWait],
        now: Duration,
    ) {
        self.lifts.retain(|pid, _| members.contains_key(pid));
        let implied = [wal_write(working), reads(members, working)];
        // A holder may itself wait for another lock.
        let mut has_lifted = true;
        while std::mem::take(&mut has_lifted) {
            for LockWait { waiters, holders } in locks.iter().chain(&implied) {
                let weights = waiters.iter().map(|&pid| self.weight_of(members, pid, now));
                let Some(heaviest) = weights.max() else { continue };
                for &pid in holders {
                    has_lifted |= self.lift(members, pid, heaviest, now);
                }
            }
            // A lock passes to its waiters in turn, so the light ones among them hold it next.
            for LockWait { waiters, .. } in locks {
                let weights = waiters.iter().map(|&pid| self.weight_of(members, pid, now));
                let heaviest = weights.max().unwrap_or_default();
                for &pid in waiters {
                    has_lifted |= self.lift(members, pid, heaviest, now);
                }
            }
        }
    }

    /// Lifts the pools of the sample's light lock holders. Returns whether one has begun.
    pub fn lift_pools(&mut self, members: &Members, sample: &Sample, now: Duration) -> bool {
        let reading = sample.sessions.iter().filter(|it| is_long_read(it, sample.at));
        self.readers.note(reading, now, TUNABLES.lifting.lasts.0);
        let mut has_begun = false;
        for LockWait { waiters, holders } in &sample.locks {
            let heaviest = waiters.iter().map(|&pid| self.own_weight(members, pid)).max();
            let to = heaviest.unwrap_or(Weight::LEAST).min(Weight::PLAIN);
            // A report that holds a table says nothing of its pool's short transactions.
            for &pid in holders.iter().filter(|pid| !self.readers.has(**pid, now)) {
                let pool = members.get(&pid).and_then(pool_of);
                let Some(pool) = pool.filter(|_| self.own_weight(members, pid) < to) else {
                    continue;
                };
                let lift = self.pool_lifts.entry(pool).or_default();
                let present = Some(lift.weight).filter(|_| now < lift.until);
                has_begun |= present < Some(to);
                lift.renew(present.map_or(to, |weight| weight.max(to)), now);
            }
        }
        has_begun
    }

    /// Returns whether to look again at once: a wait that is over by then was an ordinary one.
    pub fn note_light_waits(
        &mut self,
        members: &Members,
        working: &[Session],
        now: Duration,
    ) -> bool {
        let is_held_up =
            |waiter: &&Session| !self.suspects(members, working, waiter, now).is_empty();
        self.waiting = light_waiters(working).filter(is_held_up).map(wait_of).collect();
        !self.waiting.is_empty()
    }

    /// After that second look. Nobody knows who holds such a lock, so all who might are lifted.
    pub fn lift_suspects(&mut self, members: &Members, working: &[Session], now: Duration) {
        let earlier = std::mem::take(&mut self.waiting);
        for waiter in light_waiters(working).filter(|it| earlier.contains(&wait_of(it))) {
            let weight = self.weight_of(members, waiter.pid, now);
            for pid in self.suspects(members, working, waiter, now) {
                self.lift(members, pid, weight, now);
            }
        }
    }

    fn suspects(
        &self,
        members: &Members,
        working: &[Session],
        waiter: &Session,
        now: Duration,
    ) -> Vec<Pid> {
        use WaitKind::{Activity, Client, Lock, Timeout};
        let weight = self.weight_of(members, waiter.pid, now);
        let may_hold = |session: &&Session| {
            let rests = |wait: &Wait| matches!(wait.kind, Activity | Client | Lock | Timeout);
            let writes =
                session.has_written || session.kind == Kind::Autovacuum || is_on_wal(session);
            session.state == State::Active
                && !session.wait.as_ref().is_some_and(rests)
                && (writes || !is_on_wal(waiter))
                && self.weight_of(members, session.pid, now) < weight
        };
        working.iter().filter(may_hold).map(|session| session.pid).collect()
    }

    /// Returns whether its weight has risen.
    fn lift(&mut self, members: &Members, pid: Pid, to: Weight, now: Duration) -> bool {
        let pid = leader_of(members, pid);
        let present = self.weight_of(members, pid, now);
        if !members.contains_key(&pid) || self.own_weight(members, pid) >= to || present > to {
            return false;
        }
        self.lifts.entry(pid).or_default().renew(to, now);
        present < to
    }
}

fn leader_of(members: &Members, pid: Pid) -> Pid {
    members.get(&pid).and_then(|it| it.session.leader).unwrap_or(pid)
}

fn pool_of(Member { session, class }: &Member) -> Option<Pool> {
    let class = class.filter(|_| session.kind == Kind::Client && !session.is_maintenance)?;
    Some((class, session.identity.database.clone(), session.identity.role.clone()))
}

fn is_long(session: &Session, at: SystemTime) -> bool {
    let lasted = session.transaction_start.and_then(|start| at.duration_since(start).ok());
    lasted.is_some_and(|time| time >= TUNABLES.lifting.long_transaction)
}

fn is_long_read(session: &Session, at: SystemTime) -> bool {
    is_long(session, at)
        && !session.has_written
        && session.wait.as_ref().is_none_or(|wait| wait.kind != WaitKind::Lock)
}

fn waiting_for(working: &[Session], is_it: impl Fn(&Wait) -> bool) -> Vec<Pid> {
    let waits = |session: &&Session| session.wait.as_ref().is_some_and(&is_it);
    working.iter().filter(waits).map(|session| session.pid).collect()
}

/// Whoever writes or flushes the WAL has the lock that every commit needs. It keeps that wait
/// event after the disk has answered, for as long as it waits for a CPU.
fn wal_write(working: &[Session]) -> LockWait {
    let on = |kind| move |wait: &Wait| wait.kind == kind && wait.class() == WaitClass::WalWrite;
    LockWait {
        waiters: waiting_for(working, on(WaitKind::LwLock)),
        holders: waiting_for(working, on(WaitKind::Io)),
    }
}

/// Any of the I/O workers may have a read that is waited for.
fn reads(members: &Members, working: &[Session]) -> LockWait {
    let waiters = waiting_for(working, |wait| wait.is("AioIoCompletion"));
    if waiters.is_empty() {
        return LockWait::default();
    }
    let workers = members.iter().filter(|(_, member)| member.session.kind == Kind::IoWorker);
    LockWait { waiters, holders: workers.map(|(&pid, _)| pid).collect() }
}

fn is_on_wal(session: &Session) -> bool {
    let start = session.wait.as_ref().and_then(|wait| wait.event.get(..3));
    start.is_some_and(|start| start.eq_ignore_ascii_case("wal"))
}

/// Those that wait for one process, which the server does not name. A few stand for all: a lock
/// that is stuck gathers many.
fn light_waiters(working: &[Session]) -> impl Iterator<Item = &Session> {
    const ON_ONE_BACKEND: [&str; 4] =
        ["BufferIO", "ProcArrayGroupUpdate", "XactGroupUpdate", "SpinDelay"];
    let is_light =
        |wait: &Wait| wait.kind == WaitKind::LwLock || ON_ONE_BACKEND.iter().any(|it| wait.is(it));
    let waits = move |session: &&Session| {
        session.statement_start.is_some() && session.wait.as_ref().is_some_and(is_light)
    };
    working.iter().filter(waits).take(TUNABLES.lifting.waiters)
}

fn wait_of(session: &Session) -> (Pid, Option<SystemTime>) {
    (session.pid, session.statement_start)
}

#[cfg(test)]
mod tests {
    use std::time::UNIX_EPOCH;

    use super::*;

    const LOW: Option<usize> = Some(0);
    const HIGH: Option<usize> = Some(1);

    /// Active processes, numbered from 0.
    fn server(classes: &[Option<usize>]) -> (Weigher, Members) {
        let class = |weight| Class { weight: Weight(weight), ..Class::default() };
        let member = |(pid, &class)| {
            let mut session = Session::new(pid, Kind::Client);
            (session.state, session.statement_start) = (State::Active, Some(UNIX_EPOCH));
            (pid, Member { session, class })
        };
        (Weigher::new(&[class(1), class(500)]), (0..).map(Pid).zip(classes).map(member).collect())
    }

    fn of(members: &mut Members, pid: u32) -> &mut Session {
        &mut members.get_mut(&Pid(pid)).unwrap().session
    }

    fn working(members: &Members) -> Vec<Session> {
        members.values().map(|member| member.session.clone()).collect()
    }

    fn weights(weigher: &Weigher, members: &Members, second: u64) -> Vec<u16> {
        let now = Duration::from_secs(second);
        members.keys().map(|&pid| weigher.weight_of(members, pid, now).0).collect()
    }

    fn lock(waiter: u32, holder: u32) -> LockWait {
        LockWait { waiters: vec![Pid(waiter)], holders: vec![Pid(holder)] }
    }

    fn sample_after_a_second(members: &Members, locks: Vec<LockWait>) -> Sample {
        Sample {
            at: UNIX_EPOCH + Duration::from_secs(1),
            covers: Duration::ZERO,
            source: crate::activity::Source::Segment,
            sessions: working(members),
            stirred: Vec::new(),
            altered: Vec::new(),
            ended: Vec::new(),
            connections: Default::default(),
            locks,
            follows_crash: false,
        }
    }

    #[test]
    fn a_slice_is_long_for_light_long_work_and_short_for_a_brief_holder() {
        use Slice::{Long, Short, Usual};
        let (mut weigher, mut members) = server(&[None, LOW, LOW, LOW, LOW, None]);
        for pid in [0, 1, 2] {
            of(&mut members, pid).transaction_start = Some(UNIX_EPOCH);
        }
        of(&mut members, 5).leader = Some(Pid(1));
        let sample = sample_after_a_second(&members, vec![lock(0, 2), lock(0, 3)]);
        weigher.note_long_transactions(&sample, Duration::ZERO);
        weigher.lift_holders(&members, &sample.sessions, &sample.locks, Duration::ZERO);
        let slices = |second| {
            let now = Duration::from_secs(second);
            Vec::from_iter(
                members.keys().map(|&pid| weigher.weight_and_slice(&members, pid, now).1),
            )
        };
        assert_eq!(slices(0), [Usual, Long, Usual, Short, Usual, Long]);
        assert_eq!(slices(1), [Usual, Usual, Short, Short, Usual, Usual]);
        assert_eq!(slices(30), [Usual; 6]);
    }

    #[test]
    fn workers_weigh_as_their_leader_and_the_vital_as_the_heaviest_class() {
        let (weigher, mut members) = server(&[LOW, None, None, LOW]);
        of(&mut members, 1).leader = Some(Pid(0));
        of(&mut members, 3).is_vital = true;
        assert_eq!(weights(&weigher, &members, 0), [1, 1, 100, 500]);
    }

    #[test]
    fn a_weight_passes_down_a_chain_of_locks_and_not_among_equals() {
        let (mut weigher, members) = server(&[LOW, LOW, HIGH, LOW, LOW]);
        let locks = [lock(1, 0), lock(2, 1), lock(3, 4), lock(2, 99)];
        weigher.lift_holders(&members, &[], &locks, Duration::ZERO);
        assert_eq!(weights(&weigher, &members, 0), [500, 500, 500, 1, 1]);
    }

    #[test]
    fn a_lift_lasts_from_the_last_catch_and_longer_after_a_relapse() {
        let (mut weigher, members) = server(&[LOW, None]);
        let mut lifted_for = |second| {
            weigher.lift_holders(&members, &[], &[lock(1, 0)], Duration::from_secs(second));
            (second..).take_while(|&at| weights(&weigher, &members, at)[0] == 100).count()
        };
        assert_eq!([0, 20, 51, 112].map(&mut lifted_for), [30, 30, 60, 120]);
    }

    #[test]
    fn a_holders_pool_returns_to_100_with_it_but_not_its_reports_or_another_roles() {
        let (mut weigher, mut members) = server(&[HIGH, LOW, LOW, LOW, LOW]);
        of(&mut members, 3).transaction_start = Some(UNIX_EPOCH);
        of(&mut members, 4).identity.role = Some("other".into());
        let sample = sample_after_a_second(&members, vec![lock(0, 1)]);
        weigher.lift_holders(&members, &sample.sessions, &sample.locks, Duration::ZERO);
        assert!(weigher.lift_pools(&members, &sample, Duration::ZERO));
        assert!(!weigher.lift_pools(&members, &sample, Duration::ZERO));
        assert_eq!(weights(&weigher, &members, 0), [500, 500, 100, 1, 1]);
        assert_eq!(weights(&weigher, &members, 30), [500, 1, 1, 1, 1]);
    }

    #[test]
    fn whoever_flushes_the_wal_is_lifted_at_once_for_a_commit_that_waits() {
        let (mut weigher, mut members) = server(&[None, LOW, LOW]);
        of(&mut members, 1).wait = Some(Wait::named("IO", "WalSync"));
        weigher.lift_holders(&members, &working(&members), &[], Duration::ZERO);
        assert_eq!(weights(&weigher, &members, 0), [100, 1, 1]);
        of(&mut members, 0).wait = Some(Wait::named("LWLock", "WALWrite"));
        weigher.lift_holders(&members, &working(&members), &[], Duration::ZERO);
        assert_eq!(weights(&weigher, &members, 0), [100, 100, 1]);
    }

    #[test]
    fn an_io_worker_is_heavy_only_for_a_heavy_reader() {
        let after_wait_of = |reader| {
            let (mut weigher, mut members) = server(&[LOW, HIGH, None]);
            *of(&mut members, 2) = Session::new(Pid(2), Kind::IoWorker);
            of(&mut members, reader).wait = Some(Wait::named("IO", "AioIoCompletion"));
            weigher.lift_holders(&members, &working(&members), &[], Duration::ZERO);
            weights(&weigher, &members, 0)
        };
        assert_eq!([0, 1].map(after_wait_of), [[1, 500, 100], [1, 500, 500]]);
    }

    #[test]
    fn only_a_lightweight_wait_that_lasts_lifts_those_who_could_hold_the_lock() {
        let after = |kind, event, next_statement| {
            let (mut weigher, mut members) = server(&[None, LOW, LOW, LOW]);
            of(&mut members, 0).wait = Some(Wait::named(kind, event));
            of(&mut members, 1).has_written = true;
            of(&mut members, 3).wait = Some(Wait::named("Timeout", "PgSleep"));
            assert!(weigher.note_light_waits(&members, &working(&members), Duration::ZERO));
            of(&mut members, 0).statement_start =
                Some(UNIX_EPOCH + Duration::from_secs(next_statement));
            weigher.lift_suspects(&members, &working(&members), Duration::ZERO);
            weights(&weigher, &members, 0)
        };
        assert_eq!(after("LWLock", "BufferContent", 1), [100, 1, 1, 1]);
        assert_eq!(after("LWLock", "BufferContent", 0), [100, 100, 100, 1]);
        // As PostgreSQL 19 calls it.
        assert_eq!(after("Buffer", "BufferExclusive", 0), [100, 100, 100, 1]);
        assert_eq!(after("LWLock", "WALInsert", 0), [100, 100, 1, 1]);
    }
}
