//! The unlogged relations, which a standby has but cannot read.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs;
use std::path::Path;
use std::time::SystemTime;

use numasteer_postgres::Result;
use numasteer_postgres::discover::Postmaster;

const MOST: usize = 20;

#[derive(Default)]
pub struct Unlogged {
    /// By the database's directory, with the time at which that had last changed.
    databases: BTreeMap<OsString, (SystemTime, Vec<String>)>,
}

impl Unlogged {
    /// Asks the standby only about databases that have gained or lost a file, and have an init fork.
    pub fn names(&mut self, standby: &Postmaster) -> Vec<String> {
        let mut known = std::mem::take(&mut self.databases);
        for dir in fs::read_dir(standby.data_dir.join("base")).into_iter().flatten().flatten() {
            let Ok(changed) = dir.metadata().and_then(|about| about.modified()) else { continue };
            let names = match known.remove(&dir.file_name()) {
                Some((then, names)) if then == changed => names,
                _ if !has_init_fork(&dir.path()) => Vec::new(),
                // A file comes before the commit that names it, so an empty answer is not kept.
                _ => match ask(standby, &dir.file_name().to_string_lossy()) {
                    Ok(names) if !names.is_empty() => names,
                    _ => continue,
                },
            };
            // Nor is one that is given while the change is new.
            let is_settled = changed.elapsed().is_ok_and(|age| age.as_secs() > 60);
            let valid_for = if is_settled { changed } else { SystemTime::UNIX_EPOCH };
            self.databases.insert(dir.file_name(), (valid_for, names));
        }
        self.databases.values().flat_map(|(_, names)| names).take(MOST).cloned().collect()
    }
}

fn has_init_fork(dir: &Path) -> bool {
    let mut files = fs::read_dir(dir).into_iter().flatten().flatten();
    files.any(|file| file.file_name().as_encoded_bytes().ends_with(b"_init"))
}

fn ask(standby: &Postmaster, oid: &str) -> Result<Vec<String>> {
    let endpoint = standby.endpoint();
    let query = "SELECT datname::text FROM pg_database WHERE oid::text = $1";
    let database: String = endpoint.connect_briefly()?.query_one(query, &[&oid])?.try_get(0)?;
    let rows = endpoint.connect(&database)?.query(
        "SELECT format('%I.%s', current_database(), oid::regclass) FROM pg_class
          WHERE relpersistence = 'u' AND relkind IN ('r', 'S') ORDER BY relkind DESC, 1 LIMIT $1",
        &[&(MOST as i64)],
    )?;
    rows.iter().map(|row| Ok(row.try_get(0)?)).collect()
}
