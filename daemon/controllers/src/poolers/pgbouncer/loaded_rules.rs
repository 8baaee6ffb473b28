//! The pg_hba.conf that the server is going by, which need not be the one on disk.
//!
//! The server reads the file only at a reload, keeps its old rules if the new have errors, and
//! has no view of the rules in force. So a copy is kept, named after the reload that read it, with
//! the files that it includes written out in their places.

use std::ffi::OsStr;
use std::fs;
use std::io::ErrorKind;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use numasteer_linux::Context;
use numasteer_linux::steering::{container, process};
use numasteer_model::Pid;
use numasteer_postgres::sql::Verbatim;
use numasteer_postgres::{Error, Result};
use postgres::types::Type;

use super::facts::Stamp;
use super::files::{self, Readers};
use super::hba::records::{self, Record};

const COPY_PREFIX: &str = "loaded-at-";
/// As in the server.
const DEEPEST: usize = 10;

#[derive(Clone)]
pub struct LoadedRules {
    loaded_at: i64,
    pub text: Vec<u8>,
    /// Whether an earlier look saw the same reload.
    pub was_known: bool,
}

struct Reader<'a, 'v> {
    view: &'a mut Verbatim<'v>,
    server: Pid,
    loaded_at: i64,
}

impl LoadedRules {
    /// `last` is what was read before; `is_fresh` says that it held at a look only moments ago.
    pub fn read(
        view: &mut Verbatim,
        server: Pid,
        stamp: &Stamp,
        dir: &Path,
        last: Option<&Self>,
        is_fresh: bool,
    ) -> Result<Self> {
        let loaded_at = stamp.loaded_at;
        let remembered = last.filter(|last| last.loaded_at == loaded_at).map(|it| it.text.clone());
        if let Some(text) = remembered.or_else(|| fs::read(copy_path(dir, loaded_at)).ok()) {
            return Ok(Self { loaded_at, text, was_known: true });
        }
        // A line with an error and a type, such as hostssl with TLS off, is only a warning.
        let query = "SELECT count(*) > 0, min(line_number)
                       FROM pg_hba_file_rules WHERE error IS NOT NULL AND type IS NULL";
        let row = view.one(query, &[])?;
        let (is_broken, line): (bool, Option<i32>) = (row.try_get(0)?, row.try_get(1)?);
        let records = Reader { view, server, loaded_at }.file(&stamp.hba_file, 0)?;
        let text = match last.filter(|_| is_fresh) {
            _ if !is_broken => {
                records.iter().flat_map(|it| [records::join(it), b"\n".into()]).flatten().collect()
            }
            Some(last) => last.text.clone(),
            None => {
                let place = line.map(|line| format!(" line {line}")).unwrap_or_default();
                let file = stamp.hba_file.display();
                return Err(Error::Refused(format!(
                    "{file}{place} has an error; see pg_hba_file_rules"
                )));
            }
        };
        Ok(Self { loaded_at, text, was_known: false })
    }

    /// Keeps the copy for the next keeper, and drops the earlier ones.
    pub fn keep(&self, dir: &Path) -> Result<()> {
        let copy = copy_path(dir, self.loaded_at);
        for entry in fs::read_dir(dir).at(dir)?.flatten() {
            if entry.file_name().to_string_lossy().starts_with(COPY_PREFIX) && entry.path() != copy
            {
                fs::remove_file(entry.path()).at(entry.path())?;
            }
        }
        files::write(&copy, &self.text, Readers::Us)
    }
}

impl Reader<'_, '_> {
    /// What the server could not have read is left as it stands, for the parser to refuse.
    fn file(&mut self, path: &Path, depth: usize) -> Result<Vec<Record>> {
        let query = "SELECT pg_read_binary_file($1)";
        let text: Vec<u8> = self.view.one(query, &[(&as_text(path)?, Type::TEXT)])?.try_get(0)?;
        self.check_unchanged(path)?;
        let beside = |name: &[u8]| path.with_file_name("").join(OsStr::from_bytes(name));
        let mut expanded = Vec::new();
        for mut record in records::split(&text) {
            if depth == DEEPEST {
                expanded.push(record);
                continue;
            }
            for field in &mut record {
                for token in std::mem::take(field) {
                    match token.list().map(beside).filter(|list| self.exists(list)) {
                        Some(list) => field.extend(self.file(&list, depth + 1)?.concat().concat()),
                        None => field.push(token),
                    }
                }
            }
            record.retain(|field| !field.is_empty());
            let included = match &record[..] {
                [] => continue,
                [directive, name] => self.included(&directive[0].text, &beside(&name[0].text))?,
                _ => None,
            };
            match included {
                Some(paths) => {
                    for path in paths {
                        expanded.extend(self.file(&path, depth + 1)?);
                    }
                }
                None => expanded.push(record),
            }
        }
        Ok(expanded)
    }

    fn included(&mut self, directive: &[u8], path: &Path) -> Result<Option<Vec<PathBuf>>> {
        Ok(match (directive, self.exists(path)) {
            (b"include" | b"include_if_exists", true) => Some(vec![path.into()]),
            (b"include_if_exists", false) => Some(vec![]),
            (b"include_dir", true) => {
                let query = r#"SELECT name FROM pg_ls_dir($1) name
                                WHERE name LIKE '_%.conf' AND name NOT LIKE '.%'
                                  AND NOT (pg_stat_file($1 || '/' || name)).isdir
                                ORDER BY name COLLATE "C""#;
                let rows = self.view.query(query, &[(&as_text(path)?, Type::TEXT)])?;
                self.check_unchanged(path)?;
                let file = |row| Ok(path.join(OsStr::from_bytes(Verbatim::bytes(row, 0)?)));
                Some(rows.iter().map(file).collect::<Result<_>>()?)
            }
            _ => None,
        })
    }

    fn exists(&self, path: &Path) -> bool {
        !container::reach(self.server, path).is_err_and(|error| error.kind() == ErrorKind::NotFound)
    }

    fn check_unchanged(&self, path: &Path) -> Result<()> {
        if has_changed(self.server, path, self.loaded_at)? {
            let path = path.display();
            let why = format!("{path} has changed since the server read it; reload the server");
            return Err(Error::Refused(why));
        }
        Ok(())
    }
}

/// By the change time, since a file that is moved into place keeps its modification time. A link
/// that now leads to another file counts too.
pub fn has_changed(server: Pid, path: &Path, loaded_at: i64) -> Result<bool> {
    let is_newer =
        |about: fs::Metadata| about.ctime() * 1_000_000 + about.ctime_nsec() / 1000 > loaded_at;
    let in_its_root = |path: &Path| {
        let mut whole = process::path(server, "root").into_os_string();
        whole.push(path);
        fs::symlink_metadata(whole).ok().filter(fs::Metadata::is_symlink)
    };
    let file = container::reach(server, path)?;
    Ok(is_newer(fs::metadata(&file).at(&file)?)
        || path.ancestors().filter_map(in_its_root).any(is_newer))
}

fn as_text(path: &Path) -> Result<&str> {
    path.to_str().ok_or_else(|| Error::Refused(format!("the path {} is not UTF-8", path.display())))
}

fn copy_path(dir: &Path, loaded_at: i64) -> PathBuf {
    dir.join(format!("{COPY_PREFIX}{loaded_at}.conf"))
}
