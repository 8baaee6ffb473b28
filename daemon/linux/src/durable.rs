//! Versioned JSON files that are whole after any crash.

use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, UNIX_EPOCH};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::steering::container::is_same_file;
use crate::{Context, Error, Result};

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    version: u32,
    #[serde(flatten)]
    content: T,
}

/// Replaces `path` atomically, and returns once the new content is on disk.
pub fn write(path: &Path, content: &[u8]) -> Result<()> {
    replace(path, content, File::sync_all)?;
    sync_parent(path)
}

fn replace(path: &Path, content: &[u8], sync: fn(&File) -> std::io::Result<()>) -> Result<()> {
    // Only a crash of ours leaves a file of this name; `FILE.new` could be the operator's.
    let mut draft = path.as_os_str().to_owned();
    draft.push(".numasteer-draft");
    let _ = fs::remove_file(&draft);
    let written = File::options()
        .write(true)
        .create_new(true)
        .mode(0o644)
        .open(&draft)
        .and_then(|mut file| file.write_all(content).and_then(|()| sync(&file)))
        .and_then(|()| fs::rename(&draft, path));
    if written.is_err() {
        let _ = fs::remove_file(&draft);
    }
    written.at(path)
}

/// Removes `path` for good; one that is already gone is no error.
pub fn remove(path: &Path) -> Result<()> {
    match fs::remove_file(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        removed => removed.at(path).and_then(|()| sync_parent(path)),
    }
}

/// Gives an unreadable file a second name, `FILE.SUFFIX`, with a number added if an earlier one has
/// that. A link takes no room on a full disk.
pub fn keep_aside(path: &Path, suffix: &str) -> Result<PathBuf> {
    let mut number = 1;
    loop {
        let mut aside = path.as_os_str().to_owned();
        aside.push(if number == 1 { format!(".{suffix}") } else { format!(".{suffix}-{number}") });
        match fs::hard_link(path, &aside) {
            Err(error) if error.kind() != ErrorKind::AlreadyExists => return Err(error).at(path),
            Err(_) if !is_same_file(path, &aside) => number += 1,
            _ => return Ok(aside.into()),
        }
    }
}

/// Stores the fields of `content`, a struct, beside a `version` field.
pub fn store<T: Serialize>(path: &Path, version: u32, content: &T) -> Result<()> {
    let mut json = serde_json::to_vec_pretty(&Versioned { version, content }).at(path)?;
    json.push(b'\n');
    write(path, &json)
}

/// The same for what describes running processes. It outlives our own death as they do, and is
/// not worth waiting for the disk: a crash of the host may leave it empty, but ends them too.
pub fn store_for_this_boot<T: Serialize>(path: &Path, version: u32, content: &T) -> Result<()> {
    replace(path, &serde_json::to_vec(&Versioned { version, content }).at(path)?, |_| Ok(()))
}

/// Reads what [`store`] wrote, if the file exists, and refuses a format newer than `version`.
pub fn load<T: DeserializeOwned>(path: &Path, version: u32) -> Result<Option<T>> {
    let json = match fs::read(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        read => read.at(path)?,
    };
    let stored: Versioned<serde_json::Value> = serde_json::from_slice(&json).at(path)?;
    if stored.version > version {
        let why = format!(
            "format {} is from a newer numasteer; this one reads up to {version}",
            stored.version
        );
        return Err(Error::invalid(path.display(), why));
    }
    serde_json::from_value(stored.content).map(Some).at(path)
}

/// [`load`] for what [`store_for_this_boot`] wrote. A file that a crash of the host tore is none.
pub fn load_from_this_boot<T: DeserializeOwned>(path: &Path, version: u32) -> Result<Option<T>> {
    let booted = UNIX_EPOCH + Duration::from_secs(sysinfo::System::boot_time());
    match load(path, version) {
        Err(_) if fs::metadata(path).and_then(|it| it.modified()).is_ok_and(|at| at < booted) => {
            Ok(None)
        }
        loaded => loaded,
    }
}

/// Whether [`load`] failed on the file's content, rather than on its version or on reading it.
pub fn is_damage(error: &Error) -> bool {
    error.cause.get_ref().is_some_and(|cause| cause.is::<serde_json::Error>())
}

fn sync_parent(path: &Path) -> Result<()> {
    let parent = path.parent().filter(|dir| !dir.as_os_str().is_empty()).unwrap_or(Path::new("."));
    File::open(parent).and_then(|dir| dir.sync_all()).at(parent)
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    type Content = BTreeMap<String, u32>;

    #[test]
    fn no_other_file_is_lost_to_a_write_or_to_setting_one_aside() {
        let dir = tempfile::tempdir().unwrap();
        let (path, theirs) = (dir.path().join("a.json"), dir.path().join("a.json.new"));
        fs::write(&theirs, "theirs").unwrap();
        let kept = ["first", "second"].map(|text| {
            write(&path, text.as_bytes()).unwrap();
            keep_aside(&path, "damaged").unwrap()
        });
        let read = |path| fs::read_to_string(path).unwrap();
        assert_eq!([&theirs, &kept[0], &kept[1]].map(read), ["theirs", "first", "second"]);
    }

    #[test]
    fn stored_content_comes_back_unless_its_format_is_newer() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("state.json");
        assert_eq!(load::<Content>(&path, 1).unwrap(), None);
        let content = Content::from([("pages".into(), 7)]);
        store(&path, 2, &content).unwrap();
        assert_eq!(load(&path, 2).unwrap(), Some(content));
        assert!(load::<Content>(&path, 1).unwrap_err().to_string().contains("newer numasteer"));
    }
}
