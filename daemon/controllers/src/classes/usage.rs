//! Each class's time on a CPU, and waiting for one. Only processes that have stirred are read.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::{Duration, Instant};

use numasteer_linux::steering::process::{self, CpuTimes};
use numasteer_model::Pid;
use numasteer_model::activity::Kind;
use numasteer_model::classes::{Class, ClassStatus, Member, NO_CLASS, Weigher};

use super::family::Family;

/// Those that have to wait their turn are counted late, but in full.
const READS_A_SECOND: f64 = 64.0;
const SHORTEST_INTERVAL: Duration = Duration::from_millis(50);
const SHORTEST_WINDOW: Duration = Duration::from_millis(900);

pub struct Usage {
    due: VecDeque<Pid>,
    queued: BTreeSet<Pid>,
    last: BTreeMap<Pid, CpuTimes>,
    /// What those did before we came is not counted.
    elders: Option<BTreeSet<Pid>>,
    totals: BTreeMap<String, Totals>,
    counts_waiting: bool,
    measured_at: Instant,
    window_began: Instant,
}

/// Each pair is running and waiting.
#[derive(Default)]
struct Totals {
    now: [Duration; 2],
    as_window_began: [Duration; 2],
    rates: Option<[f64; 2]>,
}

impl Usage {
    pub fn new(now: Instant) -> Self {
        Self {
            due: VecDeque::new(),
            queued: BTreeSet::new(),
            last: BTreeMap::new(),
            elders: None,
            totals: BTreeMap::new(),
            counts_waiting: true,
            measured_at: now,
            window_began: now,
        }
    }

    pub fn expect(&mut self, pids: &[Pid]) {
        self.due.extend(pids.iter().filter(|&&pid| self.queued.insert(pid)));
    }

    pub fn measure(&mut self, family: &Family, classes: &[Class]) {
        let elapsed = self.measured_at.elapsed();
        if elapsed < SHORTEST_INTERVAL && self.elders.is_some() {
            return;
        }
        self.measured_at = Instant::now();
        let elders = self.elders.get_or_insert_with(|| family.members.keys().copied().collect());
        let mut reads = (READS_A_SECOND * elapsed.as_secs_f64().clamp(0.1, 1.0)) as usize;
        let mut still_working = Vec::new();
        while let Some(pid) = (reads > 0).then(|| self.due.pop_front()).flatten() {
            self.queued.remove(&pid);
            let Some(member) = family.members.get(&pid) else { continue };
            let Some(row) = row_of(family, member, classes.len()) else { continue };
            let Ok(times) = process::cpu_times(family.processes[&pid].pid) else { continue };
            let first = if elders.remove(&pid) { times } else { CpuTimes::default() };
            let before = self.last.insert(pid, times).unwrap_or(first);
            let name = classes.get(row).map_or(NO_CLASS, |class| &class.name);
            let [ran, waited] = &mut self.totals.entry(name.into()).or_default().now;
            *ran += times.ran.saturating_sub(before.ran);
            *waited +=
                times.waited.unwrap_or_default().saturating_sub(before.waited.unwrap_or_default());
            (self.counts_waiting, reads) = (times.waited.is_some(), reads - 1);
            // A worker may end before the next look.
            still_working.extend(member.session.leader.map(|_| pid));
        }
        self.expect(&still_working);
        if self.last.len() > family.members.len() {
            self.last.retain(|pid, _| family.members.contains_key(pid));
        }
    }

    /// `is_current` is false while nobody says which processes to read.
    pub fn describe(&mut self, rows: &mut [ClassStatus], is_current: bool) {
        let window =
            Some(self.window_began.elapsed()).filter(|it| *it >= SHORTEST_WINDOW || !is_current);
        self.totals.retain(|name, _| rows.iter().any(|row| row.name == *name));
        for row in rows {
            let totals = self.totals.entry(row.name.clone()).or_default();
            if let Some(window) = window {
                let rate = |at: usize| {
                    (totals.now[at] - totals.as_window_began[at]).div_duration_f64(window)
                };
                (totals.rates, totals.as_window_began) =
                    (is_current.then(|| [0, 1].map(rate)), totals.now);
            }
            let [ran, waited] =
                totals.now.map(|time| self.elders.is_some().then_some(time.as_secs_f64()));
            (row.cpu_seconds, row.cpu_wait_seconds) = (ran, waited.filter(|_| self.counts_waiting));
            row.running = totals.rates.map(|[running, _]| running);
            row.waiting = totals.rates.map(|[_, waiting]| waiting).filter(|_| self.counts_waiting);
        }
        self.window_began = window.map_or(self.window_began, |_| Instant::now());
    }
}

/// The row of `status` that a process counts in.
pub(super) fn row_of(family: &Family, member: &Member, classes: usize) -> Option<usize> {
    match member.session.leader {
        Some(leader) => Weigher::class_of(&family.members, leader).or(Some(classes)),
        None if member.session.kind == Kind::Client => member.class.or(Some(classes)),
        None => member.class,
    }
}
