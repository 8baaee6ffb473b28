//! The questions that the daemon asks in SQL. `pg_read_all_stats` is enough for all of them.

use std::collections::BTreeMap;

use numasteer_model::Pid;
use numasteer_model::ids::Oid;
use numasteer_model::placement::{Identity, Relation};
use postgres::Client;
use postgres::types::Type;

use crate::buffers::{Region, SegmentLayout};
use crate::install::OLDEST_MAJOR;
use crate::sql::{Endpoint, Urgency, Verbatim};
use crate::{Error, Result};

/// A client backend or a parallel worker.
#[derive(Clone, Debug, PartialEq)]
pub struct Session {
    pub identity: Identity,
    pub leader: Option<Pid>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Databases {
    pub names: BTreeMap<Oid, String>,
    /// Commits and rollbacks since the statistics were reset.
    pub transactions: u64,
}

/// Blocks that backends have asked for since the statistics were reset.
#[derive(Clone, Copy, Debug)]
pub struct Blocks {
    fetched: u64,
    /// Those that were in the buffers.
    hit: u64,
    /// Rows that were inserted, updated or deleted.
    rows_changed: u64,
}

impl Blocks {
    /// Those fetched, and those of them that were changed. A bulk load puts many rows in each.
    pub fn used_since(self, earlier: Self) -> Option<(u64, u64)> {
        let fetched = self.fetched.checked_sub(earlier.fetched)?;
        Some((fetched, self.rows_changed.checked_sub(earlier.rows_changed)?.min(fetched)))
    }

    /// `None` from too few to tell: a session's start alone reads some catalogs.
    pub fn miss_share_since(self, earlier: Self) -> Option<f64> {
        let fetched = self.fetched.checked_sub(earlier.fetched).filter(|count| *count >= 2000)?;
        Some(1.0 - self.hit.checked_sub(earlier.hit)? as f64 / fetched as f64)
    }
}

pub fn blocks(client: &mut Client) -> Result<Blocks> {
    let query = "SELECT sum(pg_stat_get_db_blocks_fetched(oid))::int8,
                        sum(pg_stat_get_db_blocks_hit(oid))::int8,
                        sum(pg_stat_get_db_tuples_inserted(oid) + pg_stat_get_db_tuples_updated(oid)
                            + pg_stat_get_db_tuples_deleted(oid))::int8
                   FROM pg_database";
    let row = client.query_one(query, &[])?;
    let count = |at: usize| row.try_get(at).map(i64::unsigned_abs);
    Ok(Blocks { fetched: count(0)?, hit: count(1)?, rows_changed: count(2)? })
}

pub fn segment_layout(client: &mut Client) -> Result<SegmentLayout> {
    let sizes = client.query_one(
        "SELECT current_setting('server_version_num')::int8 / 10000, current_setting('block_size')::int8,
                pg_size_bytes(current_setting('shared_buffers'))",
        &[],
    )?;
    let number = |row: &postgres::Row, at: usize| row.try_get(at).map(i64::unsigned_abs);
    let major = number(&sizes, 0)? as u32;
    if major < OLDEST_MAJOR {
        return Err(Error::Refused(format!(
            "telling buffers apart needs PostgreSQL {OLDEST_MAJOR} or later, and this is {major}"
        )));
    }
    let query = "SELECT name, off, allocated_size FROM pg_shmem_allocations
                 WHERE name IS NOT NULL AND off IS NOT NULL ORDER BY off";
    let mut regions = Vec::new();
    for row in client.query_typed(query, &[])? {
        let start = number(&row, 1)?;
        regions.push(Region {
            name: row.try_get(0)?,
            offsets: start..start.saturating_add(number(&row, 2)?),
        });
    }
    let block_size = number(&sizes, 1)?;
    let buffers = number(&sizes, 2)? / block_size.max(1);
    Ok(SegmentLayout { major, block_size, buffers, regions })
}

pub fn huge_pages(client: &mut Client) -> Result<String> {
    Ok(client.query_one("SELECT current_setting('huge_pages')", &[])?.try_get(0)?)
}

/// Those of `pids` that serve a client.
pub fn sessions(client: &mut Client, pids: &[Pid]) -> Result<BTreeMap<Pid, Session>> {
    let pids: Vec<i32> = pids.iter().map(|pid| pid.0 as i32).collect();
    let query = "SELECT pid, leader_pid, datname::text, usename::text, application_name
                 FROM pg_stat_activity
                 WHERE pid = ANY($1) AND datname IS NOT NULL AND usename IS NOT NULL";
    let mut sessions = BTreeMap::new();
    let mut view = Verbatim::begin(client)?;
    for row in view.query(query, &[(&pids, Type::INT4_ARRAY)])? {
        let name = |at: usize| view.shown(&row, at).map(|name| Some(name.into()));
        let identity = Identity { database: name(2)?, role: name(3)?, application: name(4)? };
        let leader = row.try_get::<_, Option<i32>>(1)?.map(|pid| Pid(pid as u32));
        sessions.insert(Pid(row.try_get::<_, i32>(0)? as u32), Session { identity, leader });
    }
    Ok(sessions)
}

pub fn databases(client: &mut Client) -> Result<Databases> {
    let query = "SELECT oid, datname::text, pg_stat_get_db_xact_commit(oid) + pg_stat_get_db_xact_rollback(oid)
                 FROM pg_database";
    let mut databases = Databases::default();
    let mut view = Verbatim::begin(client)?;
    for row in view.query(query, &[])? {
        databases.names.insert(Oid(row.try_get(0)?), view.shown(&row, 1)?);
        databases.transactions += row.try_get::<_, i64>(2)?.unsigned_abs();
    }
    Ok(databases)
}

/// `schema.name` for those of `files` that belong to the session's database or to all of them.
pub fn relation_names(client: &mut Client, files: &[Oid]) -> Result<BTreeMap<Oid, String>> {
    let files: Vec<u32> = files.iter().map(|file| file.0).collect();
    // Only the system catalogs that are mapped have no file number in pg_class.
    let query = "SELECT file, name FROM (
                   SELECT coalesce(nullif(c.relfilenode, 0), pg_relation_filenode(c.oid)) AS file,
                          n.nspname || '.' || c.relname AS name
                   FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
                   WHERE c.relfilenode = ANY($1) OR c.relfilenode = 0 AND c.oid < 16384) named
                 WHERE file = ANY($1)";
    let mut view = Verbatim::begin(client)?;
    let rows = view.query(query, &[(&files, Type::OID_ARRAY)])?;
    rows.iter().map(|row| Ok((Oid(row.try_get(0)?), view.shown(row, 1)?))).collect()
}

