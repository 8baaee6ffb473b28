//! Whether a standby may take readers, and what is to be done about one that cannot keep up.

use std::fmt;
use std::time::{Duration, Instant};

use numasteer_postgres::standby::{Limits, Primary};

use super::watch::Seen;

const MOST_LAG: Duration = Duration::from_secs(5);
/// A reading that is older says nothing of now.
const RECENT: Duration = Duration::from_secs(6);

/// Each begins with stopping the standby.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Remedy {
    RaiseLimits,
    FreeTheSlot,
    MissesWal,
    MetTablespace,
}

pub fn is_recent(seen: &Seen, now: Instant) -> bool {
    now < seen.reading.at + RECENT
}

pub fn unfit(seen: &Seen, now: Instant) -> Option<String> {
    Some(match seen.lag {
        _ if !is_recent(seen, now) => "it does not answer".into(),
        _ if seen.cut_off.is_some() => "it is not streaming from the primary".into(),
        None => "it is catching up".into(),
        Some(lag) if lag > MOST_LAG => format!("it is over {} s behind", MOST_LAG.as_secs()),
        Some(_) => return None,
    })
}

pub fn remedy(
    primary: &Primary,
    surveyed_at: Option<Instant>,
    needed: Option<&Limits>,
    seen: Option<Seen>,
) -> Option<Remedy> {
    let Seen { limits, reading, cut_off, .. } = seen?;
    let is_low = |(name, needed)| limits.get(name) < Some(needed);
    // The survey must be from well after it was cut off: a standby that starts is so for a moment.
    let is_stranded = cut_off.is_some_and(|since| Some(since + RECENT) < surveyed_at)
        && reading.received < primary.oldest_wal;
    let held = reading.sent.map(|sent| sent.beyond(reading.received));
    match () {
        () if needed.into_iter().flatten().any(is_low) => Some(Remedy::RaiseLimits),
        () if held > Some(primary.max_wal_size) => Some(Remedy::FreeTheSlot),
        () => is_stranded.then_some(Remedy::MissesWal),
    }
}

impl Remedy {
    pub fn takes_new_copy(self) -> bool {
        self != Self::RaiseLimits
    }
}

impl fmt::Display for Remedy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let why = match self {
            Self::RaiseLimits => "the primary has raised a limit such as max_connections",
            Self::FreeTheSlot => "its slot holds more than the primary's max_wal_size",
            Self::MissesWal => "the primary no longer has the WAL that it needs",
            Self::MetTablespace => "it cannot replay CREATE TABLESPACE",
        };
        let what = if self.takes_new_copy() { "is copied again" } else { "restarts" };
        write!(f, "the standby {what}: {why}")
    }
}
