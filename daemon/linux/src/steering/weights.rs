//! The weights that one server's processes are given: recorded first, and taken back exactly.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use numasteer_model::Pid;
use numasteer_model::classes::{Nice, Slice, Weight};
use serde::{Deserialize, Serialize};

use super::priority::{self, Priority};
use super::process::{self, Process};
use super::slice;
use crate::Result;
use crate::ledger::{self, Cause};

const CHECKED_AT_ONCE: usize = 32;

pub struct Weights {
    state_dir: PathBuf,
    postmaster: Pid,
    held: BTreeMap<Pid, Held>,
    /// The weights that are wanted but could not be recorded, and so are not given.
    unrecorded: BTreeMap<Pid, Weight>,
    /// Why they could not.
    write_failure: Option<String>,
    by_hand: BTreeSet<Pid>,
    checked_to: Pid,
}

#[derive(Serialize, Deserialize)]
struct Record {
    held: Vec<Held>,
}

impl ledger::Record for Record {
    const FILE: &str = "weights.json";
    const VERSION: u32 = 1;

    fn restore(self) -> Result<Option<Self>> {
        self.held.iter().map(Held::restore).fold(Ok(()), Result::and).map(|()| None)
    }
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
    /// The last one asked for. It needs no record, since the kernel shows whether it is ours.
    #[serde(skip)]
    slice: Slice,
}

impl Held {
    /// One that may have no weight but its own is not written down.
    fn is_on_record(&self) -> bool {
        self.given.len() > 1
    }

    fn priority_at(&self, weight: Weight) -> Priority {
        let Priority { nice, autogroup } = self.original;
        Priority { nice: weight.as_nice(nice), autogroup: autogroup.map(|it| weight.as_nice(it)) }
    }

    /// Puts back each value that is still ours, and frees the programs that it started.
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
        let restored = wanted.set(pid, seen).and(slice::set(pid, Slice::Usual));
        self.free_programs_of(pid, &all().map(|it| it.nice).collect());
        restored.or_else(|why| if self.process.is_alive() { Err(why) } else { Ok(()) })
    }

    fn free_programs_of(&self, parent: Pid, ours: &BTreeSet<Nice>) {
        for program in process::children(parent).unwrap_or_default() {
            for thread in process::threads(program).unwrap_or_default() {
                if priority::nice(thread).is_ok_and(|nice| ours.contains(&nice)) {
                    let _ended_meanwhile = priority::set_nice(thread, self.original.nice);
                }
                let _ended_meanwhile = slice::set(thread, Slice::Usual);
            }
            self.free_programs_of(program, ours);
        }
    }
}

impl Weights {
    /// Takes back whatever an earlier daemon has left, so that the originals read true.
    pub fn open(state_dir: &Path, postmaster: Pid) -> Result<Self> {
        release(state_dir, Cause::Start)?;
        Ok(Self {
            state_dir: state_dir.into(),
            postmaster,
            held: BTreeMap::new(),
            unrecorded: BTreeMap::new(),
            write_failure: None,
            by_hand: BTreeSet::new(),
            checked_to: postmaster,
        })
    }

    /// The one that the kernel last confirmed.
    pub fn of(&self, pid: Pid) -> Weight {
        self.held.get(&pid).and_then(|held| held.present).unwrap_or(Weight::PLAIN)
    }

    pub fn by_hand(&self) -> usize {
        self.by_hand.len()
    }

    /// Why some processes lack their weight, if it cannot be recorded.
    pub fn unrecorded(&self) -> Option<&str> {
        self.write_failure.as_deref().filter(|_| !self.unrecorded.is_empty())
    }

    /// Forgets the processes that have ended.
    pub fn keep(&mut self, is_alive: impl Fn(Pid) -> bool) {
        self.held.retain(|&pid, _| is_alive(pid));
        self.unrecorded.retain(|&pid, _| is_alive(pid));
        self.by_hand.retain(|&pid| is_alive(pid));
    }

