//! Where a 64-bit build of each version has the fields that are read. The numbers are `offsetof`
//! of the server's own headers.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use numasteer_model::activity::{Kind, State};

use crate::activity::row::Reported;

/// `PgBackendStatus`.
pub mod entry {
    pub const CHANGE_COUNT: usize = 0;
    pub const PID: usize = 4;
    pub const TYPE: usize = 8;
    pub const STARTED: usize = 16;
    pub const TRANSACTION_START: usize = 24;
    pub const STATEMENT_START: usize = 32;
    pub const DATABASE: usize = 48;
    pub const ROLE: usize = 52;
    pub const STATE: usize = 232;
    pub const APPLICATION_POINTER: usize = 240;
    pub const PROGRESS_COMMAND: usize = 256;
    pub const QUERY_ID: usize = 424;
}

/// `PGPROC`.
pub mod proc {
    /// Unlike its `pid`, every version clears this when the process ends.
    pub const LATCH_OWNER: usize = 48;
    pub const XID: usize = 52;
    pub const WAIT_LOCK: usize = 112;
    pub const WAIT_LOCK_MODE: usize = 128;
    pub const STATUS_FLAGS: usize = 148;
    pub const WAIT_EVENT: usize = 712;
    pub const FLAG_FOR_WRAPAROUND: u8 = 0x08;
}

/// `PROC_HDR`.
pub mod proc_header {
    pub const ALL_PROCS: usize = 0;
    pub const COUNT: usize = 32;
    pub const BYTES: usize = 36;
}

pub const NAME_BYTES: usize = 64;

#[derive(Clone, Copy)]
pub struct Layout {
    pub entry_bytes: usize,
    pub proc_bytes: usize,
    pub lock_group_leader: usize,
    /// Whether a process has the same place in both arrays.
    pub has_one_index: bool,
    /// By `BackendType`.
    pub kinds: &'static [Option<Kind>],
    /// By `BackendState`.
    pub states: &'static [Reported],
    /// From `scripts/list-wait-events`.
    pub wait_events: &'static str,
}

const NONE: Option<Kind> = None;
const CLIENT: Option<Kind> = Some(Kind::Client);
const AUTOVACUUM: Option<Kind> = Some(Kind::Autovacuum);
const WORKER: Option<Kind> = Some(Kind::Background);
const SENDER: Option<Kind> = Some(Kind::Walsender);
const BGWRITER: Option<Kind> = Some(Kind::BackgroundWriter);
const CHECKPOINTER: Option<Kind> = Some(Kind::Checkpointer);
const WALWRITER: Option<Kind> = Some(Kind::WalWriter);
const STARTUP: Option<Kind> = Some(Kind::Startup);
const IO: Option<Kind> = Some(Kind::IoWorker);
const OTHER: Option<Kind> = Some(Kind::OtherHelper);

const IDLE: Reported = Reported::State(State::Idle);
const ACTIVE: Reported = Reported::State(State::Active);
const IN_TRANSACTION: Reported = Reported::State(State::IdleInTransaction);

#[rustfmt::skip]
const V15: Layout = Layout {
    entry_bytes: 432,
    proc_bytes: 880,
    lock_group_leader: 840,
    has_one_index: false,
    kinds: &[
        NONE, OTHER, AUTOVACUUM, CLIENT, WORKER, BGWRITER, CHECKPOINTER, STARTUP, OTHER, SENDER,
        WALWRITER, OTHER,
    ],
    states: &[
        Reported::Nothing, IDLE, ACTIVE, IN_TRANSACTION, ACTIVE, IN_TRANSACTION, Reported::Untracked,
    ],
    wait_events: include_str!("wait_events/15.txt"),
};

#[rustfmt::skip]
const V16: Layout = Layout {
    kinds: &[
        NONE, OTHER, OTHER, AUTOVACUUM, CLIENT, WORKER, BGWRITER, CHECKPOINTER, NONE, NONE, STARTUP,
        OTHER, SENDER, WALWRITER,
    ],
    wait_events: include_str!("wait_events/16.txt"),
    ..V15
};

#[rustfmt::skip]
const V17: Layout = Layout {
    proc_bytes: 888,
    lock_group_leader: 848,
    has_one_index: true,
    kinds: &[
        NONE, CLIENT, OTHER, AUTOVACUUM, WORKER, SENDER, OTHER, NONE, OTHER, BGWRITER, CHECKPOINTER,
        STARTUP, OTHER, OTHER, WALWRITER,
    ],
    wait_events: include_str!("wait_events/17.txt"),
    ..V16
};

#[rustfmt::skip]
const V18: Layout = Layout {
    entry_bytes: 440,
    proc_bytes: 832,
    lock_group_leader: 792,
    has_one_index: true,
    kinds: &[
        NONE, CLIENT, NONE, OTHER, AUTOVACUUM, WORKER, SENDER, OTHER, NONE, OTHER, BGWRITER,
        CHECKPOINTER, IO, STARTUP, OTHER, OTHER, WALWRITER,
    ],
    states: &[
        Reported::Nothing, Reported::Nothing, IDLE, ACTIVE, IN_TRANSACTION, ACTIVE, IN_TRANSACTION,
        Reported::Untracked,
    ],
    wait_events: include_str!("wait_events/18.txt"),
};

impl Layout {
    pub fn of(major: u32) -> Option<Self> {
        match major {
            15 => Some(V15),
            16 => Some(V16),
            17 => Some(V17),
            18 => Some(V18),
            _ => None,
        }
    }
}

/// One struct, as it was copied from the segment.
#[derive(Clone, Copy)]
pub struct Fields<'a>(pub &'a [u8]);

impl Fields<'_> {
    fn bytes<const N: usize>(self, at: usize) -> [u8; N] {
        self.0[at..at + N].try_into().expect("the slice has that length")
    }

    pub fn word(self, at: usize) -> u32 {
        u32::from_ne_bytes(self.bytes(at))
    }

    pub fn long(self, at: usize) -> u64 {
        u64::from_ne_bytes(self.bytes(at))
    }

    pub fn time(self, at: usize) -> Option<SystemTime> {
        const YEAR_2000: Duration = Duration::from_secs(946_684_800);
        let microseconds = Some(self.long(at)).filter(|count| *count as i64 > 0)?;
        (UNIX_EPOCH + YEAR_2000).checked_add(Duration::from_micros(microseconds))
    }
}
