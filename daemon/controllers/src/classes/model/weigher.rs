//! Each process's weight: its class's, or more while heavier ones wait for it.
//!
//! Most locks are held for less time than lies between two looks. So a process that is caught holding
//! others up keeps their weight for a while, and for twice as long each time that it is caught again.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::{Activity, Class, Contest, State, Wait, Weight};
use crate::Pid;
use crate::back_off::BackOff;
use crate::tunables::TUNABLES;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Member {
    pub activity: Activity,
    /// Its place among the classes.
    pub class: Option<usize>,
}

type Members = BTreeMap<Pid, Member>;

#[derive(Clone, Debug, Default)]
pub struct Weigher {
    classes: Vec<Weight>,
    /// By a parallel query's leader, or by the process itself.
    lifts: BTreeMap<Pid, (Weight, BackOff)>,
    /// Those that waited for a lightweight lock at the last look, each with its statement.
    waiting: BTreeSet<(Pid, Option<i64>)>,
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
        let pid = leader_of(members, pid);
        let Some(Member { activity, class }) = members.get(&pid) else { return Weight::PLAIN };
        if activity.is_vital {
            return self.classes.iter().copied().fold(Weight::PLAIN, Weight::max);
        }
        let own = class.map_or(Weight::PLAIN, |class| self.classes[class]);
        let lift = self.lifts.get(&pid).filter(|(_, pause)| !pause.allows(now));
        lift.map_or(own, |&(weight, _)| weight.max(own))
    }

    /// Those that have a lift, or have had one.
    pub fn ever_lifted(&self) -> impl Iterator<Item = Pid> {
        self.lifts.keys().copied()
    }

    /// Whether it matters who holds which lock.
    pub fn needs_locks(&self, members: &Members, now: Duration) -> bool {
        let waiters = members.iter().filter(|(_, it)| it.activity.wait == Some(Wait::Lock));
        let heaviest = waiters.map(|(&pid, _)| self.weight_of(members, pid, now)).max();
        // An idle one too: it may hold an advisory lock, and needs the CPU to give that up.
        heaviest.is_some_and(|it| members.keys().any(|&pid| self.weight_of(members, pid, now) < it))
    }

    /// Whoever holds a lock, or is to get it next, is given the weight of the heaviest that waits.
    pub fn lift_holders(&mut self, members: &Members, contests: &[Contest], now: Duration) {
        self.lifts.retain(|pid, _| members.contains_key(pid));
        // A holder may itself wait for another lock.
        let mut has_lifted = true;
        while std::mem::take(&mut has_lifted) {
            for Contest { waiters, holders } in contests {
                let weights = waiters.iter().map(|&pid| self.weight_of(members, pid, now));
                let Some(heaviest) = weights.max() else { continue };
                for &pid in holders.iter().chain(waiters) {
                    has_lifted |= self.lift(members, pid, heaviest, now);
                }
            }
        }
    }

    /// Returns whether to look again at once: a wait that is over by then was an ordinary one.
    pub fn note_light_waits(&mut self, members: &Members, now: Duration) -> bool {
        let waiters = light_waits(members).into_iter();
        let held_up = waiters.filter(|&(pid, _)| !self.suspects(members, pid, now).is_empty());
        self.waiting = held_up.collect();
        !self.waiting.is_empty()
    }

    /// After that second look. Nobody knows who holds such a lock, so all who might are lifted.
    pub fn lift_suspects(&mut self, members: &Members, now: Duration) {
        for &(waiter, _) in std::mem::take(&mut self.waiting).intersection(&light_waits(members)) {
            let weight = self.weight_of(members, waiter, now);
            for pid in self.suspects(members, waiter, now) {
                self.lift(members, pid, weight, now);
            }
        }
    }

    fn suspects(&self, members: &Members, waiter: Pid, now: Duration) -> Vec<Pid> {
        let weight = self.weight_of(members, waiter, now);
        let is_for_wal = members[&waiter].activity.wait == Some(Wait::WalLock);
        let may_hold = |(pid, Member { activity, .. }): &(&Pid, &Member)| {
            activity.state == State::Active
                && !matches!(activity.wait, Some(Wait::Rest | Wait::Lock))
                && (activity.writes || !is_for_wal)
                && self.weight_of(members, **pid, now) < weight
        };
        members.iter().filter(may_hold).map(|(&pid, _)| pid).collect()
    }

    fn lift(&mut self, members: &Members, pid: Pid, to: Weight, now: Duration) -> bool {
        let pid = leader_of(members, pid);
        let is_lighter = members.contains_key(&pid) && self.weight_of(members, pid, now) < to;
        if is_lighter {
            let (weight, pause) = self.lifts.entry(pid).or_default();
            *weight = to;
            pause.fail(now, TUNABLES.lifting.lasts);
        }
        is_lighter
    }
}

