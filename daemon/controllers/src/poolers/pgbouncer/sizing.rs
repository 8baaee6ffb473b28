//! Measures one PgBouncer process, and gives it the number of backends that its load can use.

use std::io;
use std::time::{Duration, Instant};

use numasteer_linux::steering::load::{self, CpuTicks};
use numasteer_model::CpuSet;
use numasteer_model::poolers::knee::{Knee, Window};
use numasteer_model::poolers::limits::{self, IDLE_TIMEOUT, PoolUse};

use super::console::Console;

const WINDOW: Duration = Duration::from_millis(1900);

/// Server connections of one process.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Room {
    /// For each database and role, as its settings file has it.
    pub starting_size: u32,
    /// For all of them together.
    pub share: u32,
}

pub struct Sizer {
    room: Room,
    pub size: u32,
    /// What the load could use, if the share were no limit.
    wanted: u32,
    idle_timeout: Duration,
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
        Self {
            room,
            size: room.starting_size,
            wanted: room.starting_size,
            idle_timeout: IDLE_TIMEOUT,
            knee: Knee::default(),
            created: Instant::now(),
            window_began: None,
            has_queue: false,
        }
    }

    pub fn has(&self, room: Room) -> bool {
        self.room == room
    }

    /// Call it a few times in each window. While paused it only divides the share.
    pub fn tend(
        &mut self,
        console: &mut Console,
        cpus: &CpuSet,
        is_paused: bool,
    ) -> io::Result<()> {
        let Room { starting_size, share } = self.room;
        let pools = pools(console)?;
        self.has_queue &= pools.iter().any(|pool| pool.waiting_clients > 0);
        let is_window_over = self.window_began.is_none_or(|began| began.at.elapsed() >= WINDOW);
        if is_window_over {
            self.end_window(Reading::take(console, cpus)?);
        }
        if is_paused {
            (self.knee, self.wanted) = (Knee::default(), starting_size);
        }
        // It shrinks at once and grows once a window, since shrinking replaces the backends.
        let fair = limits::fair_size(&pools, share, self.wanted);
        let size = if is_window_over { fair } else { fair.min(self.size) };
        let idle_timeout = limits::idle_timeout(&pools, share);

        // Set again each time, since a reload goes back to the file.
        if size != starting_size || self.size != starting_size {
            console.set("default_pool_size", size)?;
        }
        if idle_timeout != IDLE_TIMEOUT || self.idle_timeout != IDLE_TIMEOUT {
            console.set("server_idle_timeout", idle_timeout.as_secs() as u32)?;
        }
        // PgBouncer closes only spare connections that idle, and with a queue none ever does.
        if size < self.size && pools.iter().any(|pool| pool.busy_backends > size) {
            console.reconnect()?;
        }
        (self.size, self.idle_timeout) = (size, idle_timeout);
        Ok(())
    }

    fn end_window(&mut self, now: Reading) {
        let has_queue = std::mem::replace(&mut self.has_queue, true);
        let Some(began) = self.window_began.replace(now) else { return };
        let Room { starting_size, share } = self.room;
        let sizes = starting_size..=share.max(starting_size);
        self.wanted = self.knee.next(now.since(began, has_queue), sizes, self.created.elapsed());
    }
}

fn pools(console: &mut Console) -> io::Result<Vec<PoolUse>> {
    let columns = ["cl_waiting", "sv_active", "sv_tested", "sv_idle", "sv_used"];
    let read = |counts: [u64; 5]| {
        let [waiting, active, being_reset, idle, unchecked] = counts.map(|count| count as u32);
        PoolUse {
            waiting_clients: waiting,
            busy_backends: active + being_reset,
            idle_backends: idle + unchecked,
        }
    };
    Ok(console.show("POOLS", columns)?.into_iter().map(read).collect())
}

impl Reading {
    fn take(console: &mut Console, cpus: &CpuSet) -> io::Result<Self> {
        let transactions =
            console.show("STATS", ["total_xact_count"])?.iter().map(|[count]| count).sum();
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
