//! The tables, and the form of what is in them.

use std::io::{self, Read, Write};

use flate2::Compression;
use flate2::bufread::GzDecoder;
use flate2::write::GzEncoder;
use numasteer_model::history::Span;
use rusqlite::{Connection, Row};
use serde::de::DeserializeOwned;

use crate::{Error, Result, VERSION};

/// `id` gives the true order, which the times do not after a step of the clock. `step` is the
/// number of seconds that a moment was thinned to, or 0. Blobs are gzipped JSON.
pub const SCHEMA: &str = "
    CREATE TABLE moments (
        id INTEGER PRIMARY KEY, since INTEGER NOT NULL, until INTEGER NOT NULL,
        step INTEGER NOT NULL, figures BLOB NOT NULL, status BLOB NOT NULL);
    CREATE INDEX moments_by_time ON moments (until, since);
    CREATE INDEX moments_by_step ON moments (step);
    CREATE TABLE events (
        id INTEGER PRIMARY KEY, time INTEGER NOT NULL, cluster TEXT NOT NULL, text TEXT NOT NULL,
        json TEXT NOT NULL, UNIQUE (time, cluster, text));";

const LARGEST_JSON: u64 = 64 << 20;

/// False for a database that is still empty.
pub fn has_schema(database: &Connection) -> Result<bool> {
    match database.pragma_query_value(None, "user_version", |row| row.get(0))? {
        0 => Ok(false),
        VERSION => Ok(true),
        newer => Err(Error::Newer(newer)),
    }
}

pub fn pack(json: &str) -> io::Result<Vec<u8>> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::default());
    encoder.write_all(json.as_bytes())?;
    encoder.finish()
}

/// `None` if the column is damaged, which gzip's checksum shows where SQLite would not notice.
pub fn unpack<T: DeserializeOwned>(row: &Row, column: &str) -> Option<T> {
    let mut json = String::new();
    let blob = row.get_ref(column).ok()?.as_blob().ok()?;
    GzDecoder::new(blob).take(LARGEST_JSON).read_to_string(&mut json).ok()?;
    serde_json::from_str(&json).ok()
}

pub fn span(row: &Row) -> rusqlite::Result<Span> {
    Ok(Span { since: row.get("since")?, until: row.get("until")? })
}
