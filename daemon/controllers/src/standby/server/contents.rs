//! The files of a copy: showing that each is ours, and removing those and no others.

use std::collections::BTreeSet;
use std::fs::{self, File, Metadata};
use std::io::{BufRead, BufReader, ErrorKind, Read};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use nix::fcntl::OFlag;
use numasteer_linux::Context;
use numasteer_model::standby::files::{is_server_dir, is_server_file};
use numasteer_postgres::{Error, Result};

use super::record::{CONTROL, SIGNAL};

pub const LABEL: &str = "backup_label";
pub const MANIFEST: &str = "backup_manifest";
/// No server starts without it, so it is the first to go.
pub const VERSION: &str = "PG_VERSION";

pub struct Entry {
    /// Relative to the data directory.
    pub path: PathBuf,
    pub about: Metadata,
}

/// How far pg_basebackup got.
#[derive(Clone, Copy, PartialEq)]
pub enum Progress<'a> {
    /// It has not written its label, so at most some WAL.
    Unlabelled,
    /// Its files are not listed anywhere, but this directory has their originals.
    Partial(&'a Path),
    Complete,
}

/// Everything under `dir`, each directory before what is in it. Links are not followed.
pub fn list(dir: &Path) -> Result<Vec<Entry>> {
    let (mut entries, mut unread) = (Vec::new(), vec![PathBuf::new()]);
    while let Some(parent) = unread.pop() {
        let children = match fs::read_dir(dir.join(&parent)) {
            Err(why) if why.kind() == ErrorKind::NotFound => continue,
            children => children.at(dir.join(&parent))?,
        };
        for child in children {
            let child = child.at(dir.join(&parent))?;
            let about = match child.metadata() {
                Err(why) if why.kind() == ErrorKind::NotFound => continue,
                about => about.at(child.path())?,
            };
            let path = parent.join(child.file_name());
            unread.extend(about.is_dir().then(|| path.clone()));
            entries.push(Entry { path, about });
        }
    }
    Ok(entries)
}

/// Opens a file that the database's user could have swapped for a pipe.
pub fn open(path: &Path) -> Result<File> {
    let flags = OFlag::O_NONBLOCK | OFlag::O_NOCTTY;
    Ok(File::options().read(true).custom_flags(flags.bits()).open(path).at(path)?)
}

/// Everything in `dir`, unless there is something that neither pg_basebackup nor the server made.
pub fn all_ours(dir: &Path, progress: Progress<'_>) -> Result<Vec<Entry>> {
    let (entries, device) = (list(dir)?, fs::metadata(dir).at(dir)?.dev());
    let copied = if progress == Progress::Complete { copied_files(dir) } else { BTreeSet::new() };
    let finished = fs::metadata(dir.join(MANIFEST)).and_then(|it| it.modified()).ok();
    let is_ours = |Entry { path, about }: &Entry| {
        let Some(name) = path.to_str() else { return false };
        let is_old = |at: std::io::Result<_>| at.is_ok_and(|at| Some(at) <= finished);
        // A second link means that another cluster uses the file, as after `pg_upgrade --link`.
        let is_plain = about.is_dir() || about.is_file() && about.nlink() == 1;
        let is_servers = if about.is_dir() { is_server_dir(name) } else { is_server_file(name) };
        is_plain
            && about.dev() == device
            && match progress {
                Progress::Unlabelled if name == LABEL => about.len() == 0,
                Progress::Unlabelled => is_servers && path.starts_with("pg_wal"),
                _ if is_servers => true,
                Progress::Partial(original) if about.is_dir() => original.join(path).is_dir(),
                Progress::Partial(original) => is_start_of(&dir.join(path), &original.join(path)),
                Progress::Complete if about.is_dir() => is_old(about.created()),
                Progress::Complete => {
                    copied.contains(name) && is_old(about.created()) && is_old(about.modified())
                }
            }
    };
    match entries.iter().find(|entry| !is_ours(entry)) {
        None => Ok(entries),
        Some(other) => Err(Error::Refused(format!(
            "numasteer did not make {}, or it has been changed or linked since",
            other.path.display()
        ))),
    }
}

/// What shows the copy to be ours goes last, so that a removal that breaks off can be finished.
pub fn remove(dir: &Path, mut entries: Vec<Entry>) -> Result<()> {
    let proof = [LABEL, MANIFEST, "postmaster.opts", SIGNAL, CONTROL, "global"];
    entries.reverse();
    entries.sort_by_key(|entry| {
        let is = |name: &str| entry.path == Path::new(name);
        (!is(VERSION), proof.into_iter().position(is))
    });
    entries.iter().try_for_each(|Entry { path, about }| {
        let path = dir.join(path);
        Ok(if about.is_dir() { fs::remove_dir(&path) } else { fs::remove_file(&path) }.at(&path)?)
    })
}

/// The manifest's files that are not the server's own, such as logs and certificates. It has a line
/// for each. A name that JSON escapes is not found, which only keeps the copy.
fn copied_files(dir: &Path) -> BTreeSet<String> {
    let lines = open(&dir.join(MANIFEST)).into_iter().flat_map(|it| BufReader::new(it).lines());
    let path_in = |line: String| {
        let path = line.strip_prefix("{ \"Path\": \"")?.split_once("\", \"Size\": ")?.0;
        (!is_server_file(path)).then(|| path.to_owned())
    };
    lines.map_while(std::io::Result::ok).filter_map(path_in).collect()
}

fn is_start_of(part: &Path, whole: &Path) -> bool {
    let (Ok(mut part), Ok(mut whole)) = (open(part), open(whole)) else { return false };
    let (mut ours, mut theirs) = (vec![0; 1 << 16], vec![0; 1 << 16]);
    loop {
        match part.read(&mut ours) {
            Ok(0) => return true,
            Ok(n) if whole.read_exact(&mut theirs[..n]).is_ok() && ours[..n] == theirs[..n] => {}
            _ => return false,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn dir_with(files: &[(&str, &str)]) -> tempfile::TempDir {
        let dir = tempfile::tempdir().unwrap();
        for (name, text) in files {
            let path = dir.path().join(name);
            fs::create_dir_all(path.parent().unwrap())
                .and_then(|()| fs::write(&path, text))
                .unwrap();
        }
        dir
    }

    #[test]
    fn a_copy_that_broke_off_is_ours_only_while_it_has_nothing_but_the_primarys_files() {
        let primary = dir_with(&[("log/today", "one two"), ("notes", "old")]);
        let is_ours =
            |files: &[(&str, &str)], progress| all_ours(dir_with(files).path(), progress).is_ok();
        let partial = Progress::Partial(primary.path());
        assert!(is_ours(&[("base/1/1259", "x"), ("log/today", "one")], partial));
        assert!(!is_ours(&[("notes", "new")], partial) && !is_ours(&[("dump.sql", "")], partial));
        assert!(is_ours(&[(LABEL, "")], Progress::Unlabelled));
        assert!(!is_ours(&[("base/1/1259", "x")], Progress::Unlabelled));
    }

    #[test]
    fn a_file_that_appears_during_the_removal_stays() {
        let dir = dir_with(&[(VERSION, "15"), ("base/1/1259", "x")]);
        let entries = all_ours(dir.path(), Progress::Complete).unwrap();
        fs::write(dir.path().join("base/dump.sql"), "late").unwrap();
        assert!(remove(dir.path(), entries).is_err());
        assert!(dir.path().join("base/dump.sql").exists() && !dir.path().join(VERSION).exists());
    }
}
