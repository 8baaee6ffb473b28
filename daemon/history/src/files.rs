//! The store's files, and who may read them.

use std::fs::{self, DirBuilder, File, Permissions};
use std::io::{self, ErrorKind, Read};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt, lchown};
use std::path::{Path, PathBuf};
use std::time::Duration;

use nix::unistd::Gid;
use numasteer_model::Bytes;

pub const LOG: &str = "-wal";
const LOG_BEGINS: [u8; 3] = [0x37, 0x7f, 0x06];
const SUFFIXES: [&str; 3] = ["", LOG, "-shm"];

/// A database with its log and the log's index.
pub struct Files(PathBuf);

/// Differs once any of the files is written, replaced or removed.
#[derive(PartialEq)]
pub struct Stamps([Option<(u64, u64, i64, i64)>; 3]);

impl Files {
    pub fn current(state_dir: &Path) -> Self {
        Self(state_dir.join("history/history.db"))
    }

    /// Where one that was found damaged is set aside.
    pub fn damaged(&self) -> Self {
        Self(self.0.with_file_name("damaged.db"))
    }

    pub fn dir(&self) -> &Path {
        self.0.parent().unwrap_or(&self.0)
    }

    pub fn path(&self, suffix: &str) -> PathBuf {
        let mut path = self.0.clone().into_os_string();
        path.push(suffix);
        path.into()
    }

    pub fn size_of(&self, suffix: &str) -> Bytes {
        Bytes(fs::metadata(self.path(suffix)).map_or(0, |file| file.len()))
    }

    pub fn size(&self) -> Bytes {
        SUFFIXES.into_iter().map(|suffix| self.size_of(suffix)).sum()
    }

    /// An empty one counts, and one that does not begin as SQLite's do does not.
    pub fn has_log(&self) -> bool {
        let mut start = [0; LOG_BEGINS.len()];
        match File::open(self.path(LOG)).and_then(|mut log| log.read_exact(&mut start)) {
            Ok(()) => start == LOG_BEGINS,
            Err(why) => why.kind() != ErrorKind::NotFound,
        }
    }

    pub fn stamps(&self) -> Stamps {
        let stamp = |it: fs::Metadata| (it.ino(), it.size(), it.ctime(), it.ctime_nsec());
        Stamps(SUFFIXES.map(|suffix| fs::metadata(self.path(suffix)).ok().map(stamp)))
    }

    pub fn age(&self) -> Option<Duration> {
        fs::metadata(&self.0).and_then(|file| file.modified()).ok()?.elapsed().ok()
    }

    /// SQLite gives the other files the database's mode.
    pub fn create(&self) -> io::Result<()> {
        let made = DirBuilder::new().mode(0o700).create(self.dir());
        unless(ErrorKind::AlreadyExists, made)?;
        let made = File::options().write(true).create_new(true).mode(0o600).open(&self.0);
        unless(ErrorKind::AlreadyExists, made.map(drop))
    }

    /// As with the socket, a group that cannot be given them means that there are no readers.
    pub fn share_with(&self, readers: Option<Gid>) -> io::Result<()> {
        let files = SUFFIXES.map(|suffix| (self.path(suffix), 0o640));
        for (path, shared) in files.into_iter().chain([(self.dir().into(), 0o750)]) {
            let Ok(now) = fs::metadata(&path) else { continue };
            let has_group = |gid: u32| now.gid() == gid || lchown(&path, None, Some(gid)).is_ok();
            let is_shared = readers.map(Gid::as_raw).is_some_and(has_group);
            let mode = if is_shared { shared } else { shared & 0o700 };
            if now.mode() & 0o777 != mode {
                fs::set_permissions(&path, Permissions::from_mode(mode))?;
            }
        }
        Ok(())
    }

    /// The log goes first, or a crash in between would leave it to the next database.
    pub fn rename(&self, to: &Self) -> io::Result<()> {
        to.remove()?;
        let rename = |suffix| fs::rename(self.path(suffix), to.path(suffix));
        SUFFIXES.into_iter().rev().try_for_each(|it| unless(ErrorKind::NotFound, rename(it)))
    }

    pub fn remove(&self) -> io::Result<()> {
        let remove = |suffix| unless(ErrorKind::NotFound, fs::remove_file(self.path(suffix)));
        SUFFIXES.into_iter().rev().try_for_each(remove)
    }
}

/// What `history.size` bounds.
pub fn size_on_disk(state_dir: &Path) -> Bytes {
    let files = Files::current(state_dir);
    files.size() + files.damaged().size()
}

fn unless(harmless: ErrorKind, outcome: io::Result<()>) -> io::Result<()> {
    outcome.or_else(|error| if error.kind() == harmless { Ok(()) } else { Err(error) })
}
