//! The store from one write to the next: when it is opened, and what a full disk or damage does.

use std::io;
use std::path::{Path, PathBuf};

use nix::sys::statvfs::statvfs;
use nix::unistd::Gid;
use numasteer_model::Bytes;
use numasteer_model::history::Batch;

use crate::files::{Files, Stamps};
use crate::{Error, Result, Writer};

/// PostgreSQL may be on the same disk. A small one keeps a twentieth.
const LEFT_FREE: Bytes = Bytes::mib(64);

/// Opening costs more than a write, so it stays open for as long as nothing else touches its files.
pub struct Store {
    state_dir: PathBuf,
    /// With the files as the last write left them.
    open: Option<(Writer, Stamps)>,
}

impl Store {
    pub fn new(state_dir: &Path) -> Self {
        Self { state_dir: state_dir.into(), open: None }
    }

    /// A damaged store is set aside, and what can be read of it goes into a new one; the damage is
    /// then returned as news.
    pub fn write(&mut self, readers: Option<Gid>, batch: &Batch) -> Result<Option<Error>> {
        let files = Files::current(&self.state_dir);
        // This comes first, since a deleted file keeps its space for as long as it is open.
        let open = self.open.take().filter(|(_, left)| *left == files.stamps());
        let disk = statvfs(&self.state_dir).map_err(io::Error::from)?;
        let [free, whole] =
            [disk.blocks_available(), disk.blocks()].map(|it| Bytes(it * disk.fragment_size()));
        let left_free = LEFT_FREE.min(Bytes(whole.0 / 20));
        // One that is over its size gives space back.
        if free < left_free && files.size() <= batch.policy.size {
            return Err(Error::DiskFull(left_free));
        }
        let writer = open.map_or_else(|| Writer::open(&self.state_dir), |(writer, _)| Ok(writer));
        let write = |mut writer: Writer| -> Result<Writer> {
            files.share_with(readers)?;
            writer.write(batch).map(|()| writer)
        };
        let (writer, damage) = match writer.and_then(write) {
            Err(damage @ Error::Damaged(_)) => {
                let has_room = free > files.size() + files.size() + left_free;
                files.rename(&files.damaged())?;
                let writer = Writer::open(&self.state_dir)?;
                if has_room {
                    writer.salvage();
                }
                (write(writer)?, Some(damage))
            }
            outcome => (outcome?, None),
        };
        self.open = Some((writer, files.stamps()));
        Ok(damage)
    }
}
