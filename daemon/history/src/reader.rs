//! Reading the store, with or without a daemon.

use std::cell::Cell;
use std::fs::File;
use std::io::ErrorKind;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::thread::sleep;
use std::time::Duration;

use numasteer_model::history::{Event, Figures, LONGEST_SPAN, Span};
use numasteer_model::status::Status;
use rusqlite::{Connection, ErrorCode, OpenFlags, OptionalExtension, Params, Row};

use crate::files::Files;
use crate::room::LONGEST_STEP;
use crate::{Error, Result, rows};

const PATIENCE: Duration = Duration::from_secs(5);
/// No moment is longer, though a merged one overhangs its step.
const LONGEST_MOMENT: u64 = 2 * LONGEST_STEP;
/// Rows in one transaction. The writer cannot empty its log while one lasts.
const PAGE: u32 = 1024;

pub struct Reader {
    database: Connection,
    damaged: Cell<usize>,
}

/// The status at the end of `span`.
#[derive(Clone, Debug, PartialEq)]
pub struct Snapshot {
    pub span: Span,
    pub status: Status,
}

/// Makes and changes no file.
pub(crate) fn connect(files: &Files) -> Result<Connection> {
    let path = std::path::absolute(files.path(""))?;
    let escaped: String =
        path.as_os_str().as_bytes().iter().map(|it| format!("%{it:02x}")).collect();
    // Without a log, as in a copy of the one file, SQLite would create one. One that was
    // overwritten it would try to read for 10 s, and then fail.
    let mode = if files.has_log() { "readonly_shm" } else { "immutable" };
    let flags = OpenFlags::SQLITE_OPEN_READ_ONLY | OpenFlags::SQLITE_OPEN_URI;
    let database = Connection::open_with_flags(format!("file:{escaped}?{mode}=1"), flags)?;
    database.busy_timeout(PATIENCE)?;
    Ok(database)
}

impl Reader {
    pub fn open(state_dir: &Path) -> Result<Self> {
        let files = Files::current(state_dir);
        File::open(files.path("")).map_err(|error| match error.kind() {
            ErrorKind::NotFound => Error::Empty(state_dir.into()),
            ErrorKind::PermissionDenied => Error::Denied(files.dir().into()),
            _ => error.into(),
        })?;
        let database = connect(&files)?;
        match retrying(|| rows::has_schema(&database))? {
            true => Ok(Self { database, damaged: Cell::new(0) }),
            false => Err(Error::Empty(state_dir.into())),
        }
    }

    /// How many records, or runs of them, were passed over so far.
    pub fn damaged(&self) -> usize {
        self.damaged.get()
    }

    /// The last status that was taken by `time`, or the first after a gap. `None` within a gap.
    /// Where the clock went over that time twice, it is from the later pass.
    pub fn at(&self, time: u64) -> Result<Option<Snapshot>> {
        let sql = "SELECT max(id) FROM moments WHERE until BETWEEN ?1 AND ?2 AND since <= ?3";
        let bounds = [time.saturating_sub(LONGEST_SPAN.as_secs() + 1), time + LONGEST_MOMENT, time];
        let id = self.one(sql, bounds, |row| row.get::<_, Option<i64>>(0))?.flatten();
        let sql = "SELECT max(id) FROM moments WHERE until <= ?2
            AND until = (SELECT since FROM moments WHERE id = ?1 AND until > ?2) AND id < ?1";
        let earlier = self.one(sql, (id, time), |row| row.get::<_, Option<i64>>(0))?.flatten();
        let sql = "SELECT since, until, status FROM moments WHERE id = ?1";
        let read = |row: &Row| Ok((rows::span(row)?, rows::unpack(row, "status")));
        match self.one(sql, [earlier.or(id)], read)? {
            Some((span, Some(status))) => Ok(Some(Snapshot { span, status })),
            Some((_, None)) => Err(Error::Damaged("the record of that time is unreadable".into())),
            None => Ok(None),
        }
    }

    /// When the last status before `time` was taken.
    pub fn before(&self, time: u64) -> Result<Option<u64>> {
        let sql = "SELECT until FROM moments WHERE until < ?1 ORDER BY until DESC LIMIT 1";
        self.one(sql, [time], |row| row.get(0))
    }

    /// When the first status after `time` was taken.
    pub fn after(&self, time: u64) -> Result<Option<u64>> {
        let sql = "SELECT until FROM moments WHERE until > ?1 ORDER BY until LIMIT 1";
        self.one(sql, [time], |row| row.get(0))
    }

