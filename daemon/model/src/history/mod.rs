//! What the history keeps: the status every few seconds, the figures in between, and events.
//!
//! Times are Unix seconds. Within a version of the store, fields and kinds are only ever added.

mod duration;
mod event_kind;
mod events;
mod figures;
mod status;
mod timeline;

use std::time::Duration;

use serde::{Deserialize, Serialize};

pub use self::duration::duration;
pub use self::event_kind::EventKind;
pub use self::events::{ChangeDetector, Event};
pub use self::figures::{ClusterFigures, Figures, Mean, Reading};
pub use self::status::{WITHHELD, compact_json, status_json, without_excerpt};
pub use self::timeline::{LONGEST_SPAN, Span, Tick, Timeline, gaps};
use crate::ClusterName;
use crate::policy::HistoryPolicy;

/// A stretch of time in which the daemon ran.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Record {
    pub span: Span,
    pub figures: Figures,
    /// The [`Status`](crate::status::Status) at its end, from [`status_json`].
    pub status: String,
}

/// One write to the store.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Batch {
    pub policy: HistoryPolicy,
    /// For how long the clock has been seen to run evenly. A wrong one must not expire the history.
    pub steady_for: Duration,
    pub moments: Vec<Record>,
    /// They cover time that was written already, and are added to the records of that time.
    pub late: Vec<(ClusterName, Reading)>,
    /// Each replaces an earlier one with the same time, cluster and text.
    pub events: Vec<Event>,
}
