//! Whether a server may be started in a data directory.
//!
//! PostgreSQL's own test is a pid and a System V segment, which mean nothing in another namespace
//! or on another host. So it is started only where the kernel shows the directory to be unused.

use std::fs;
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use nix::sys::statfs::statfs;
use numasteer_linux::Context;
use numasteer_linux::steering::container::{self, FileId};
use numasteer_linux::steering::process::{self, Process};
use numasteer_model::Pid;
use serde::{Deserialize, Serialize};

use crate::discover::SERVER_NAMES;
use crate::lock_file::{self, LockFile, START_TOLERANCE, read_untrusted};
use crate::{Error, Result};

/// File systems that another machine may have mounted too, by their magic numbers.
const SHARED_FILE_SYSTEMS: [(u32, &str); 11] = [
    (0x6969, "NFS"),
    (0xFF53_4D42, "SMB"),
    (0xFE53_4D42, "SMB"),
    (0x00C3_6400, "CephFS"),
    (0x6573_5546, "FUSE"),
    (0x0102_1997, "9P"),
    (0x7461_636F, "OCFS2"),
    (0x0116_1970, "GFS2"),
    (0x0BD0_0BD0, "Lustre"),
    (0x4750_4653, "GPFS"),
    (0x6B41_4653, "AFS"),
];

/// How a server that we started signs its lock file. It stays true over a reboot.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Signature {
    pub pid: Pid,
    unix_start_time: u64,
}

impl Signature {
    pub fn of(process: Process) -> Self {
        Self { pid: process.pid, unix_start_time: process.unix_start_time() }
    }

    fn is_on(&self, lock: &LockFile) -> bool {
        self.pid == lock.pid
            && self.unix_start_time.abs_diff(lock.unix_start_time) <= START_TOLERANCE
    }
}

#[derive(Debug, Default)]
struct Evidence {
    /// A postmaster, a single-user server, or a backend that has outlived its postmaster.
    occupant: Option<Pid>,
    lock: Option<Lock>,
    /// Why an occupant on this machine might not have been seen.
    blind_spot: Option<String>,
    shared_file_system: Option<&'static str>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Lock {
    Ours,
    FromAnEarlierBoot,
    Unknown,
}

/// Fails unless no server can be using `data_dir`. `ours` is the last that we started there.
pub fn check(data_dir: &Path, ours: Option<Signature>) -> Result<()> {
    gather(data_dir, ours)?.objection(data_dir).map_or(Ok(()), |why| Err(Error::Refused(why)))
}

impl Evidence {
    fn objection(&self, data_dir: &Path) -> Option<String> {
        if let Some(pid) = self.occupant {
            return Some(format!("process {pid} is still using {}", data_dir.display()));
        }
        let doubt = match (self.lock?, self.shared_file_system) {
            (Lock::Ours, _) | (Lock::FromAnEarlierBoot, None) => return None,
            (_, Some(kind)) => format!("it is on {kind}, which another host may be using"),
            (Lock::Unknown, None) => self.blind_spot.clone()?,
        };
        Some(format!(
            "{} may belong to a live server: {doubt}. Remove it only if no server runs there",
            data_dir.join(lock_file::NAME).display()
        ))
    }
}

fn gather(data_dir: &Path, ours: Option<Signature>) -> Result<Evidence> {
    let file = match read_untrusted(&data_dir.join(lock_file::NAME)) {
        Err(Error::System(error)) if error.kind() == ErrorKind::NotFound => None,
        read => Some(read?),
    };
    let lock = file.as_ref().and_then(|(text, _)| LockFile::parse(text));
    let booted = Process { pid: Pid(0), start_ticks: 0 }.unix_start_time();
    let magic = statfs(data_dir).at(data_dir)?.filesystem_type().0 as u32;
    let mut evidence = Evidence {
        occupant: None,
        lock: file.map(|(_, about)| match ours.zip(lock.as_ref()) {
            Some((ours, lock)) if ours.is_on(lock) => Lock::Ours,
            _ if about.ctime().unsigned_abs() + START_TOLERANCE < booted => Lock::FromAnEarlierBoot,
            _ => Lock::Unknown,
        }),
        blind_spot: container::blind_spot().map(String::from),
        shared_file_system: (SHARED_FILE_SYSTEMS.iter())
            .find_map(|&(number, name)| (number == magic).then_some(name)),
    };
    let (dir, owner) = (FileId::of(data_dir)?, fs::metadata(data_dir).at(data_dir)?.uid());
    for pid in process::all()? {
        let (Ok(names), Ok(stat)) = (container::names(pid), process::stat(pid)) else { continue };
        let is_server = SERVER_NAMES.contains(&&*names.command);
        let naming_it = lock.as_ref().filter(|lock| lock.pid == names.own_pid);
        // A shell or a backup that merely stands in the directory is no server.
        if stat.zombie || !(is_server || naming_it.is_some()) {
            continue;
        }
        match FileId::of(process::path(pid, "cwd")) {
            Ok(cwd) if cwd == dir => evidence.occupant = Some(pid),
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            _ if process::owner(pid).is_ok_and(|user| user.as_raw() != owner) => {}
            // Through an overlay, the same directory has another device and inode.
            _ if is_server && naming_it.is_some_and(|lock| lock.has_start_of(stat.process)) => {
                evidence.occupant = Some(pid)
            }
            Err(_) => evidence.blind_spot = Some(format!("process {pid} cannot be inspected")),
            Ok(_) => {}
        }
        if evidence.occupant.is_some() {
            break;
        }
    }
    Ok(evidence)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn is_vacant(lock: Option<Lock>, blind: bool, shared: bool) -> bool {
        let evidence = Evidence {
            occupant: None,
            lock,
            blind_spot: blind.then(|| "hidepid".into()),
            shared_file_system: shared.then_some("NFS"),
        };
        evidence.objection("/data".as_ref()).is_none()
    }

    #[test]
    fn a_lock_file_is_live_unless_it_is_shown_to_be_stale() {
        assert!(is_vacant(Some(Lock::Unknown), false, false));
        assert!(!is_vacant(Some(Lock::Unknown), true, false));
        assert!(!is_vacant(Some(Lock::Unknown), false, true));
        assert!(is_vacant(Some(Lock::FromAnEarlierBoot), true, false));
        assert!(!is_vacant(Some(Lock::FromAnEarlierBoot), false, true));
    }

    #[test]
    fn our_own_dead_server_is_restarted_anywhere() {
        assert!(is_vacant(Some(Lock::Ours), true, true) && is_vacant(None, true, true));
    }

    #[test]
    fn a_process_in_the_directory_counts_whatever_the_lock_file_says() {
        for lock in [None, Some(Lock::Ours), Some(Lock::FromAnEarlierBoot)] {
            let evidence = Evidence { occupant: Some(Pid(7)), lock, ..Evidence::default() };
            assert!(evidence.objection("/data".as_ref()).unwrap().contains("process 7"));
        }
    }
}
