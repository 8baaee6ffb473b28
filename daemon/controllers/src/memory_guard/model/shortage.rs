//! Whether one scope is running out of memory, whose doing that is, and who has to give way.

use std::cmp::Reverse;
use std::collections::VecDeque;
use std::time::Duration;

use super::{Backend, LEAST_TO_END, Room, RoomLeft, Scope, Standing};
use crate::{Bytes, Pid};

pub const SHORTEST_WAIT: Duration = Duration::from_millis(10);
pub const LONGEST_WAIT: Duration = Duration::from_secs(1);
/// From a signal until it has taken effect, with time to spare. It is the window of the rate too.
const LEAD: Duration = Duration::from_millis(100);
/// With so many that grow at once, those that are spared take the CPUs from those that are to stop.
const CROWD: usize = 3;
/// What others have taken within this time is weighed against a backend that does not grow.
const RECENT: Duration = Duration::from_secs(600);
const MOST_MARKS: usize = 256;
/// With all work stalled for this share of the time, swap is no room any more.
const THRASHING: f64 = 0.4;

/// What the guarded servers in a scope hold.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Held {
    /// By clients' backends and their workers.
    pub backends: Bytes,
    /// What has been touched of the shared segments.
    pub segments: Bytes,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Verdict {
    /// There is room, or enough is on its way back.
    Wait,
    /// These have to give their memory back.
    End(Vec<Pid>),
    /// Memory is short, and ending a query would not help.
    NoHelp,
}

/// The room at a moment when every backend was read.
#[derive(Clone, Copy)]
struct Mark {
    at: Duration,
    left: Bytes,
    held: Held,
}

pub struct RoomWatch {
    /// In bytes a second, the fastest fall that a first look is in time for.
    fastest: f64,
    room: Room,
    /// Free memory that `room` leaves out.
    uncounted: Bytes,
    is_thrashing: bool,
    /// The last looks, back to one that is [`LEAD`] old.
    looks: VecDeque<(Duration, Bytes)>,
    /// The most that was left since all backends were last read.
    most_left: Option<Bytes>,
    /// Each has less room than the one before it.
    marks: VecDeque<Mark>,
    held: Held,
    /// How long it last took to read every backend.
    lag: Duration,
    /// The most that one query may take at a stroke.
    next_segment: Bytes,
}

impl RoomWatch {
    pub fn new(cpus: usize) -> Self {
        Self {
            fastest: Bytes::gib(cpus.clamp(2, 16) as u64).0 as f64,
            room: Room::default(),
            uncounted: Bytes::ZERO,
            is_thrashing: false,
            looks: VecDeque::new(),
            most_left: None,
            marks: VecDeque::new(),
            held: Held::default(),
            lag: Duration::ZERO,
            next_segment: Bytes::ZERO,
        }
    }

    /// `stalled_share` is asked for only while the scope lives on its swap.
    pub fn look(&mut self, now: Duration, room: Room, stalled_share: impl FnOnce() -> Option<f64>) {
        (self.room, self.uncounted) = (room, Bytes::ZERO);
        let is_on_swap = room.swap > Bytes::ZERO && room.memory < self.reserve();
        self.is_thrashing = is_on_swap && stalled_share().is_some_and(|share| share >= THRASHING);
        self.looks.push_back((now, room.left()));
        while self.looks.get(1).is_some_and(|(at, _)| now >= *at + LEAD) {
            self.looks.pop_front();
        }
        self.most_left = self.most_left.map(|most| most.max(room.left()));
    }

    /// It holds until the next look, and has no part in the rate of the fall.
    pub fn add_uncounted(&mut self, free: Bytes) {
        self.uncounted = free;
    }

    pub fn left_in(&self, scope: &Scope) -> RoomLeft {
        // Rounded, so that the history does not store every flicker.
        let left_bytes = Bytes::mib(self.usable().0 >> 20);
        RoomLeft { scope: scope.to_string(), left_bytes, reserve_bytes: self.reserve() }
    }

    /// What the guard keeps free. It covers the programs' own code, which counts as cache.
    pub fn reserve(&self) -> Bytes {
        let total = self.room.total.0;
        Bytes(total / 10).clamp(Bytes::mib(32), Bytes::gib(1)).min(Bytes(total / 4))
    }

    pub fn usable(&self) -> Bytes {
        self.uncounted + if self.is_thrashing { self.room.memory } else { self.room.left() }
    }

