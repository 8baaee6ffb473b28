//! From samples of a server and readings of its host to where the time went, and to incidents.

mod detector;
mod findings;
mod host;
mod locks;
mod scans;
mod second;
mod signals;
mod status;
mod time;
mod totals;
mod usual;
mod wording;

pub use self::detector::{Crash, Detector};
pub use self::host::{Disk, Host, MemoryLimit, OtherProcess, Quota};
pub use self::locks::Holder;
pub use self::scans::{ScanNeed, ScanPace};
pub use self::second::{Clients, Measured, Second, culprit};
pub use self::status::{Figures, NAME, WatchStatus};
pub use self::time::{Spent, Times};
pub use self::totals::{SessionTime, Totals};
pub use self::wording::{amount, duration, traffic};

#[cfg(test)]
mod tests;