    /// `lifts` are all the weights to which a process may be lifted later. They are recorded with
    /// its first, so that lifting needs no write.
    pub fn give(&mut self, wanted: &[(Process, Weight, Slice)], lifts: &[Weight]) -> Result<()> {
        self.record(wanted, lifts)?;
        // A process that cannot be raised may hold a lock, so nobody may outweigh it.
        let is_short = self.unrecorded.values().any(|&weight| weight > Weight::PLAIN);
        let mut outcome = Ok(());
        for &(Process { pid, .. }, weight, slice) in wanted {
            let is_plain = self.unrecorded.contains_key(&pid) || is_short && weight > Weight::PLAIN;
            let weight = if is_plain { Weight::PLAIN } else { weight };
            if weight != self.of(pid) {
                outcome = outcome.and(self.set(pid, weight));
            }
            outcome = outcome.and(self.set_slice(pid, if is_plain { Slice::Usual } else { slice }));
        }
        outcome
    }

    fn record(&mut self, wanted: &[(Process, Weight, Slice)], lifts: &[Weight]) -> Result<()> {
        let mut earlier = Vec::new();
        for &(process, weight, _) in wanted {
            self.unrecorded.remove(&process.pid);
            let is_plain = weight == Weight::PLAIN && self.of(process.pid) == Weight::PLAIN;
            if is_plain || self.by_hand.contains(&process.pid) {
                continue;
            }
            let Some(held) = self.take_on(process)? else { continue };
            let needed = || lifts.iter().filter(|&&lift| lift > weight).chain([&weight]);
            if !needed().all(|weight| held.given.contains(weight)) {
                earlier.push((process.pid, weight, held.given.clone()));
                held.given.extend(needed());
            }
        }
        if !earlier.is_empty()
            && let Err(why) = self.store()
        {
            self.write_failure = Some(why.to_string());
            for (pid, weight, given) in earlier {
                self.unrecorded.insert(pid, weight);
                self.held.entry(pid).and_modify(|held| held.given = given);
            }
        }
        Ok(())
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
            // If this fails, the record only lists more than is ours.
            let _ = self.store();
        }
        Ok(is_ours)
    }

    pub fn release(&mut self) -> Result<()> {
        let mut outcome = Ok(());
        self.held.retain(|_, held| held.restore().map_err(|why| outcome = Err(why)).is_err());
        outcome.and_then(|()| ledger::remove::<Record>(&self.state_dir))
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
            self.held.insert(pid, Held { process, original, given, present, slice: Slice::Usual });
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
                (held.present, held.slice) = (None, Slice::Usual);
                return held.restore().and(Err(why));
            }
            Err(_) => {}
        }
        Ok(())
    }

    /// Only for a process that is on record, so that the slice is taken back with its weight.
    fn set_slice(&mut self, pid: Pid, slice: Slice) -> Result<()> {
        let is_due = |held: &&mut Held| held.slice != slice && held.is_on_record();
        let Some(held) = self.held.get_mut(&pid).filter(is_due).filter(|it| it.process.is_alive())
        else {
            return Ok(());
        };
        held.slice = slice;
        slice::set(pid, slice)
            .or_else(|why| if held.process.is_alive() { Err(why) } else { Ok(()) })
    }

    fn store(&self) -> Result<()> {
        ledger::write(&self.state_dir, &Record { held: self.held.values().cloned().collect() })
    }
}

pub fn release(state_dir: &Path, cause: Cause) -> Result<()> {
    ledger::release::<Record>(state_dir, cause)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_record_of_format_1_opens() {
        let state = tempfile::tempdir().unwrap();
        let file = state.path().join("weights.json");
        let held = r#"{"process":{"pid":7,"start_ticks":9},"original":{"nice":0,"autogroup":0},"given":[1,100]}"#;
        std::fs::write(&file, format!(r#"{{"version":1,"boot_id":"x","held":[{held}]}}"#)).unwrap();
        release(state.path(), Cause::Stall).unwrap();
        assert!(file.exists());
        release(state.path(), Cause::Exit).unwrap();
        assert!(!file.exists());
    }
}
