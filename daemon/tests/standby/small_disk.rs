//! A tmpfs that only this thread and its children see.

use std::path::{Path, PathBuf};
use std::process::Command;

use nix::sched::{CloneFlags, unshare};
use numasteer_testkit::run;

pub struct SmallDisk(PathBuf);

impl SmallDisk {
    pub fn over(dir: &Path, megabytes: u64) -> Self {
        unshare(CloneFlags::CLONE_NEWNS).unwrap();
        run(Command::new("mount").args(["--make-rprivate", "/"]));
        let options = format!("size={megabytes}M,mode=755");
        run(Command::new("mount").args(["-t", "tmpfs", "-o", &options, "small"]).arg(dir));
        Self(dir.into())
    }
}

impl Drop for SmallDisk {
    fn drop(&mut self) {
        let _ = Command::new("umount").arg("--lazy").arg(&self.0).status();
        let _ = std::fs::remove_dir(&self.0);
    }
}

pub fn free_megabytes(dir: &Path) -> u64 {
    let about = nix::sys::statvfs::statvfs(dir).unwrap();
    (about.blocks_available() * about.fragment_size()) >> 20
}

/// Writes a file that leaves the disk this much.
pub fn fill(file: &Path, megabytes_left: u64) {
    let size = free_megabytes(file.parent().unwrap()).saturating_sub(megabytes_left).max(1);
    run(Command::new("fallocate").arg(format!("--length={size}M")).arg(file));
}