fn leader_of(members: &Members, pid: Pid) -> Pid {
    members.get(&pid).and_then(|it| it.activity.leader).unwrap_or(pid)
}

/// A few stand for all: a lock that is stuck gathers many.
fn light_waits(members: &Members) -> BTreeSet<(Pid, Option<i64>)> {
    let waits = |it: &Member| matches!(it.activity.wait, Some(Wait::WalLock | Wait::LightLock));
    let waiters = members.iter().filter(|(_, it)| waits(it) && it.activity.statement.is_some());
    waiters.map(|(&pid, it)| (pid, it.activity.statement)).take(TUNABLES.lifting.waiters).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    const LOW: Option<usize> = Some(0);
    const HIGH: Option<usize> = Some(1);

    /// Active processes, numbered from 0.
    fn server(classes: &[Option<usize>]) -> (Weigher, Members) {
        let class = |weight| Class { weight: Weight(weight), ..Class::default() };
        let activity = Activity { state: State::Active, statement: Some(1), ..Activity::default() };
        let members = classes.iter().map(|&class| Member { activity: activity.clone(), class });
        (Weigher::new(&[class(1), class(500)]), (0..).map(Pid).zip(members).collect())
    }

    fn of(members: &mut Members, pid: u32) -> &mut Activity {
        &mut members.get_mut(&Pid(pid)).unwrap().activity
    }

    fn weights(weigher: &Weigher, members: &Members, second: u64) -> Vec<u16> {
        let now = Duration::from_secs(second);
        members.keys().map(|&pid| weigher.weight_of(members, pid, now).0).collect()
    }

    fn contest(waiter: u32, holder: u32) -> Contest {
        Contest { waiters: vec![Pid(waiter)], holders: vec![Pid(holder)] }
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
        let (mut weigher, mut members) = server(&[LOW, LOW, HIGH, LOW, LOW]);
        of(&mut members, 3).wait = Some(Wait::Lock);
        assert!(!weigher.needs_locks(&members, Duration::ZERO));
        of(&mut members, 2).wait = Some(Wait::Lock);
        assert!(weigher.needs_locks(&members, Duration::ZERO));
        // A prepared transaction holds its locks as process 99, which is nobody.
        let contests = [contest(1, 0), contest(2, 1), contest(3, 4), contest(2, 99)];
        weigher.lift_holders(&members, &contests, Duration::ZERO);
        assert_eq!(weights(&weigher, &members, 0), [500, 500, 500, 1, 1]);
    }

    #[test]
    fn one_that_is_caught_again_is_lifted_for_longer() {
        let (mut weigher, members) = server(&[LOW, None]);
        let mut lifted_for = |second| {
            weigher.lift_holders(&members, &[contest(1, 0)], Duration::from_secs(second));
            (second..).take_while(|&at| weights(&weigher, &members, at)[0] == 100).count()
        };
        assert_eq!([0, 31, 92].map(&mut lifted_for), [30, 60, 120]);
    }

    #[test]
    fn only_a_lightweight_wait_that_lasts_lifts_those_who_could_hold_the_lock() {
        let after = |wait, next_statement| {
            let (mut weigher, mut members) = server(&[None, LOW, LOW, LOW]);
            of(&mut members, 0).wait = Some(wait);
            of(&mut members, 1).writes = true;
            of(&mut members, 3).wait = Some(Wait::Rest);
            assert!(weigher.note_light_waits(&members, Duration::ZERO));
            of(&mut members, 0).statement = Some(next_statement);
            weigher.lift_suspects(&members, Duration::ZERO);
            weights(&weigher, &members, 0)
        };
        assert_eq!(after(Wait::LightLock, 2), [100, 1, 1, 1]);
        assert_eq!(after(Wait::LightLock, 1), [100, 100, 100, 1]);
        assert_eq!(after(Wait::WalLock, 1), [100, 100, 1, 1]);
    }
}
