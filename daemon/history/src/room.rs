//! Keeping the store within `history.keep` and `history.size`.

use std::time::Duration;

use numasteer_model::Bytes;
use numasteer_model::history::{Batch, Figures, Span};
use rusqlite::{Connection, OptionalExtension, params};

use crate::{Result, rows};

const MINUTE: u64 = 60;
const HOUR: u64 = 60 * MINUTE;
const DAY: u64 = 24 * HOUR;
pub const LONGEST_STEP: u64 = 15 * MINUTE;
/// Each is done only once those above it have nothing left: moments of one step are merged to a
/// longer one, if they have this age. After them, the oldest go.
const THINNING: [(u64, u64, u64); 6] = [
    (0, MINUTE, DAY),
    (MINUTE, 5 * MINUTE, DAY),
    (0, MINUTE, HOUR),
    (5 * MINUTE, LONGEST_STEP, DAY),
    (MINUTE, 5 * MINUTE, HOUR),
    (5 * MINUTE, LONGEST_STEP, HOUR),
];
/// A clock that has run evenly for this long is believed.
const STEADY: Duration = Duration::from_secs(HOUR);
/// Few rows are deleted in one transaction, which keeps the log short.
const ROWS_AT_ONCE: u32 = 16;

/// Deletes a few expired rows. Returns true if there were any.
pub fn expire(database: &Connection, batch: &Batch, now: u64) -> Result<bool> {
    if batch.steady_for < STEADY.min(batch.policy.keep) {
        return Ok(false);
    }
    let keep = batch.policy.keep.as_secs();
    let mut deleted = 0;
    // What is dated far ahead was written under a wrong clock.
    for (table, time) in [("moments", "until"), ("events", "time")] {
        let sql = format!(
            "DELETE FROM {table} WHERE id IN (SELECT id FROM {table} WHERE {time} < ?1
                UNION ALL SELECT id FROM {table} WHERE {time} > ?2 LIMIT {ROWS_AT_ONCE})"
        );
        deleted += database.execute(&sql, [now.saturating_sub(keep), now + keep.max(DAY)])?;
    }
    Ok(deleted > 0)
}

pub fn in_use(database: &Connection) -> Result<Bytes> {
    let read = |name| database.pragma_query_value(None, name, |row| row.get::<_, u64>(0));
    Ok(Bytes(read("page_count")?.saturating_sub(read("freelist_count")?) * read("page_size")?))
}

/// Merges or deletes a few old rows. Returns false if nothing is left to free.
pub fn shrink(database: &Connection, now: u64) -> Result<bool> {
    for (from, to, age) in THINNING {
        if thin(database, from, to, now.saturating_sub(age + to))? {
            return Ok(true);
        }
    }
    drop_oldest(database)
}

/// Merges the oldest moments of step `from` into the last of them, never across a gap.
fn thin(database: &Connection, from: u64, to: u64, before: u64) -> Result<bool> {
    let sql = "SELECT id, since, until, figures FROM moments WHERE step = ?1 ORDER BY id";
    let mut oldest = database.prepare_cached(sql)?;
    let mut oldest = oldest.query([from])?;
    let (mut merged, mut figures) = (None::<(i64, i64, Span)>, Figures::default());
    while let Some(row) = oldest.next()? {
        let (id, span) = (row.get("id")?, rows::span(row)?);
        merged = Some(match merged {
            None if span.until > before => return Ok(false),
            None => (id, id, span),
            Some((first, _, Span { since, until }))
                if until == span.since && since / to == span.since / to =>
            {
                (first, id, Span { since, until: span.until })
            }
            Some(_) => break,
        });
        figures += &rows::unpack(row, "figures").unwrap_or_default();
    }
    drop(oldest);
    let Some((first, last, span)) = merged else { return Ok(false) };
    let figures = rows::pack(&figures.json().map_err(std::io::Error::from)?)?;
    let sql = "DELETE FROM moments WHERE id >= ?1 AND id < ?2 AND step = ?3";
    database.execute(sql, params![first, last, from])?;
    let sql = "UPDATE moments SET since = ?2, step = ?3, figures = ?4 WHERE id = ?1";
    database.execute(sql, params![last, span.since, to, figures])?;
    Ok(true)
}

/// The newest moment stays, whatever its size.
fn drop_oldest(database: &Connection) -> Result<bool> {
    let sql = "SELECT id, until FROM moments WHERE id < (SELECT max(id) FROM moments) ORDER BY id";
    let oldest = database.query_row(sql, [], |row| Ok((row.get(0)?, row.get(1)?))).optional()?;
    let (id, until): (Option<i64>, i64) = oldest.map_or((None, i64::MAX), |(id, it)| (id, it));
    let sql = format!(
        "DELETE FROM events WHERE id IN
            (SELECT id FROM (SELECT id, time FROM events ORDER BY id LIMIT {ROWS_AT_ONCE}) WHERE time < ?1)"
    );
    Ok(database.execute(&sql, [until])? > 0
        || database.execute("DELETE FROM moments WHERE id = ?1", [id])? > 0)
}