    /// What goes within `time` at the present rate. A short burst is not taken for a rate.
    fn fall_in(&self, time: Duration) -> Bytes {
        let Some((first, last)) = self.looks.front().zip(self.looks.back()) else {
            return Bytes::ZERO;
        };
        let share = time.div_duration_f64((last.0 - first.0).max(LEAD));
        Bytes((first.1.saturating_sub(last.1).0 as f64 * share) as u64)
    }

    /// What goes before a step that is left to the next look could take effect.
    fn ahead(&self) -> Bytes {
        self.fall_in(LEAD + 2 * self.lag)
    }

    fn threshold(&self) -> Bytes {
        self.reserve() + self.ahead() + self.next_segment
    }

    fn margin(&self) -> Bytes {
        self.usable().saturating_sub(self.threshold())
    }

    pub fn is_short(&self) -> bool {
        self.usable() < self.threshold()
    }

    /// Whether it is falling so fast that the reserve is gone within a second.
    pub fn is_running_out(&self) -> bool {
        self.fall_in(LONGEST_WAIT) > self.margin().max(Bytes::mib(10))
    }

    pub fn next_look(&self) -> Duration {
        let rate = self.fastest.max(self.fall_in(Duration::from_secs(2)).0 as f64);
        let to_fall =
            self.margin().0 + if self.is_running_out() { 0 } else { self.reserve().0 / 2 };
        Duration::from_secs_f64(to_fall as f64 / rate).clamp(SHORTEST_WAIT, LONGEST_WAIT)
    }

    /// Whether every backend is to be read: each time that a fifth of the margin has gone.
    pub fn wants_backends(&self) -> bool {
        let enough = (self.margin().0 / 4).max(self.reserve().0 / 4);
        let has_fallen = |most: Bytes| most.saturating_sub(self.room.left()).0 >= enough;
        self.is_short() || self.most_left.is_none_or(has_fallen)
    }

    /// By how much a backend's size may be out of date.
    pub fn tolerance(&self) -> Bytes {
        Bytes((self.margin().0 + self.reserve().0) / 64).min(Bytes::mib(64))
    }

    /// After every backend has been read, which has taken `lag`.
    pub fn mark(&mut self, now: Duration, held: Held, lag: Duration) {
        self.lag = lag.min(LONGEST_WAIT / 4);
        let (left, step) = (self.room.left(), Bytes(self.reserve().0 / 8));
        (self.held, self.most_left) = (held, Some(left));
        while self.marks.back().is_some_and(|mark| mark.left <= left) {
            self.marks.pop_back();
        }
        match self.marks.back_mut() {
            Some(last) if last.left < left + step => last.at = now,
            _ => self.marks.push_back(Mark { at: now, left, held }),
        }
        if self.marks.len() > MOST_MARKS {
            self.marks.pop_front();
        }
    }

