//! Whether a standby may take readers, and what is to be done about one that cannot keep up.

use std::fmt;
use std::time::{Duration, Instant};

use crate::standby::server::{Limits, Primary, Reading};

const MOST_LAG: Duration = Duration::from_secs(5);
/// A reading that is older says nothing of now.
const RECENT: Duration = Duration::from_secs(6);

pub const NOT_STREAMING: &str = "it is not streaming from the primary";

/// What was last read from the standby.
#[derive(Clone)]
pub struct Seen {
    /// Those that it was started with.
    pub limits: Limits,
    pub reading: Reading,
    pub lag: Option<Duration>,
    /// Since when it has not been streaming.
    pub cut_off: Option<Instant>,
    pub unlogged: Vec<String>,
}

/// Each begins with stopping the standby.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Remedy {
    RaiseLimits,
    MissesWal,
    MetTablespace,
}

pub fn is_recent(seen: &Seen, now: Instant) -> bool {
    now < seen.reading.at + RECENT
}

pub fn unfit(seen: &Seen, now: Instant) -> Option<String> {
    Some(match seen.lag {
        _ if !is_recent(seen, now) => "it does not answer".into(),
        _ if seen.cut_off.is_some() => NOT_STREAMING.into(),
        None => "it is catching up".into(),
        Some(lag) if lag > MOST_LAG => format!("it is over {} s behind", MOST_LAG.as_secs()),
        Some(_) => serializable(match seen.reading.serializable.as_deref()? {
            "" => "every role",
            whose => whose,
        }),
    })
}

pub fn serializable(whose: &str) -> String {
    format!(
        "default_transaction_isolation is serializable for {whose}, and a standby refuses such reads"
    )
}

pub fn remedy(
    primary: &Primary,
    surveyed_at: Option<Instant>,
    needed: Option<&Limits>,
    seen: Option<&Seen>,
) -> Option<Remedy> {
    let Seen { limits, reading, cut_off, .. } = seen?;
    let is_low = |(name, needed)| limits.get(name) < Some(needed);
    // The survey must be from well after it was cut off: a standby that starts is so for a moment.
    let is_stranded = cut_off.is_some_and(|since| Some(since + RECENT) < surveyed_at)
        && reading.received < primary.oldest_wal;
    match () {
        () if needed.into_iter().flatten().any(is_low) => Some(Remedy::RaiseLimits),
        () => is_stranded.then_some(Remedy::MissesWal),
    }
}

impl Remedy {
    pub fn takes_new_copy(self) -> bool {
        self != Self::RaiseLimits
    }

    pub fn cause(self) -> &'static str {
        match self {
            Self::RaiseLimits => "the primary has raised a limit such as max_connections",
            Self::MissesWal => "the primary no longer has the WAL that it needs",
            Self::MetTablespace => "it cannot replay CREATE TABLESPACE",
        }
    }
}

impl fmt::Display for Remedy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let what = if self.takes_new_copy() { "needs a new copy" } else { "restarts" };
        write!(f, "the standby {what}: {}", self.cause())
    }
}
