//! The weights that one server's processes are given: recorded first, and taken back exactly.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use numasteer_model::Pid;
use numasteer_model::classes::{Nice, Weight};
use serde::{Deserialize, Serialize};

use super::priority::{self, Priority};
use super::process::{self, Process};
use crate::{Result, durable};

const VERSION: u32 = 1;
const CHECKED_AT_ONCE: usize = 32;

pub struct Weights {
    path: PathBuf,
    postmaster: Pid,
    held: BTreeMap<Pid, Held>,
    by_hand: BTreeSet<Pid>,
    checked_to: Pid,
}

#[derive(Serialize, Deserialize)]
struct Record {
    boot_id: String,
    held: Vec<Held>,
}

#[derive(Clone, Serialize, Deserialize)]
struct Held {
    process: Process,
    original: Priority,
    /// Every weight that it may have from us. Any other is the operator's.
    given: BTreeSet<Weight>,
    /// The one that it has, which only the daemon that gave it knows.
    #[serde(skip)]
    present: Option<Weight>,
}

impl Held {
    fn priority_at(&self, weight: Weight) -> Priority {
        let Priority { nice, autogroup } = self.original;
        Priority { nice: weight.as_nice(nice), autogroup: autogroup.map(|it| weight.as_nice(it)) }
    }

    /// Puts back each of the two values that is still ours, and frees the programs that it started.
    fn restore(&self) -> Result<()> {
        let pid = self.process.pid;
        let Some(seen) = Priority::of(pid).ok().filter(|_| self.process.is_alive()) else {
            return Ok(());
        };
        let all = || self.given.iter().map(|&weight| self.priority_at(weight));
        let ours =
            || all().filter(|it| self.present.is_none_or(|now| *it == self.priority_at(now)));
        let mut wanted = seen;
        if ours().any(|it| it.nice == seen.nice) {
            wanted.nice = self.original.nice;
        }
        if ours().any(|it| it.autogroup == seen.autogroup) {
            wanted.autogroup = self.original.autogroup;
        }
        let restored = wanted.set(pid, seen);
        self.free_programs_of(pid, &all().map(|it| it.nice).collect());
        restored.or_else(|why| if self.process.is_alive() { Err(why) } else { Ok(()) })
    }

    fn free_programs_of(&self, parent: Pid, ours: &BTreeSet<Nice>) {
        for program in process::children(parent).unwrap_or_default() {
            for thread in process::threads(program).unwrap_or_default() {
                if priority::nice(thread).is_ok_and(|nice| ours.contains(&nice)) {
                    let _ended_meanwhile = priority::set_nice(thread, self.original.nice);
                }
            }
            self.free_programs_of(program, ours);
        }
    }
}

impl Weights {
    /// Takes back whatever an earlier daemon has left, so that the originals read true.
    pub fn open(state_dir: &Path, postmaster: Pid) -> Result<Self> {
        release(state_dir)?;
        let (held, by_hand) = Default::default();
        Ok(Self { path: path(state_dir), postmaster, held, by_hand, checked_to: postmaster })
    }

    /// The one that the kernel last confirmed.
    pub fn of(&self, pid: Pid) -> Weight {
        self.held.get(&pid).and_then(|held| held.present).unwrap_or(Weight::PLAIN)
    }

    pub fn by_hand(&self) -> usize {
        self.by_hand.len()
    }

    /// Forgets the processes that have ended.
    pub fn keep(&mut self, is_alive: impl Fn(Pid) -> bool) {
        self.held.retain(|&pid, _| is_alive(pid));
        self.by_hand.retain(|&pid| is_alive(pid));
    }

    /// Nothing changes unless it could be recorded.
    pub fn give(&mut self, wanted: impl Iterator<Item = (Process, Weight)>) -> Result<()> {
        let is_due = |(process, weight): &(Process, Weight)| {
            *weight != self.of(process.pid) && !self.by_hand.contains(&process.pid)
        };
        let due: Vec<_> = wanted.filter(is_due).collect();
        let mut recorded = Vec::new();
        for &(process, weight) in &due {
            if self.take_on(process)?.is_some_and(|held| held.given.insert(weight)) {
                recorded.push((process.pid, weight));
            }
        }
        if !recorded.is_empty() {
            self.store().inspect_err(|_| {
                for (pid, weight) in &recorded {
                    self.held.get_mut(pid).map(|held| held.given.remove(weight));
                }
            })?;
        }
        let outcomes = due.into_iter().map(|(process, weight)| self.set(process.pid, weight));
        outcomes.fold(Ok(()), Result::and)
    }

