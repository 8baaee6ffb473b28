//! What a server's processes are doing. Pids are the host's, also for a server in a container.

mod pace;
mod sample;
mod session;
mod wait;

pub use self::pace::Pace;
pub use self::sample::{Connections, LockWait, Sample, Source};
pub use self::session::{Kind, Session, State};
pub use self::wait::{Wait, WaitKind};
