//! Loading databases into the buffers one after another, so that a huge page holds one tenant.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use postgres::Transaction;

use crate::sql::Endpoint;
use crate::{Error, Result, catalog};

/// A plain scan would use a ring buffer. This function is rolled back with its transaction, so
/// nothing is installed in the database.
const DEFINE: &str =
    "CREATE FUNCTION pg_temp.prewarm(regclass, text, text, int8, int8) RETURNS int8
    AS '$libdir/pg_prewarm', 'pg_prewarm' LANGUAGE C";

/// The extension's own function, which only a superuser can have made.
const INSTALLED: &str = "SELECT format('%I.pg_prewarm', nspname)
    FROM pg_proc p JOIN pg_namespace n ON n.oid = pronamespace
    WHERE proname = 'pg_prewarm' AND probin = '$libdir/pg_prewarm' AND prosrc = 'pg_prewarm'
    LIMIT 1";

/// Indexes first: if not everything fits, they are the better half.
const RELATIONS: &str =
    "SELECT oid, pg_relation_size(oid) / current_setting('block_size')::int8 AS blocks
    FROM pg_class
    WHERE oid >= 16384 AND relkind IN ('r', 'm', 't', 'i') AND relpersistence <> 't'
    ORDER BY relkind <> 'i', blocks";

const ARGUMENTS: &str = "($1::oid::regclass, 'buffer'::text, 'main'::text, $2::int8, $3::int8)";
const BLOCKS_A_CALL: i64 = 4096;
/// `DROP DATABASE` waits five seconds for other sessions to leave.
const LONGEST_SESSION: Duration = Duration::from_secs(2);

struct Piece {
    relation: u32,
    blocks: std::ops::Range<i64>,
}

/// Loads until the buffers are full or `wanted` turns false. Returns what it could not do.
pub fn load(endpoint: &Endpoint, databases: &[String], wanted: &dyn Fn() -> bool) -> Vec<String> {
    let mut room = match room_in_buffers(endpoint) {
        Ok(room) => room,
        Err(why) => return vec![format!("nothing was prewarmed: {why}")],
    };
    let mut problems = Vec::new();
    for database in databases {
        if let Err(why) = load_database(endpoint, database, &mut room, wanted) {
            problems.push(format!("{database} was not prewarmed whole: {why}"));
        }
    }
    problems
}

/// In blocks, less a little for the catalogs, so that the last database does not evict the first.
fn room_in_buffers(endpoint: &Endpoint) -> Result<i64> {
    let query = "SELECT
        pg_size_bytes(current_setting('shared_buffers')) / current_setting('block_size')::int8";
    let row = endpoint.connect_anywhere()?.query_one(query, &[])?;
    let buffers: i64 = row.try_get(0)?;
    Ok(buffers - (buffers / 50).max(1024).min(buffers / 4))
}

fn load_database(
    endpoint: &Endpoint,
    database: &str,
    room: &mut i64,
    wanted: &dyn Fn() -> bool,
) -> Result<()> {
    let mut pieces = VecDeque::new();
    let database = catalog::stored_name(&mut endpoint.connect_briefly()?, database)?;
    let mut client = endpoint.connect_by_bytes(&database)?;
    for row in client.query(RELATIONS, &[])? {
        let blocks = 0..row.try_get::<_, Option<i64>>(1)?.unwrap_or(0);
        pieces.extend((!blocks.is_empty()).then_some(Piece { relation: row.try_get(0)?, blocks }));
    }
    loop {
        let mut transaction = client.transaction()?;
        transaction.batch_execute("SET LOCAL statement_timeout = '1min'")?;
        let load = format!("SELECT {}{ARGUMENTS}", function(&mut transaction)?);
        let started = Instant::now();
        while started.elapsed() < LONGEST_SESSION && wanted() && !pieces.is_empty() {
            load_next(&mut transaction, &load, &mut pieces, room)?;
        }
        transaction.rollback()?;
        if pieces.is_empty() || !wanted() {
            return Ok(());
        }
        client.close()?;
        client = endpoint.connect_by_bytes(&database)?;
    }
}

/// The name of a function that loads blocks, for the length of `transaction`.
fn function(transaction: &mut Transaction) -> Result<String> {
    if !transaction.query_one("SELECT pg_is_in_recovery()", &[])?.try_get(0)? {
        transaction.batch_execute(DEFINE)?;
        return Ok("pg_temp.prewarm".into());
    }
    let why = "a standby needs CREATE EXTENSION pg_prewarm in that database, on its primary";
    let installed = transaction.query_opt(INSTALLED, &[])?;
    Ok(installed.ok_or_else(|| Error::Refused(why.into()))?.try_get(0)?)
}

fn load_next(
    transaction: &mut Transaction,
    load: &str,
    pieces: &mut VecDeque<Piece>,
    room: &mut i64,
) -> Result<()> {
    let Some(Piece { relation, blocks }) = pieces.pop_front() else { return Ok(()) };
    if *room <= 0 {
        return Err(Error::Refused("the buffers are full".into()));
    }
    let end = blocks.end.min(blocks.start + BLOCKS_A_CALL.min(*room));
    transaction.execute(load, &[&relation, &blocks.start, &(end - 1)])?;
    *room -= end - blocks.start;
    if end < blocks.end {
        pieces.push_front(Piece { relation, blocks: end..blocks.end });
    }
    Ok(())
}
