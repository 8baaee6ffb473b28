//! Scans the status array, and reads each process that has changed or is at work.

use std::collections::{BTreeMap, BTreeSet};

use numasteer_linux::steering::maps::Segment;
use numasteer_model::Pid;
use numasteer_model::activity::{Kind, State, Wait, WaitKind};
use numasteer_model::ids::Oid;

use super::arrays::{Arrays, not_understood};
use super::holders::{self, Awaited};
use super::layout::{Fields, NAME_BYTES, entry, proc};
use super::second_copy::SecondCopy;
use super::wait_events::WaitEvents;
use crate::activity::row::{Command, Reported, Row, Scan};
use crate::{Error, Result};

/// So few that the copy stays in the cache, and needs no fresh pages.
const SLOTS_A_READ: usize = 128;
/// With this many of those to read, a second copy of them all is cheaper than pieces for each.
const WORTH_A_COPY: usize = 24;
/// A process that is still torn then, as one that lost its CPU in mid-write is, waits for the next scan.
const ATTEMPTS: usize = 5;

pub struct Reader {
    arrays: Arrays,
    events: WaitEvents,
    slots: Vec<Slot>,
    /// Those that earlier scans have shown, and that no scan has yet said to have ended.
    gone: Vec<Pid>,
}

#[derive(Clone, Copy, Default)]
struct Slot {
    /// 0 while it is free.
    pid: u32,
    changes: u32,
    /// The count of changes at which it was read as an idle client.
    idle_at: Option<u32>,
    /// The place of its `PGPROC`, as far as is known.
    proc: Option<usize>,
}

enum Outcome {
    Read { row: Box<Row>, changes: u32, awaited: Option<Awaited> },
    Torn,
    LacksProc,
    Ended,
}

impl Reader {
    pub(super) fn new(arrays: Arrays) -> Self {
        Self {
            events: WaitEvents::parse(arrays.layout.wait_events),
            slots: vec![Slot::default(); arrays.regions.slots],
            gone: Vec::new(),
            arrays,
        }
    }

    /// Takes over from another source, which has shown these.
    pub fn follow(&mut self, shown: Vec<Pid>) {
        self.gone = shown;
    }

    pub fn scan(&mut self) -> Result<Scan> {
        self.find_segment()?;
        // After a failure, every process is read again.
        self.scan_slots().inspect_err(|_| self.slots.iter_mut().for_each(|it| it.idle_at = None))
    }

    pub fn read_one(&self, pid: Pid) -> Result<Option<Row>> {
        let Some(slot) = self.slots.iter().position(|slot| slot.pid == pid.0) else {
            return Ok(None);
        };
        let mut proc = self.slots[slot].proc;
        for _ in 0..ATTEMPTS {
            match self.read(&[(slot, proc)])?.pop() {
                Some(Outcome::Read { row, .. }) => return Ok(Some(*row)),
                Some(Outcome::LacksProc) => proc = self.find_procs()?.get(&pid.0).copied(),
                Some(Outcome::Torn) => {}
                Some(Outcome::Ended) | None => return Ok(None),
            }
        }
        Err(Error::Refused(format!("process {pid} kept changing while it was read")))
    }

    /// After a crash the postmaster has a new one, perhaps at the same address.
    fn find_segment(&mut self) -> Result<()> {
        let Arrays { segment, layout, regions, .. } = &self.arrays;
        if segment.is_confirmed() {
            return Ok(());
        }
        let restarting =
            |_| Error::Refused("the server is stopping, or restarting after a crash".into());
        let present = Segment::find(segment.postmaster).map_err(Error::from).map_err(restarting)?;
        if present != *segment {
            self.arrays = Arrays::locate(present, *layout, *regions).map_err(restarting)?;
            let slots = self.slots.iter_mut().map(std::mem::take);
            self.gone.extend(slots.filter(|slot| slot.pid != 0).map(|slot| Pid(slot.pid)));
        }
        Ok(())
    }

    fn scan_slots(&mut self) -> Result<Scan> {
        let mut scan = Scan::default();
        let mut due = self.find_due(&mut scan)?;
        let (mut waiters, mut has_searched) = (Vec::new(), false);
        for _ in 0..ATTEMPTS {
            let mut lacks_proc = false;
            let wanted: Vec<_> = due.drain(..).map(|slot| (slot, self.slots[slot].proc)).collect();
            for (&(slot, _), outcome) in wanted.iter().zip(self.read(&wanted)?) {
                match outcome {
                    Outcome::Read { row, changes, awaited } => {
                        self.slots[slot].idle_at = is_idle_client(&row).then_some(changes);
                        waiters.extend(awaited.map(|awaited| (row.pid, awaited)));
                        scan.rows.push(*row);
                    }
                    Outcome::Torn => due.push(slot),
                    Outcome::LacksProc => {
                        self.slots[slot].proc = None;
                        lacks_proc = true;
                        due.push(slot);
                    }
                    Outcome::Ended => {}
                }
            }
            if lacks_proc && !std::mem::replace(&mut has_searched, true) {
                let found = self.find_procs()?;
                for slot in self.slots.iter_mut().filter(|slot| slot.proc.is_none()) {
                    slot.proc = found.get(&slot.pid).copied();
                }
            }
        }
        scan.locks = holders::find(&self.arrays, &waiters)?;
        scan.ended = std::mem::take(&mut self.gone);
        Ok(scan)
    }