/// Each relation's name, or `None` where there is none to be had. It ends `client`, and opens one
/// session in each database that it needs.
pub fn name_relations(
    endpoint: &Endpoint,
    mut client: Client,
    relations: &[Relation],
) -> Result<Vec<(Relation, Option<String>)>> {
    const SHARED: Oid = Oid(0);
    let mut files: BTreeMap<Oid, Vec<Oid>> = BTreeMap::new();
    for relation in relations {
        files.entry(relation.database).or_default().push(relation.file);
    }
    let mut names = BTreeMap::new();
    if let Some(shared) = files.get(&SHARED) {
        names.insert(SHARED, relation_names(&mut client, shared)?);
    }
    // A session in a template would hold up every CREATE DATABASE that copies it.
    let query = "SELECT oid, datname FROM pg_database
                  WHERE oid = ANY($1) AND datallowconn AND NOT datistemplate
                    AND has_database_privilege(oid, 'CONNECT')";
    let wanted: Vec<u32> = files.keys().map(|database| database.0).collect();
    let open = Verbatim::begin(&mut client)?.query(query, &[(&wanted, Type::OID_ARRAY)])?;
    drop(client);
    for row in open {
        let database = Oid(row.try_get(0)?);
        let found = (endpoint.ask_if_room(Some(Verbatim::bytes(&row, 1)?), Urgency::Routine))
            .and_then(|mut session| relation_names(&mut session.client, &files[&database]));
        names.insert(database, found.unwrap_or_default());
    }
    let name = |it: &Relation| names.get(&it.database)?.get(&it.file).cloned();
    Ok(relations.iter().map(|relation| (*relation, name(relation))).collect())
}

/// The name to connect by, for the database that is shown as `name`.
pub(crate) fn stored_name(client: &mut Client, name: &str) -> Result<Vec<u8>> {
    let mut view = Verbatim::begin(client)?;
    // A database that has these very bytes for its name comes first.
    let mut found = None;
    for row in view.query("SELECT datname FROM pg_database", &[])? {
        let stored = Verbatim::bytes(&row, 0)?;
        if stored == name.as_bytes() || found.is_none() && view.shown(&row, 0)? == name {
            found = Some(stored.to_vec());
        }
    }
    Ok(found.unwrap_or_else(|| name.into()))
}
