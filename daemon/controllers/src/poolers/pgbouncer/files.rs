//! The poolers' directory. It is ours, so the database user can plant no link in it.

use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};

use nix::fcntl::{FallocateFlags, fallocate};
use numasteer_linux::Context;
use numasteer_postgres::Result;
use numasteer_postgres::account::Account;

pub const HBA: &str = "hba.conf";
pub const USERS: &str = "users.txt";
pub const ORDERS: &str = "orders.json";
pub const REPORT: &str = "report.json";
pub const KEEPER_LOCK: &str = "keeper.lock";
pub const KEEPER_LOG: &str = "keeper.log";
const DRAFT: &str = ".draft";
/// Kept beyond the end of each file, so that it can grow while the disk is full.
const SPARE_BYTES: usize = 32 * 1024;

#[derive(Clone, Copy)]
pub enum Readers<'a> {
    Everyone,
    Us,
    Only(&'a Account),
}

pub fn dir(state_dir: &Path) -> PathBuf {
    let dir = state_dir.join("poolers");
    std::path::absolute(&dir).unwrap_or(dir)
}

pub fn create(dir: &Path) -> Result<()> {
    if !dir.is_dir() {
        fs::create_dir_all(dir).at(dir)?;
        fs::set_permissions(dir, Permissions::from_mode(0o755)).at(dir)?;
    }
    Ok(())
}

/// Removes our files, and the directory unless somebody has put another there.
pub fn remove(dir: &Path) -> Result<()> {
    let entries = match fs::read_dir(dir) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
        entries => entries.at(dir)?,
    };
    for entry in entries {
        let entry = entry.at(dir)?;
        let (path, name) = (entry.path(), entry.file_name().to_string_lossy().into_owned());
        if is_numbered(&name, "socket", "") {
            fs::remove_dir_all(&path).at(&path)?;
        } else if is_ours(name.strip_suffix(DRAFT).unwrap_or(&name)) {
            fs::remove_file(&path).at(&path)?;
        }
    }
    match fs::remove_dir(dir) {
        Err(error) if error.kind() == ErrorKind::DirectoryNotEmpty => Ok(()),
        removed => Ok(removed.at(dir)?),
    }
}

fn is_ours(name: &str) -> bool {
    [HBA, USERS, ORDERS, REPORT, KEEPER_LOCK, KEEPER_LOG, "draft"].contains(&name)
        || [("node", ".ini"), ("node", ".log"), ("loaded-at-", ".conf")]
            .into_iter()
            .any(|(start, end)| is_numbered(name, start, end))
}

fn is_numbered(name: &str, start: &str, end: &str) -> bool {
    let number = name.strip_prefix(start).and_then(|rest| rest.strip_suffix(end));
    number.is_some_and(|it| it.split('_').all(|part| part.parse::<u64>().is_ok()))
}

/// Replaces the file whole, or on a full disk overwrites it in the room that it has.
pub fn write(path: &Path, text: &[u8], readers: Readers) -> Result<()> {
    let (mode, owner) = match readers {
        Readers::Everyone => (0o644, None),
        Readers::Us => (0o600, None),
        Readers::Only(account) => (0o400, Some(account.uid.as_raw())),
    };
    let has_owner = fs::metadata(path).is_ok_and(|it| owner.is_none_or(|owner| owner == it.uid()));
    if has_owner && holds(path, text) {
        return Ok(());
    }
    let mut draft = path.as_os_str().to_owned();
    draft.push(DRAFT);
    let _ = fs::remove_file(&draft);
    let replace = || {
        let mut file = File::options().write(true).create_new(true).mode(0o600).open(&draft)?;
        file.write_all(text)?;
        let spared = reserve(&file, text.len() + SPARE_BYTES);
        // The old file has its spare room still.
        if has_owner && spared.is_err_and(|error| is_full(&error)) {
            return Err(ErrorKind::StorageFull.into());
        }
        file.set_permissions(Permissions::from_mode(mode))?;
        fchown(&file, owner, None)?;
        fs::rename(&draft, path)
    };
    let replaced = replace().inspect_err(|_| drop(fs::remove_file(&draft)));
    Ok(match replaced {
        Err(error) if has_owner && is_full(&error) => overwrite(path, text, mode),
        outcome => outcome,
    }
    .at(path)?)
}

pub fn holds(path: &Path, text: &[u8]) -> bool {
    fs::read(path).is_ok_and(|old| old.trim_ascii_end() == text.trim_ascii_end())
}

fn is_full(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded)
}

fn reserve(file: &File, bytes: usize) -> io::Result<()> {
    Ok(fallocate(file, FallocateFlags::FALLOC_FL_KEEP_SIZE, 0, bytes as i64)?)
}

/// Blank lines make up the old length, since cutting the file would give its room away.
fn overwrite(path: &Path, text: &[u8], mode: u32) -> io::Result<()> {
    let open = || File::options().write(true).open(path);
    let mut file = open().or_else(|_| {
        fs::set_permissions(path, Permissions::from_mode(0o600))?;
        let file = open();
        fs::set_permissions(path, Permissions::from_mode(mode))?;
        file
    })?;
    let length = file.metadata()?.len() as usize;
    // Half a file must not be written. XFS refuses this when full even if the room is there.
    if text.len() as u64 > file.metadata()?.blocks() * 512 {
        reserve(&file, text.len())?;
    }
    let mut padded = text.to_vec();
    padded.resize(length.max(text.len()), b'\n');
    file.write_all(&padded)
}
