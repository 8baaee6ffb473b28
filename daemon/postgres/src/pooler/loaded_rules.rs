//! The pg_hba.conf that the server is going by, which need not be the one on disk.
//!
//! The server reads the file only at a reload, keeps its old rules if the new have errors, and
//! has no view of the rules in force. So a copy is kept, named after the reload that read it.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use numasteer_linux::Context;
use postgres::Client;

use super::facts::Stamp;
use super::files::{self, Readers};
use crate::Result;

const COPY_PREFIX: &str = "loaded-at-";

pub enum LoadedRules {
    Known(String),
    /// Why there is no telling.
    Unknown(String),
}

/// `before` is the text that was in force at the previous look, if that was moments ago.
pub fn read(
    session: &mut Client,
    stamp: &Stamp,
    dir: &Path,
    before: Option<&str>,
) -> Result<LoadedRules> {
    if let Ok(text) = fs::read_to_string(copy_path(dir, stamp)) {
        return Ok(LoadedRules::Known(text));
    }
    // A line with an error and a type, such as hostssl with TLS off, is only a warning.
    let query = "SELECT pg_read_binary_file(current_setting('hba_file')), count(*) > 0,
                        min(line_number)
                   FROM pg_hba_file_rules WHERE error IS NOT NULL AND type IS NULL";
    let row = session.query_one(query, &[])?;
    let (bytes, broken, line): (Vec<u8>, bool, Option<i32>) =
        (row.try_get(0)?, row.try_get(1)?, row.try_get(2)?);

    // The change time, since a file that is moved into place keeps its modification time.
    let about = fs::metadata(&stamp.hba_file).at(&stamp.hba_file)?;
    let file = stamp.hba_file.display();
    if about.ctime() * 1_000_000 + about.ctime_nsec() / 1000 > stamp.loaded_at {
        let why = format!("{file} has changed since the server read it; reload the server");
        return Ok(LoadedRules::Unknown(why));
    }
    Ok(match before {
        _ if !broken => LoadedRules::Known(String::from_utf8_lossy(&bytes).into_owned()),
        Some(text) => LoadedRules::Known(text.into()),
        None => {
            let place = line.map(|line| format!(" line {line}")).unwrap_or_default();
            LoadedRules::Unknown(format!("{file}{place} has an error; see pg_hba_file_rules"))
        }
    })
}

/// Keeps the copy for this reload, and drops the earlier ones.
pub fn keep(dir: &Path, stamp: &Stamp, text: &str) -> Result<()> {
    let copy = copy_path(dir, stamp);
    files::write(&copy, text, Readers::Us)?;
    for entry in fs::read_dir(dir).at(dir)?.flatten() {
        if entry.file_name().to_string_lossy().starts_with(COPY_PREFIX) && entry.path() != copy {
            fs::remove_file(entry.path()).at(entry.path())?;
        }
    }
    Ok(())
}

fn copy_path(dir: &Path, stamp: &Stamp) -> PathBuf {
    dir.join(format!("{COPY_PREFIX}{}.conf", stamp.loaded_at))
}
