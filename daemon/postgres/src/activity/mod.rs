//! What a server's processes are doing: from its segment where that is understood, and otherwise
//! from `pg_stat_activity`.

mod asker;
mod facts;
mod locks;
mod pids;
mod roster;
mod row;
mod segment;
mod view;
mod watcher;

use std::time::Duration;

use numasteer_model::Pid;
use numasteer_model::classes::crowding::Look;

pub use self::roster::Reading;
pub use self::watcher::Watcher;
use crate::Result;
use crate::sql::Endpoint;

const STUDY: (usize, Duration) = (11, Duration::from_millis(100));

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Caller {
    /// It watches for good, so it leaves the server's last slots alone.
    Daemon,
    /// The operator waits for its answer.
    Command,
}

/// A second's worth of looks, for [`crowding::find`](numasteer_model::classes::crowding::find).
pub fn study(endpoint: Endpoint, postmaster: Pid) -> Result<Vec<Look>> {
    let mut watcher = Watcher::open(endpoint, postmaster, Caller::Command)?;
    let (looks, interval) = STUDY;
    let mut sessions = Look::new();
    let look = |number| {
        std::thread::sleep(if number == 0 { Duration::ZERO } else { interval });
        watcher.read()?.apply_to(&mut sessions);
        Ok(sessions.clone())
    };
    (0..looks).map(look).collect()
}
