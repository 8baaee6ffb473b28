//! The questions that the daemon asks in SQL. `pg_read_all_stats` is enough for all of them.

use std::collections::BTreeMap;

use numasteer_model::Pid;
use numasteer_model::ids::Oid;
use numasteer_model::placement::Identity;
use postgres::Client;
use postgres::types::Type;

use crate::Result;
use crate::buffers::{Region, SegmentLayout};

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

pub fn segment_layout(client: &mut Client) -> Result<SegmentLayout> {
    let sizes = client.query_one(
        "SELECT current_setting('server_version_num')::int8 / 10000, current_setting('block_size')::int8,
                pg_size_bytes(current_setting('shared_buffers'))",
        &[],
    )?;
    let number = |row: &postgres::Row, at: usize| row.try_get(at).map(i64::unsigned_abs);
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
    Ok(SegmentLayout { major: number(&sizes, 0)? as u32, block_size, buffers, regions })
}

/// Those of `pids` that serve a client.
pub fn sessions(client: &mut Client, pids: &[Pid]) -> Result<BTreeMap<Pid, Session>> {
    let pids: Vec<i32> = pids.iter().map(|pid| pid.0 as i32).collect();
    let query = "SELECT pid, leader_pid, datname::text, usename::text, application_name
                 FROM pg_stat_activity
                 WHERE pid = ANY($1) AND datname IS NOT NULL AND usename IS NOT NULL";
    let mut sessions = BTreeMap::new();
    for row in client.query_typed(query, &[(&pids, Type::INT4_ARRAY)])? {
        let name = |at: usize| row.try_get::<_, Option<&str>>(at).map(|name| name.map(Into::into));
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
    for row in client.query_typed(query, &[])? {
        databases.names.insert(Oid(row.try_get(0)?), row.try_get(1)?);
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
    let rows = client.query_typed(query, &[(&files, Type::OID_ARRAY)])?;
    rows.iter().map(|row| Ok((Oid(row.try_get(0)?), row.try_get(1)?))).collect()
}