    /// One pass over the whole array. Returns the slots that have yet to be read.
    fn find_due(&mut self, scan: &mut Scan) -> Result<Vec<usize>> {
        let (mut due, mut scattered) = (Vec::new(), Vec::new());
        for first in (0..self.slots.len()).step_by(SLOTS_A_READ) {
            let Arrays { segment, layout, proc_count, .. } = &self.arrays;
            let count = SLOTS_A_READ.min(self.slots.len() - first);
            let length = count * layout.entry_bytes;
            let bytes = segment.read_pieces(&[self.arrays.entry_at(first)], length)?;
            let entries = bytes.chunks(layout.entry_bytes).map(Fields);
            let mut idle = Vec::new();
            for ((index, slot), fields) in (first..).zip(&mut self.slots[first..]).zip(entries) {
                let (pid, changes) = (fields.word(entry::PID), fields.word(entry::CHANGE_COUNT));
                let state = || layout.states.get(fields.word(entry::STATE) as usize).copied();
                scan.saw_untracked |=
                    changes != slot.changes && state() == Some(Reported::Untracked);
                if pid != slot.pid {
                    self.gone.extend((slot.pid != 0).then_some(Pid(slot.pid)));
                    let is_shared = pid != 0 && layout.has_one_index && index < *proc_count;
                    *slot = Slot { pid, proc: is_shared.then_some(index), ..Slot::default() };
                }
                slot.changes = changes;
                if pid == 0 || slot.idle_at == Some(changes) {
                    continue;
                }
                match state() {
                    Some(Reported::State(State::Idle)) => idle.push((index, fields.0.to_vec())),
                    _ => due.push(index),
                }
            }
            if idle.len() < WORTH_A_COPY {
                scattered.append(&mut idle);
            } else {
                let again = SecondCopy::of_run(&self.arrays, first, count)?;
                let copy_of = |slot| again.at(slot - first);
                due.extend(self.take_idle_clients(idle, copy_of, scan)?);
            }
        }
        let slots = Vec::from_iter(scattered.iter().map(|(slot, _)| *slot));
        let again = SecondCopy::of_each(&self.arrays, &slots)?;
        let copy_of = |slot| again.at(slots.partition_point(|it| *it < slot));
        due.extend(self.take_idle_clients(scattered, copy_of, scan)?);
        Ok(due)
    }

