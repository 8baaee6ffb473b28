//! `postmaster.pid`, and the other small files that the database user can write.

use std::fs::{File, Metadata};
use std::io::Read;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use nix::fcntl::OFlag;
use numasteer_linux::Context;
use numasteer_linux::steering::process::Process;
use numasteer_model::Pid;

use crate::{Error, Result};

pub const NAME: &str = "postmaster.pid";

/// How far a server's own note of its start may be from the kernel's, in seconds.
pub const START_TOLERANCE: u64 = 5;

#[derive(Debug, PartialEq)]
pub struct LockFile {
    /// In the server's own pid namespace.
    pub pid: Pid,
    pub unix_start_time: u64,
    pub port: u16,
    pub socket_dir: PathBuf,
    pub interlock_id: Option<u64>,
    pub phase: Phase,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    Starting,
    /// It takes connections, or is a standby that never will.
    Ready,
    Stopping,
}

impl LockFile {
    /// The lines are those of PostgreSQL's `pidfile.h`; the later ones appear as it starts.
    pub fn parse(text: &str) -> Option<Self> {
        let lines: Vec<&str> = text.lines().collect();
        Some(Self {
            pid: Pid(lines.first()?.parse().ok()?),
            unix_start_time: lines.get(2)?.parse().ok()?,
            port: lines.get(3)?.parse().ok()?,
            socket_dir: lines.get(4).copied().unwrap_or_default().into(),
            interlock_id: lines
                .get(6)
                .and_then(|line| line.split_whitespace().nth(1)?.parse().ok()),
            phase: match lines.get(7).map(|status| status.trim()) {
                Some("ready" | "standby") => Phase::Ready,
                Some("stopping") => Phase::Stopping,
                _ => Phase::Starting,
            },
        })
    }

    pub fn has_start_of(&self, process: Process) -> bool {
        process.unix_start_time().abs_diff(self.unix_start_time) <= START_TOLERANCE
    }
}

/// The start of a plain file. Links, pipes and devices are refused.
pub fn read_untrusted(path: &Path) -> Result<(String, Metadata)> {
    let flags = OFlag::O_NOFOLLOW | OFlag::O_NONBLOCK | OFlag::O_NOCTTY;
    let file = File::options().read(true).custom_flags(flags.bits()).open(path).at(path)?;
    let about = file.metadata().at(path)?;
    if !about.is_file() {
        return Err(Error::Refused(format!("{} is not a plain file", path.display())));
    }
    let mut bytes = Vec::new();
    file.take(8192).read_to_end(&mut bytes).at(path)?;
    Ok((String::from_utf8_lossy(&bytes).into_owned(), about))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lock_file_is_read_at_each_stage_of_a_start() {
        assert_eq!(LockFile::parse("41\n/data\n"), None);
        assert_eq!(LockFile::parse("41\n/data\n99\n5433\n\n").unwrap().phase, Phase::Starting);
        let ready =
            LockFile::parse("41\n/data\n99\n5433\n/run/pg\n*\n  77   3\nready   \n").unwrap();
        assert_eq!((ready.port, ready.interlock_id, ready.phase), (5433, Some(3), Phase::Ready));
    }
}

#[cfg(test)]
mod fuzz {
    use proptest::prelude::*;
    use proptest::sample::Index;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default()
        })]

        /// The server writes it a line at a time, and anyone may read it meanwhile.
        #[test]
        fn a_lock_file_is_ready_only_when_whole_and_then_reads_as_written(
            (pid, started, port, id) in any::<(u32, u64, u16, u64)>(),
            [data_dir, socket_dir] in ["[^\r\n]{0,30}", "[^\r\n]{0,30}"],
            cut in any::<Index>(),
        ) {
            let text = format!("{pid}\n{data_dir}\n{started}\n{port}\n{socket_dir}\n*\n  7 {id:9}\nready");
            let whole = LockFile::parse(&format!("{text}   \n")).unwrap();
            prop_assert_eq!((whole.pid, whole.unix_start_time, whole.port), (Pid(pid), started, port));
            prop_assert_eq!((whole.socket_dir, whole.interlock_id), (socket_dir.into(), Some(id)));
            prop_assert_eq!(whole.phase, Phase::Ready);
            let part = String::from_utf8_lossy(&text.as_bytes()[..cut.index(text.len())]);
            prop_assert!(LockFile::parse(&part).is_none_or(|it| it.phase == Phase::Starting));
        }

        #[test]
        fn only_a_text_that_starts_with_a_pid_is_a_lock_file(text in "((-?[0-9]{0,21}|ready|.{0,5})\r?\n){0,10}") {
            let pid = text.lines().next().and_then(|line| line.parse().ok()).map(Pid);
            prop_assert!(LockFile::parse(&text).is_none_or(|it| Some(it.pid) == pid));
        }
    }
}
