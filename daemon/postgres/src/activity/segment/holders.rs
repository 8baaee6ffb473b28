//! Who holds the heavyweight locks that others wait for.
//!
//! The lists are walked without their lock. Each element names the lock that it belongs to, so a
//! list that changes meanwhile ends the walk, and gives fewer holders but no wrong one.

use std::collections::BTreeMap;

use numasteer_model::Pid;
use numasteer_model::activity::LockWait;

use super::arrays::Arrays;
use super::layout::Fields;
use crate::Result;
use crate::activity::locks::{self, Queue};

/// `LOCK`.
mod lock {
    pub const TYPE: usize = 14;
    pub const LIST: usize = 24;
    pub const FIRST: usize = 32;
    pub const GRANTED: usize = 148;
    pub const BYTES: usize = 152;
}

/// `PROCLOCK`.
mod element {
    pub const LOCK: usize = 0;
    pub const PROC: usize = 8;
    pub const HELD_MODES: usize = 24;
    pub const LINK: usize = 32;
    pub const NEXT: usize = 40;
    pub const BYTES: usize = 48;
}

/// Each is a system call. Holders come early in a list, since they came before its waiters.
const MOST_STEPS: usize = 1024;

/// What a waiter's `PGPROC` says.
#[derive(Clone, Copy)]
pub struct Awaited {
    pub lock: u64,
    /// The number of its wait event.
    pub lock_type: u8,
    pub mode: u32,
}

pub fn find(arrays: &Arrays, waiters: &[(Pid, Awaited)]) -> Result<Vec<LockWait>> {
    let mut queues = BTreeMap::<(u64, u8), Queue>::new();
    for &(pid, Awaited { lock, lock_type, mode }) in waiters {
        queues.entry((lock, lock_type)).or_default().waiting.push((pid, mode));
    }
    let mut queues = Vec::from_iter(queues);
    queues.sort_by_key(|(_, queue)| std::cmp::Reverse(queue.waiting.len()));
    let mut steps = 0..MOST_STEPS;
    let mut waits = Vec::new();
    for ((lock, lock_type), mut queue) in queues {
        queue.holding = holders(arrays, lock, lock_type, &mut steps)?;
        waits.push(queue.into_wait());
    }
    Ok(waits)
}

fn holders(
    arrays: &Arrays,
    address: u64,
    lock_type: u8,
    steps: &mut std::ops::Range<usize>,
) -> Result<Vec<(Pid, u32)>> {
    let mut read = |pointer: u64, bytes| {
        let offset = steps.next().and(arrays.offset_of(pointer, bytes));
        offset.map(|offset| arrays.segment.read_pieces(&[offset], bytes)).transpose()
    };
    let mut holding = Vec::new();
    let Some(lock) = read(address, lock::BYTES)?.filter(|it| it[lock::TYPE] == lock_type) else {
        return Ok(holding);
    };
    let mut unfound = Fields(&lock).word(lock::GRANTED);
    let mut link = Fields(&lock).long(lock::FIRST);
    while unfound > 0 && link != address + lock::LIST as u64 {
        let bytes = read(link.wrapping_sub(element::LINK as u64), element::BYTES)?;
        let element = bytes.as_deref().map(Fields);
        let Some(element) = element.filter(|it| it.long(element::LOCK) == address) else { break };
        let held = element.word(element::HELD_MODES);
        if held != 0
            && let Some(pid) = arrays.owner_at(element.long(element::PROC))?
        {
            holding.extend(locks::modes_in(held).map(|mode| (pid, mode)));
        }
        unfound = unfound.saturating_sub(held.count_ones());
        link = element.long(element::NEXT);
    }
    Ok(holding)
}