    /// Those of the moments that reach into `within`.
    pub fn spans(&self, within: Span) -> Result<Vec<Span>> {
        let mut spans = Vec::new();
        self.moments("since", within, |span, _| {
            spans.push(span);
            true
        })?;
        Ok(spans)
    }

    /// The same with their figures. Damaged ones are passed over.
    pub fn figures(&self, within: Span, mut take: impl FnMut(Span, Figures)) -> Result<()> {
        self.moments("since, figures", within, |span, row| {
            rows::unpack(row, "figures").map(|figures| take(span, figures)).is_some()
        })
    }

    /// The oldest first.
    pub fn events(&self, within: Span) -> Result<Vec<Event>> {
        self.events_with("", within)
    }

    /// The events of the incidents that reach into `within`, the oldest first.
    pub fn incidents(&self, within: Span) -> Result<Vec<Event>> {
        let mut events = self.events_with(r#""incident":{"#, Span { since: 0, ..within })?;
        events.retain(|event| event.incident.as_ref().is_some_and(|it| it.end >= within.since));
        Ok(events)
    }

    /// Only those whose JSON has this `text` are parsed.
    fn events_with(&self, text: &str, within: Span) -> Result<Vec<Event>> {
        let mut events: Vec<(i64, Event)> = Vec::new();
        self.scan("events", "time", "id, json", within, |row| {
            let json = row.get_ref("json").ok()?.as_str().ok()?;
            if json.contains(text) {
                events.push((row.get("id").ok()?, serde_json::from_str(json).ok()?));
            }
            Some(())
        })?;
        events.sort_by_key(|(id, event)| (event.unix_time, *id));
        Ok(events.into_iter().map(|(_, event)| event).collect())
    }

    fn moments(
        &self,
        columns: &str,
        within: Span,
        mut take: impl FnMut(Span, &Row) -> bool,
    ) -> Result<()> {
        let ends = Span { since: within.since, until: within.until + LONGEST_MOMENT };
        self.scan("moments", "until", columns, ends, |row| {
            let span = rows::span(row).ok().filter(|span| span.seconds() <= LONGEST_MOMENT)?;
            (span.since >= within.until || take(span, row)).then_some(())
        })
    }

    /// Visits the rows whose column `time` is `within`, a page at a time. `take` gives `None` for
    /// one that is damaged.
    fn scan(
        &self,
        table: &str,
        time: &str,
        columns: &str,
        within: Span,
        mut take: impl FnMut(&Row) -> Option<()>,
    ) -> Result<()> {
        let rest = format!("FROM {table} WHERE {time} BETWEEN ?1 AND ?2 ORDER BY {time}");
        let (sql, first) =
            (format!("SELECT {time}, {columns} {rest}"), format!("SELECT {time} {rest}"));
        let mut statement = retrying(|| Ok(self.database.prepare(&sql)?))?;
        let (mut next, mut failures) = (within.since, 0);
        while next <= within.until {
            let page = retrying(|| {
                let (mut rows, mut count) = (statement.query([next, within.until])?, 0);
                while let Some(row) = rows.next()? {
                    let at: u64 = row.get(time)?;
                    if count >= PAGE && at >= next {
                        return Ok(false);
                    }
                    (next, count, failures) = (next.max(at + 1), count + 1, 0);
                    self.damaged.set(self.damaged() + usize::from(take(row).is_none()));
                }
                Ok(true)
            });
            match page {
                Ok(true) => break,
                Ok(false) => {}
                Err(Error::Damaged(_)) => {
                    self.damaged.set(self.damaged() + usize::from(failures == 0));
                    // The index says which row it was. If that is damaged too, strides grow.
                    let failed = self.one(&first, [next, within.until], |row| row.get::<_, u64>(0));
                    next = match failed {
                        Ok(Some(failed)) => failed.max(next) + 1,
                        _ => next + (60 << (failures / 64).min(32)),
                    };
                    failures += 1;
                }
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    fn one<T>(
        &self,
        sql: &str,
        params: impl Params + Copy,
        read: impl Fn(&Row) -> rusqlite::Result<T>,
    ) -> Result<Option<T>> {
        retrying(|| Ok(self.database.query_row(sql, params, &read).optional()?))
    }
}

/// A writer that opens the store rebuilds the log's index, and meanwhile a reader is told that it
/// would have to write.
fn retrying<T>(mut read: impl FnMut() -> Result<T>) -> Result<T> {
    const TRIES: u32 = 200;
    for _ in 1..TRIES {
        match read() {
            Err(Error::Database(error))
                if error.sqlite_error_code() == Some(ErrorCode::ReadOnly) =>
            {
                sleep(PATIENCE / TRIES)
            }
            outcome => return outcome,
        }
    }
    read()
}
