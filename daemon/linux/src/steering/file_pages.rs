//! Finding and moving the pages of a server's files that are in the page cache.
//!
//! A file is mapped but never read: only pages that are cached already are looked at.

use std::fs::File;
use std::ops::Range;
use std::path::{Component, Path};

use nix::fcntl::{OFlag, openat};
use nix::sys::stat::Mode;
use numasteer_model::{NodeId, Pid};

use super::maps::base_page_size;
use super::mempolicy::{self, Moved, OURSELVES, Sharing, nodes_of};
use super::process;
use super::window::Window;
use crate::{Context, Error, Result};

/// A run of one file's pages. Keep it for one batch at most: it holds a dropped table's space.
pub struct FileSlice {
    window: Window,
    pages: Range<u64>,
}

impl FileSlice {
    /// `path` is inside the postmaster's data directory, and may lead through no link: the database
    /// user could point one anywhere. `None` if the file ends before these pages.
    pub fn open(postmaster: Pid, path: &Path, pages: Range<u64>) -> Result<Option<Self>> {
        let file = open_beneath(&process::path(postmaster, "cwd"), path)?;
        let (about, page_size) = (file.metadata().at(path)?, base_page_size().0);
        if !about.is_file() {
            return Err(Error::invalid(path.display(), "not a plain file"));
        }
        let pages = pages.start..pages.end.min(about.len() / page_size);
        if pages.is_empty() {
            return Ok(None);
        }
        let window = Window::map(&file, pages.clone(), page_size)?;
        window.forbid_read_ahead()?;
        window.populate_resident()?;
        Ok(Some(Self { window, pages }))
    }

    /// The cached pages that are on another node than `home`.
    pub fn astray(&self, home: NodeId) -> Result<Vec<u64>> {
        let addresses: Vec<u64> = self.pages.clone().map(|it| self.window.address_of(it)).collect();
        let placed = self.pages.clone().zip(nodes_of(OURSELVES, &addresses)?);
        Ok(placed.filter(|(_, on)| on.is_some_and(|on| on != home)).map(|(page, _)| page).collect())
    }

    pub fn migrate(&self, moves: &[(u64, NodeId)]) -> Result<Moved> {
        let by_address: Vec<_> =
            moves.iter().map(|&(page, node)| (self.window.address_of(page), node)).collect();
        mempolicy::migrate(OURSELVES, &by_address, Sharing::Exclusive)
    }
}

/// `openat2` can do this, but old kernels lack it and the unit's `RestrictSUIDSGID` forbids it.
fn open_beneath(dir: &Path, path: &Path) -> Result<File> {
    let flags = OFlag::O_NOFOLLOW | OFlag::O_CLOEXEC | OFlag::O_NONBLOCK | OFlag::O_NOCTTY;
    path.components().try_fold(File::open(dir).at(dir)?, |parent, part| match part {
        Component::Normal(name) => {
            openat(parent, name, flags, Mode::empty()).map(File::from).at(path)
        }
        _ => Err(Error::invalid(path.display(), "not inside the data directory")),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A stand-in for the postmaster, in a directory with a file of four pages and a link to it.
    #[test]
    fn only_plain_files_inside_the_data_directory_are_looked_at() {
        let dir = tempfile::tempdir().unwrap();
        std::fs::write(dir.path().join("table"), vec![1; 4 * base_page_size().0 as usize]).unwrap();
        std::os::unix::fs::symlink("table", dir.path().join("link")).unwrap();
        let mut server =
            std::process::Command::new("sleep").arg("60").current_dir(&dir).spawn().unwrap();
        let open = |path: &str, pages| FileSlice::open(Pid(server.id()), path.as_ref(), pages);
        let elsewhere = open("table", 1..9).unwrap().unwrap().astray(NodeId(1023)).unwrap();
        let past_the_end = open("table", 4..9).unwrap().is_none();
        let refused = ["link", "../table", "."].map(|path| open(path, 0..1).is_err());
        server.kill().and_then(|()| server.wait()).unwrap();
        assert_eq!((elsewhere, past_the_end, refused), (vec![1, 2, 3], true, [true; 3]));
    }
}
