//! Adding to the store.

use std::io;
use std::path::Path;
use std::time::{Duration, Instant};

use numasteer_model::history::{Batch, Figures, Reading, Record, compact_json};
use numasteer_model::{Bytes, ClusterName};
use rusqlite::config::DbConfig;
use rusqlite::types::Value;
use rusqlite::{Connection, OpenFlags, TransactionBehavior, params, params_from_iter};

use crate::files::{Files, LOG};
use crate::{Error, Result, VERSION, reader, room, rows};

const LOCK_PATIENCE: Duration = Duration::from_secs(2);
/// After `size` or `keep` is lowered, the work is spread over many writes.
const TIDYING: Duration = Duration::from_millis(500);
/// A reader with no daemon reads the whole log, and each emptying of it waits for the disk.
const USUAL_LOG: Bytes = Bytes::mib(1);
/// The log grows past that only while a reader keeps it from being emptied.
const MOST_FOR_THE_LOG: Bytes = Bytes::mib(8);

pub struct Writer {
    database: Connection,
    files: Files,
}

/// How `history.size` is shared out. The rest is for the write in hand.
struct Shares {
    rows: Bytes,
    usual_log: Bytes,
    longest_log: Bytes,
}

impl Shares {
    fn of(batch: &Batch) -> Self {
        let for_the_log = MOST_FOR_THE_LOG.min(Bytes(batch.policy.size.0 / 4));
        Self {
            rows: batch.policy.size.saturating_sub(for_the_log),
            usual_log: USUAL_LOG.min(Bytes(for_the_log.0 / 4)),
            longest_log: Bytes(for_the_log.0 / 2),
        }
    }
}

