//! Writing a result or a page to a file that the user named.

use std::fs::{self, File, Permissions};
use std::io::{Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Context, Result, bail};

use crate::failure::BadInput;

/// A new file gets `mode`. An old one keeps its own, and stays whole if the write fails.
pub fn save(path: &Path, content: &[u8], mode: u32) -> Result<()> {
    replace(path, content, mode).with_context(|| path.display().to_string())
}

/// A file that is not called a page is replaced only if it is one, or is empty.
pub fn save_page(path: &Path, page: &str, mode: u32) -> Result<()> {
    let is_called_a_page = path.extension().is_some_and(|it| it == "html" || it == "htm");
    if !is_called_a_page && holds_other_than(path, "<!doctype html>") {
        bail!(BadInput(format!("{} exists and is not a page; name another file", path.display())));
    }
    save(path, page.as_bytes(), mode)
}

/// Returns true for a file with something in it that lacks `mark` near its start.
pub fn holds_other_than(path: &Path, mark: &str) -> bool {
    let mut head = Vec::new();
    fs::metadata(path).is_ok_and(|it| it.is_file() && it.len() > 0)
        && (File::open(path).and_then(|file| file.take(1024).read_to_end(&mut head)).is_err()
            || !String::from_utf8_lossy(&head).contains(mark))
}

pub fn directory_of(path: &Path) -> &Path {
    path.parent().filter(|dir| !dir.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

fn replace(path: &Path, content: &[u8], mode: u32) -> Result<()> {
    let existing = fs::symlink_metadata(path).ok();
    if existing.as_ref().is_some_and(|it| it.is_dir()) {
        bail!(BadInput("it is a directory; give the name of a file".into()));
    } else if existing.as_ref().is_some_and(|it| !it.is_file()) {
        return Ok(fs::write(path, content)?);
    }
    let mut builder = tempfile::Builder::new();
    let mut draft =
        builder.permissions(Permissions::from_mode(mode)).tempfile_in(directory_of(path))?;
    if let Some(existing) = existing {
        draft.as_file().set_permissions(existing.permissions())?;
    }
    draft.write_all(content)?;
    draft.as_file().sync_all()?;
    Ok(draft.persist(path).map(drop)?)
}