    /// Keeps room for the next segment of the largest parallel query.
    pub fn provide_for<'a>(&mut self, backends: impl IntoIterator<Item = (&'a Backend, Standing)>) {
        let running = backends.into_iter().filter(|(_, standing)| *standing == Standing::InReach);
        self.next_segment = running.map(|(it, _)| it.next_segment()).max().unwrap_or_default();
    }

    fn left_before(&self) -> Bytes {
        self.looks.iter().rev().nth(1).map_or(self.room.left(), |(_, left)| *left)
    }

    /// Whether half of the reserve is gone, or all will be by the next look, and none comes back.
    pub fn is_urgent(&self) -> bool {
        2 * self.usable().0 < self.reserve().max(self.ahead()).0
            && self.room.left() <= self.left_before()
    }

    /// Whether backends have taken a fair part of the room that went last.
    fn is_doing_of_backends(&self) -> bool {
        let fall = |mark: &Mark| mark.left.saturating_sub(self.room.left());
        let near = self.marks.iter().rev().find(|mark| fall(mark) >= self.reserve());
        near.or(self.marks.front()).is_some_and(|mark| {
            let growth = self.held.backends.saturating_sub(mark.held.backends);
            fall(mark).0 >= self.reserve().0 / 8 && 3 * growth.0 >= fall(mark).0
        })
    }

    /// What has lately gone to anything but the guarded servers' backends and segments.
    fn taken_by_others(&self, now: Duration) -> Bytes {
        let with_ours = |left: Bytes, held: Held| left + held.backends + held.segments;
        let recent = self.marks.iter().filter(|mark| now < mark.at + RECENT);
        let before = recent.map(|mark| with_ours(mark.left, mark.held)).max().unwrap_or_default();
        before.saturating_sub(with_ours(self.room.left(), self.held))
    }

    /// `backends` are the largest in the scope, and all that have been chosen. Without `acts`,
    /// none of them ever gives way.
    pub fn judge(&self, now: Duration, backends: &[(&Backend, Standing)], acts: bool) -> Verdict {
        let (usable, reserve) = (self.usable(), self.reserve());
        let is_rising = self.room.left().0 > self.left_before().0 + reserve.0 / 64;
        if !self.is_short() || is_rising {
            return Verdict::Wait;
        }
        let those = |wanted: Standing| {
            Vec::from_iter(backends.iter().filter(|(_, it)| *it == wanted).map(|(it, _)| *it))
        };
        let (mut others, giving_back) = (those(Standing::InReach), those(Standing::GivingBack));
        let (in_reach, beyond_reach) =
            ([&others[..], &giving_back].concat(), those(Standing::BeyondReach));
        let coming: Bytes = giving_back.iter().map(|it| it.size).sum();
        let growth = |all: &[&Backend]| -> Bytes {
            all.iter().filter(|it| it.is_growing()).map(|it| it.growth).sum()
        };

        let is_theirs = self.is_doing_of_backends() && growth(&beyond_reach) <= growth(&in_reach);
        let (threshold, least) = match is_theirs {
            true => (self.threshold(), LEAST_TO_END),
            // Ending a smaller one would only put off what the real cause brings about.
            false => {
                let taken = self.taken_by_others(now).max(growth(&beyond_reach));
                (reserve + self.next_segment, LEAST_TO_END.max(Bytes(reserve.0 / 2)).max(taken))
            }
        };
        others.retain(|it| it.size >= least);
        let mut chosen = Vec::new();
        if usable + coming < threshold {
            let wanted = threshold + Bytes(reserve.0 / 2) + self.ahead();
            let largest = in_reach.iter().map(|it| it.size).max().unwrap_or_default();
            chosen = choose(&others, largest, wanted.saturating_sub(usable + coming));
        }
        let mut growing = Vec::from_iter(others.into_iter().filter(|it| it.is_growing()));
        let is_crowd = growing.len() >= CROWD && growing.iter().any(|it| chosen.contains(&it.pid));
        growing.retain(|it| !chosen.contains(&it.pid));
        // Others take the room faster than those who were chosen give it back.
        if acts && is_theirs && self.is_urgent() && !giving_back.is_empty() {
            chosen.extend(growing.iter().map(|it| it.pid));
        } else if is_theirs && is_crowd {
            chosen.extend(self.too_fast(growing, growth(&in_reach)));
        }
        match chosen.is_empty() {
            false => Verdict::End(chosen),
            true if giving_back.is_empty() => Verdict::NoHelp,
            true => Verdict::Wait,
        }
    }

    /// Those that go on growing must leave the chosen ones a second to give their memory back.
    /// Returns the rest. Heavier classes and slower growth are spared first.
    fn too_fast(&self, mut growing: Vec<&Backend>, all_growth: Bytes) -> Vec<Pid> {
        growing.sort_by_key(|it| (Reverse(it.weight), it.growth));
        let (fall, mut share) = (self.fall_in(Duration::from_secs(1)).0 as f64, 0.0);
        let is_spared = |it: &&Backend| {
            share += it.growth.0 as f64 / all_growth.0 as f64;
            share * fall <= self.usable().0 as f64 / 2.0
        };
        growing.into_iter().skip_while(is_spared).map(|it| it.pid).collect()
    }
}

/// Lighter classes go first, but only among those that are about as large as the largest.
fn choose(candidates: &[&Backend], largest: Bytes, mut wanted: Bytes) -> Vec<Pid> {
    let mut comparable = Vec::from_iter(candidates.iter().filter(|it| it.size.0 >= largest.0 / 4));
    comparable.sort_by_key(|it| (it.weight, Reverse(it.size)));
    let is_needed = |it: &&&Backend| {
        let before = wanted;
        wanted = wanted.saturating_sub(it.size);
        before > Bytes::ZERO
    };
    comparable.into_iter().take_while(is_needed).map(|it| it.pid).collect()
}
