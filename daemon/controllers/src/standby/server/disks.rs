//! The disk that a copy is on, and who else needs it.

use std::path::{Path, PathBuf};

use nix::sys::statvfs::statvfs;
use numasteer_linux::Context;
use numasteer_model::Bytes;
use numasteer_model::standby::room::{self, Sharer};
use numasteer_postgres::Result;

/// Directories that draw on the same space as the copy. Each is asked, since it may have a quota.
pub struct Disks(Vec<(PathBuf, Sharer)>);

impl Disks {
    pub fn of(copy: &Path, primary: &Path, state_dir: &Path) -> Result<Self> {
        const MOUNTS: &str = "/proc/self/mountinfo";
        let mounts = std::fs::read(MOUNTS).at(MOUNTS)?;
        let space = |dir: &Path| room::space_of(&String::from_utf8_lossy(&mounts), dir);
        let real = |dir: &Path| dir.ancestors().find_map(|dir| dir.canonicalize().ok());
        let ours = real(copy).and_then(|dir| space(&dir));
        let users = [
            (primary, Sharer::Primary),
            (&primary.join("pg_wal"), Sharer::Primary),
            (state_dir, Sharer::StateDir),
            (copy, Sharer::Nobody),
        ];
        let users = users.into_iter().filter_map(|(dir, sharer)| Some((real(dir)?, sharer)));
        Ok(Self(users.filter(|(dir, _)| space(dir) == ours).collect()))
    }

    /// Why the copy may not grow by `more`.
    pub fn shortage(&self, more: Bytes, max_wal_size: Bytes) -> Option<String> {
        self.0.iter().find_map(|(dir, sharer)| {
            let shortage = room::disk_shortage(free(dir)?, more, *sharer, max_wal_size)?;
            Some(format!("not enough space: {} {shortage}", dir.display()))
        })
    }
}

pub(super) fn free(dir: &Path) -> Option<Bytes> {
    let about = statvfs(dir).ok()?;
    Some(Bytes(about.blocks_available().saturating_mul(about.fragment_size())))
}