impl Writer {
    pub fn open(state_dir: &Path) -> Result<Self> {
        let files = Files::current(state_dir);
        files.create()?;
        let database =
            Connection::open_with_flags(files.path(""), OpenFlags::SQLITE_OPEN_READ_WRITE)?;
        // Readers cannot create the log and its index, so those must stay.
        database.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, true)?;
        database.busy_timeout(LOCK_PATIENCE)?;
        if !rows::has_schema(&database)? {
            database.execute_batch(&format!(
                "PRAGMA auto_vacuum = FULL; PRAGMA journal_mode = WAL;
                BEGIN IMMEDIATE; {} PRAGMA user_version = {VERSION}; COMMIT;",
                rows::SCHEMA
            ))?;
        }
        database.execute_batch(
            "PRAGMA synchronous = NORMAL; PRAGMA temp_store = MEMORY; PRAGMA cache_size = 64;",
        )?;
        Ok(Self { database, files })
    }

    pub fn write(&mut self, batch: &Batch) -> Result<()> {
        let shares = Shares::of(batch);
        if self.empty_log_over(shares.usual_log)? > shares.longest_log {
            return Err(Error::HeldOpen);
        }
        self.add(batch)?;
        let damaged = self.files.damaged();
        if let Some(age) = damaged.age()
            && (age > batch.policy.keep
                || room::in_use(&self.database)? + damaged.size() > shares.rows)
        {
            damaged.remove()?;
        }
        let deadline = Instant::now() + TIDYING;
        while self.make_room(batch)? && Instant::now() < deadline {}
        Ok(())
    }

    /// Does a little, as of the end of `batch`, and returns whether more can be done.
    pub fn make_room(&mut self, batch: &Batch) -> Result<bool> {
        let Some(now) = batch.moments.last().map(|it| it.span.until) else { return Ok(false) };
        let Shares { rows, usual_log, .. } = Shares::of(batch);
        let change = self.database.transaction_with_behavior(TransactionBehavior::Immediate)?;
        let has_worked = room::expire(&change, batch, now)?
            || (room::in_use(&change)? > rows && room::shrink(&change, now)?);
        change.commit()?;
        Ok(has_worked && self.empty_log_over(usual_log)? <= usual_log)
    }

    fn add(&mut self, batch: &Batch) -> Result<()> {
        let change = self.database.transaction_with_behavior(TransactionBehavior::Immediate)?;
        for Record { span, figures, status } in &batch.moments {
            let figures = rows::pack(&figures.clone().json().map_err(io::Error::from)?)?;
            change.execute(
                "INSERT INTO moments (since, until, step, figures, status) VALUES (?, ?, 0, ?, ?)",
                params![span.since, span.until, figures, rows::pack(status)?],
            )?;
        }
        add_late(&change, &batch.late)?;
        for event in &batch.events {
            let cluster = event.cluster.as_ref().map_or("", |name| name.as_str());
            let json = compact_json(event).map_err(io::Error::from)?;
            change.execute(
                "INSERT INTO events (time, cluster, text, json) VALUES (?, ?, ?, ?)
                    ON CONFLICT DO UPDATE SET json = excluded.json",
                params![event.unix_time, cluster, event.text, json],
            )?;
        }
        Ok(change.commit()?)
    }

    /// Returns the size that the log is left with.
    fn empty_log_over(&self, longest: Bytes) -> Result<Bytes> {
        if self.files.size_of(LOG) > longest {
            self.database.query_row("PRAGMA wal_checkpoint(TRUNCATE)", [], |_| Ok(()))?;
        }
        Ok(self.files.size_of(LOG))
    }

    /// Copies each table from both ends, as far as the damage.
    pub(crate) fn salvage(&self) {
        let Ok(damaged) = reader::connect(&self.files.damaged()) else { return };
        let copy = |table: &str, order: &str| -> rusqlite::Result<()> {
            let mut all = damaged.prepare(&format!("SELECT * FROM {table} ORDER BY id {order}"))?;
            let columns = all.column_count();
            let places = vec!["?"; columns].join(", ");
            let mut insert =
                self.database.prepare(&format!("INSERT INTO {table} VALUES ({places})"))?;
            let mut all = all.query([])?;
            while let Some(row) = all.next()? {
                let values: rusqlite::Result<Vec<Value>> =
                    (0..columns).map(|at| row.get(at)).collect();
                let values = values?;
                // A damaged time would be found again by the next write.
                if values[..2 + usize::from(table == "moments")].iter().all(is_count) {
                    insert.execute(params_from_iter(values))?;
                }
            }
            Ok(())
        };
        for table in ["moments", "events"] {
            let _as_far_as_it_goes = copy(table, "ASC").or_else(|_| copy(table, "DESC"));
        }
    }
}

/// Goes back from the newest record as far as they follow each other: before a step of the clock,
/// the same times are other moments.
fn add_late(database: &Connection, readings: &[(ClusterName, Reading)]) -> Result<()> {
    let earliest = readings.iter().map(|(_, it)| it.since).fold(f64::INFINITY, f64::min);
    let sql = "SELECT id, since, until, figures FROM moments ORDER BY id DESC";
    let mut newest = database.prepare(sql)?;
    let mut newest = newest.query([])?;
    let (mut changed, mut next_since) = (Vec::<(i64, Figures)>::new(), None);
    while let Some(row) = newest.next()? {
        let span = rows::span(row)?;
        let is_adjacent = next_since.replace(span.since).is_none_or(|since| since == span.until);
        if !is_adjacent || span.until as f64 <= earliest {
            break;
        }
        if let Some(mut figures) = rows::unpack::<Figures>(row, "figures")
            && figures.add_readings(readings, span)
        {
            changed.push((row.get("id")?, figures));
        }
    }
    drop(newest);
    for (id, figures) in changed {
        let figures = rows::pack(&figures.json().map_err(io::Error::from)?)?;
        database.execute("UPDATE moments SET figures = ?2 WHERE id = ?1", params![id, figures])?;
    }
    Ok(())
}

fn is_count(value: &Value) -> bool {
    matches!(value, Value::Integer(0..=0xff_ffff_ffff))
}
