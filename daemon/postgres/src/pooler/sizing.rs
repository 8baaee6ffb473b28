//! Measures one PgBouncer process, and gives it the number of backends that its load can use.

use std::collections::BTreeSet;
use std::io;
use std::time::{Duration, Instant};

use numasteer_linux::steering::load::{self, CpuTicks};
use numasteer_model::CpuSet;
use numasteer_model::knee::{Knee, Window};

use super::console::Console;

const WINDOW: Duration = Duration::from_millis(1900);

/// Server connections of one process.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Room {
    /// To each database, as its settings file has it.
    pub least: u32,
    /// To all of them together, as far as it grows beyond that.
    pub most: u32,
}

pub struct Sizer {
    room: Room,
    pub size: u32,
    knee: Knee,
    created: Instant,
    window_began: Option<Reading>,
    has_queue: bool,
}

#[derive(Clone, Copy)]
struct Reading {
    at: Instant,
    transactions: u64,
    ticks: CpuTicks,
}

impl Sizer {
    pub fn new(room: Room) -> Self {
        let (knee, created) = (Knee::default(), Instant::now());
        Self { room, size: room.least, knee, created, window_began: None, has_queue: false }
    }

    pub fn has(&self, room: Room) -> bool {
        self.room == room
    }

    /// Call it a few times in each window.
    pub fn tend(&mut self, console: &mut Console, cpus: &CpuSet) -> io::Result<()> {
        let pools = console.show("POOLS", ["cl_waiting", "sv_active", "sv_idle", "sv_used"])?;
        self.has_queue &= pools.iter().any(|(_, [waiting, ..])| *waiting > 0);
        let before = self.size;
        if self.window_began.is_none_or(|began| began.at.elapsed() >= WINDOW) {
            let (now, has_queue) =
                (Reading::take(console, cpus)?, std::mem::replace(&mut self.has_queue, true));
            if let Some(began) = self.window_began.replace(now) {
                let in_use =
                    pools.iter().filter(|(_, counts)| counts.iter().any(|count| *count > 0));
                let databases = in_use.map(|(name, _)| name).collect::<BTreeSet<_>>().len().max(1);
                let most = (self.room.most / databases as u32).max(self.room.least);
                let window = now.since(began, has_queue);
                self.size = self.knee.next(window, self.room.least..=most, self.created.elapsed());
            }
        }
        // Again and again, since a reload goes back to the file.
        if before > self.room.least || self.size > self.room.least {
            self.give(console, before)?;
        }
        Ok(())
    }

    pub fn reset(&mut self, console: &mut Console) -> io::Result<()> {
        let before = std::mem::replace(self, Self::new(self.room)).size;
        if before > self.size { self.give(console, before) } else { Ok(()) }
    }

    fn give(&self, console: &mut Console, before: u32) -> io::Result<()> {
        set_size(console, self.size)?;
        // PgBouncer closes only spare connections that idle, and with a queue none ever does.
        if self.size < before { console.reconnect() } else { Ok(()) }
    }
}

pub fn set_size(console: &mut Console, size: u32) -> io::Result<()> {
    console.set("default_pool_size", size).and_then(|()| console.set("max_db_connections", size))
}

impl Reading {
    fn take(console: &mut Console, cpus: &CpuSet) -> io::Result<Self> {
        let transactions =
            console.show("STATS", ["total_xact_count"])?.iter().map(|(_, [count])| count).sum();
        let all = load::cpu_ticks().map_err(io::Error::other)?;
        let ours = || cpus.iter().filter_map(|cpu| all.get(&cpu));
        let ticks = CpuTicks {
            idle: ours().map(|it| it.idle).sum(),
            total: ours().map(|it| it.total).sum(),
        };
        Ok(Self { at: Instant::now(), transactions, ticks })
    }

    fn since(self, earlier: Self, has_queue: bool) -> Window {
        let grown = |now: u64, then: u64| now.saturating_sub(then) as f64;
        Window {
            tps: grown(self.transactions, earlier.transactions)
                / (self.at - earlier.at).as_secs_f64(),
            has_queue,
            idle: grown(self.ticks.idle, earlier.ticks.idle)
                / grown(self.ticks.total, earlier.ticks.total).max(1.0),
        }
    }
}