    /// Of thousands of busy connections most are idle at any moment, and need no `PGPROC`. An entry
    /// that is the same after its name was copied as before was not written meanwhile. Returns the
    /// other slots.
    fn take_idle_clients<'a>(
        &mut self,
        entries: Vec<(usize, Vec<u8>)>,
        second_copy_of: impl Fn(usize) -> (Fields<'a>, Fields<'a>),
        scan: &mut Scan,
    ) -> Result<Vec<usize>> {
        let mut others = Vec::new();
        for (slot, before) in entries {
            let (name, entry) = second_copy_of(slot);
            let is_whole = entry.0 == before && entry.word(entry::CHANGE_COUNT).is_multiple_of(2);
            match is_whole.then(|| self.interpret(slot, entry, name, None)).transpose()? {
                Some(Outcome::Read { row, changes, .. }) => {
                    self.slots[slot].idle_at = Some(changes);
                    scan.rows.push(*row);
                }
                _ => others.push(slot),
            }
        }
        Ok(others)
    }

    /// The owners of the `PGPROC`s that no slot is known to have.
    fn find_procs(&self) -> Result<BTreeMap<u32, usize>> {
        let taken: BTreeSet<usize> = self.slots.iter().filter_map(|slot| slot.proc).collect();
        let others = || (0..self.arrays.proc_count).filter(|index| !taken.contains(index));
        let owners = self.arrays.owners(others())?;
        Ok(owners.into_iter().zip(others()).filter(|(pid, _)| *pid != 0).collect())
    }

    /// Each slot's pieces are copied within microseconds, between two readings of its count of
    /// changes. The count is odd while the backend writes.
    fn read(&self, wanted: &[(usize, Option<usize>)]) -> Result<Vec<Outcome>> {
        let Arrays { segment, layout, .. } = &self.arrays;
        let mut outcomes = Vec::new();
        for wanted in wanted.chunks(SLOTS_A_READ) {
            let mut pieces = Vec::new();
            for &(slot, proc) in wanted {
                let entry = self.arrays.entry_at(slot);
                pieces.extend([(entry, 4), (entry, layout.entry_bytes)]);
                pieces.push((self.arrays.name_at(slot), NAME_BYTES));
                pieces.extend(proc.map(|index| (self.arrays.proc_at(index), layout.proc_bytes)));
                pieces.push((entry, 4));
            }
            let bytes = segment.read_ranges(&pieces)?;
            let mut rest = &bytes[..];
            let mut next = |length| Fields(rest.split_off(..length).expect("it was read whole"));
            for &(slot, proc) in wanted {
                let changes = next(4).word(0);
                let (entry, name) = (next(layout.entry_bytes), next(NAME_BYTES));
                let proc = proc.map(|_| next(layout.proc_bytes));
                let is_torn = next(4).word(0) != changes || changes % 2 == 1;
                outcomes.push(match is_torn {
                    true => Outcome::Torn,
                    false => self.interpret(slot, entry, name, proc)?,
                });
            }
        }
        Ok(outcomes)
    }

    fn interpret(
        &self,
        slot: usize,
        entry: Fields,
        name: Fields,
        proc: Option<Fields>,
    ) -> Result<Outcome> {
        let pid = entry.word(entry::PID);
        if pid != self.slots[slot].pid {
            return Ok(Outcome::Ended);
        }
        let mut row = self.row_of(slot, entry, name)?;
        let mut awaited = None;
        if is_idle_client(&row) {
            row.wait = Some(Wait::named("Client", "ClientRead"));
        } else {
            let Some(proc) = proc.filter(|proc| proc.word(proc::LATCH_OWNER) == pid) else {
                return Ok(Outcome::LacksProc);
            };
            awaited = self.add_proc(&mut row, proc)?;
        }
        Ok(Outcome::Read { row: row.into(), changes: entry.word(entry::CHANGE_COUNT), awaited })
    }

    fn row_of(&self, slot: usize, entry: Fields, name: Fields) -> Result<Row> {
        let layout = &self.arrays.layout;
        let name_at = self.arrays.offset_of(entry.long(entry::APPLICATION_POINTER), NAME_BYTES);
        let kind = layout.kinds.get(entry.word(entry::TYPE) as usize).copied().flatten();
        let reported = layout.states.get(entry.word(entry::STATE) as usize).copied();
        let Some((kind, reported)) =
            kind.zip(reported).filter(|_| name_at == Some(self.arrays.name_at(slot)))
        else {
            return Err(not_understood("an entry of the status array makes no sense"));
        };
        let oid = |at| Some(entry.word(at)).filter(|oid| *oid != 0).map(Oid);
        let application = name.0.split(|byte| *byte == 0).next().unwrap_or_default();
        Ok(Row {
            pid: Pid(entry.word(entry::PID)),
            started: entry.time(entry::STARTED),
            kind,
            database: oid(entry::DATABASE),
            role: oid(entry::ROLE),
            application: String::from_utf8_lossy(application).into(),
            reported,
            wait: None,
            leader: None,
            query_id: Some(entry.long(entry::QUERY_ID) as i64).filter(|id| *id != 0),
            statement_start: entry.time(entry::STATEMENT_START),
            transaction_start: entry.time(entry::TRANSACTION_START),
            has_written: false,
            command: match entry.word(entry::PROGRESS_COMMAND) {
                1 => Command::Vacuum,
                2..=4 => Command::OtherMaintenance,
                5 => Command::BaseBackup,
                _ => Command::Other,
            },
            prevents_wraparound: false,
        })
    }

    /// Returns the heavyweight lock that it waits for.
    fn add_proc(&self, row: &mut Row, proc: Fields) -> Result<Option<Awaited>> {
        let event = proc.word(proc::WAIT_EVENT);
        row.wait = self.events.name(event);
        row.has_written = proc.word(proc::XID) != 0;
        row.prevents_wraparound = proc.0[proc::STATUS_FLAGS] & proc::FLAG_FOR_WRAPAROUND != 0;
        if row.kind == Kind::Background {
            let leader = self.arrays.owner_at(proc.long(self.arrays.layout.lock_group_leader))?;
            row.leader = leader.filter(|leader| *leader != row.pid);
            row.kind = row.leader.map_or(row.kind, |_| Kind::ParallelWorker);
        }
        let awaited = Awaited {
            lock: proc.long(proc::WAIT_LOCK),
            lock_type: event as u8,
            mode: proc.word(proc::WAIT_LOCK_MODE),
        };
        // One that has been granted the lock keeps its wait event until it runs.
        let waits = row.wait.as_ref().is_some_and(|wait| wait.kind == WaitKind::Lock);
        Ok((waits && awaited.lock != 0).then_some(awaited))
    }
}

/// Only such a one does nothing without its entry changing.
fn is_idle_client(row: &Row) -> bool {
    row.kind == Kind::Client && row.reported == Reported::State(State::Idle)
}