    /// Looks for the operator's changes among the next few.
    pub fn check_some(&mut self) -> Result<()> {
        let next = self.held.range(self.checked_to..).chain(self.held.range(..self.checked_to));
        let next: Vec<Pid> = next.map(|(&pid, _)| pid).take(CHECKED_AT_ONCE).collect();
        self.checked_to = next.last().copied().unwrap_or(self.checked_to);
        next.into_iter().try_for_each(|pid| self.check(pid).map(drop))
    }

    /// Lets a process go if somebody has changed its priority, and says whether it is still ours.
    fn check(&mut self, pid: Pid) -> Result<bool> {
        let Some(held) = self.held.get(&pid) else { return Ok(false) };
        let Ok(seen) = Priority::of(pid) else { return Ok(false) };
        let is_ours = seen == held.priority_at(self.of(pid));
        if !is_ours {
            held.restore()?;
            self.by_hand.insert(pid);
            self.held.remove(&pid);
            self.store()?;
        }
        Ok(is_ours)
    }

    /// `is_sure` is false where the watchdog may have been at work meanwhile.
    pub fn release(&mut self, is_sure: bool) -> Result<()> {
        let mut outcome = Ok(());
        self.held.retain(|_, held| {
            held.present = held.present.filter(|_| is_sure);
            held.restore().map_err(|why| outcome = Err(why)).is_err()
        });
        outcome.and_then(|()| durable::remove(&self.path))
    }

    /// A new process has the postmaster's nice value, in a group of its own at 0.
    fn take_on(&mut self, process: Process) -> Result<Option<&mut Held>> {
        let pid = process.pid;
        if !self.held.contains_key(&pid) {
            let Ok(original) = Priority::of(pid) else { return Ok(None) };
            if original.nice != priority::nice(self.postmaster)?
                || original.autogroup.is_some_and(|it| it != Nice(0))
            {
                self.by_hand.insert(pid);
                return Ok(None);
            }
            let (given, present) = ([Weight::PLAIN].into(), Some(Weight::PLAIN));
            self.held.insert(pid, Held { process, original, given, present });
        }
        Ok(self.held.get_mut(&pid))
    }

    fn set(&mut self, pid: Pid, weight: Weight) -> Result<()> {
        let (is_ours, present) = (self.check(pid)?, self.of(pid));
        let Some(held) = self.held.get_mut(&pid).filter(|it| is_ours && it.process.is_alive())
        else {
            return Ok(());
        };
        match held.priority_at(weight).set(pid, held.priority_at(present)) {
            Ok(()) => held.present = Some(weight),
            Err(why) if held.process.is_alive() => {
                // One of the two values may have changed.
                held.present = None;
                return held.restore().and(Err(why));
            }
            Err(_) => {}
        }
        Ok(())
    }

    fn store(&self) -> Result<()> {
        let record =
            Record { boot_id: process::boot_id()?, held: self.held.values().cloned().collect() };
        durable::store_for_this_boot(&self.path, VERSION, &record)
    }
}

/// Restores the priorities under a daemon that may yet wake, and so leaves the record to it.
pub fn restore_stored(state_dir: &Path) -> Result<()> {
    let (path, boot_id) = (path(state_dir), process::boot_id()?);
    let record: Option<Record> = durable::load_from_this_boot(&path, VERSION)?;
    let held = record.filter(|record| record.boot_id == boot_id).map(|record| record.held);
    held.iter().flatten().map(Held::restore).fold(Ok(()), Result::and)
}

pub fn release(state_dir: &Path) -> Result<()> {
    restore_stored(state_dir).and_then(|()| durable::remove(&path(state_dir)))
}

fn path(state_dir: &Path) -> PathBuf {
    state_dir.join("weights.json")
}
