//! The poolers' directory. It is ours, so the database user can plant no link in it.

use std::fs::{self, File, Permissions};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};

use numasteer_linux::Context;

use crate::Result;
use crate::account::Account;

pub const HBA: &str = "hba.conf";
pub const USERS: &str = "users.txt";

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

pub fn remove(dir: &Path) -> Result<()> {
    match fs::remove_dir_all(dir) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        removed => Ok(removed.at(dir)?),
    }
}

/// Replaces the file whole. One that is right already is left alone, so a full disk is no harm.
pub fn write(path: &Path, text: &str, readers: Readers) -> Result<()> {
    let (mode, owner) = match readers {
        Readers::Everyone => (0o644, None),
        Readers::Us => (0o600, None),
        Readers::Only(account) => (0o400, Some(account.uid.as_raw())),
    };
    let looks_right = |about: fs::Metadata| {
        about.len() == text.len() as u64 && owner.is_none_or(|owner| owner == about.uid())
    };
    if fs::metadata(path).is_ok_and(looks_right)
        && fs::read(path).is_ok_and(|old| old == text.as_bytes())
    {
        return Ok(());
    }
    let draft = path.with_file_name("draft");
    let _ = fs::remove_file(&draft);
    let replace = || {
        let mut file = File::options().write(true).create_new(true).mode(0o600).open(&draft)?;
        file.write_all(text.as_bytes())?;
        file.set_permissions(Permissions::from_mode(mode))?;
        fchown(&file, owner, None)?;
        fs::rename(&draft, path)
    };
    Ok(replace().at(path)?)
}
