//! What one server says of itself.

use std::time::Duration;

use anyhow::Result;
use numasteer_controllers::{huge_pages, memory_guard};
use numasteer_linux::steering::maps::Segment;
use numasteer_model::Bytes;
use numasteer_model::doctor::{Checkpoints, InactiveSlot, ServerEvidence, Unavailable, WalWritten};
use numasteer_postgres::discover::Postmaster;
use numasteer_postgres::sql::{self, Endpoint};
use postgres::Client;

/// System V memory takes no huge pages. A session that sleeps or waits for its client is not active.
const SERVER: &str = "
    SELECT CASE current_setting('shared_memory_type') WHEN 'mmap' THEN current_setting('huge_pages')
           ELSE 'off' END AS huge_pages,
           current_setting('track_counts')::bool AS track_counts,
           array(SELECT name FROM unnest($2::text[]) AS name
                 WHERE NOT current_setting(name)::bool) AS turned_off,
           current_setting('max_connections')::int8 AS max_connections,
           pg_size_bytes(current_setting('work_mem')) AS work_mem,
           current_setting('server_version_num')::int8 AS version,
           pg_size_bytes(current_setting('shared_buffers')) AS shared_buffers,
           pg_size_bytes(current_setting('wal_buffers')) AS wal_buffers,
           pg_size_bytes(current_setting('max_wal_size')) AS max_wal_size,
           extract(epoch FROM current_setting('checkpoint_timeout')::interval)::int8 AS timeout,
           current_setting('checkpoint_completion_target')::float8 AS completion_target,
           array(SELECT name FROM pg_settings WHERE source = 'command line') AS on_command_line,
           pg_has_role('pg_read_all_stats', 'USAGE') AS sees_all, connections, active
    FROM (SELECT count(*) AS connections,
                 count(*) FILTER (WHERE state = 'active' AND coalesce(wait_event_type, '')
                                  NOT IN ('Client', 'Extension', 'Timeout')) AS active
          FROM pg_stat_activity
          WHERE backend_type = 'client backend' AND pid <> pg_backend_pid()
            AND application_name <> $1) AS clients";
/// On a standby, a slot that follows the primary's is always inactive.
const INACTIVE_SLOTS: &str = "
    SELECT slot_name::text, greatest(0, pg_wal_lsn_diff(
               CASE WHEN pg_is_in_recovery() THEN pg_last_wal_replay_lsn()
                    ELSE pg_current_wal_lsn() END, restart_lsn))::int8
    FROM pg_replication_slots AS slot
    WHERE NOT active AND restart_lsn IS NOT NULL
      AND NOT (pg_is_in_recovery() AND to_jsonb(slot) @> '{\"synced\": true}')
    ORDER BY 2 DESC";
const COUNTED_FOR: &str =
    "extract(epoch FROM now() - coalesce(stats_reset, pg_postmaster_start_time()))::int8";

/// Adds to `gaps` the checks for which this server or this role has too little to show.
pub fn examine(
    server: &Postmaster,
    endpoint: &Endpoint,
    gaps: &mut Vec<Unavailable>,
) -> Result<ServerEvidence> {
    let name = server.data_dir.display().to_string();
    // Our other sessions have a work_mem of their own.
    let mut client = endpoint.connect_to_read_settings()?;
    let row = client.query_one(SERVER, &[&sql::APPLICATION, &&ServerEvidence::SAFEGUARDS[..]])?;
    let number = |name: &str| row.try_get::<_, i64>(name).map(i64::unsigned_abs);
    let query = match number("version")? {
        170_000.. => {
            format!("SELECT num_timed, num_requested, {COUNTED_FOR} FROM pg_stat_checkpointer")
        }
        _ => format!(
            "SELECT checkpoints_timed, checkpoints_req, {COUNTED_FOR} FROM pg_stat_bgwriter"
        ),
    };
    let checkpoints = client.query_one(&query, &[])?;
    let counted = |column: usize| checkpoints.try_get::<_, i64>(column).map(i64::unsigned_abs);
    let wal = (number("version")? >= 140_000).then(|| wal_written(&mut client)).transpose()?;
    if !row.try_get("sees_all")? {
        let reason = "this role cannot see other sessions: grant it pg_read_all_stats".into();
        gaps.push(Unavailable { check: "connections", subject: name.clone(), reason });
    }
    let pages = huge_pages::inspect(server.pid).ok();
    let segment = Segment::find(server.pid).ok().filter(|_| pages.is_some());
    Ok(ServerEvidence {
        name,
        segment: segment.as_ref().map(Segment::status),
        pages: pages.unwrap_or_default(),
        max_connections: number("max_connections")?,
        work_mem: Bytes(number("work_mem")?),
        footprint: memory_guard::inspect(server.pid).ok(),
        turned_off: row.try_get("turned_off")?,
        inactive_slots: inactive_slots(&mut client)?,
        huge_pages: row.try_get("huge_pages")?,
        connections: number("connections")?,
        active_connections: number("active")?,
        shared_buffers: Bytes(number("shared_buffers")?),
        wal_buffers: Bytes(number("wal_buffers")?),
        wal,
        checkpoints: Checkpoints {
            timed: counted(0)?,
            requested: counted(1)?,
            counted_for: Duration::from_secs(counted(2)?),
            timeout: Duration::from_secs(number("timeout")?),
            completion_target: row.try_get("completion_target")?,
        },
        max_wal_size: Bytes(number("max_wal_size")?),
        track_counts: row.try_get("track_counts")?,
        on_command_line: row.try_get("on_command_line")?,
        ..ServerEvidence::default()
    })
}

pub fn wal_written(client: &mut Client) -> Result<WalWritten> {
    let query = format!(
        "SELECT wal_bytes::int8, wal_records, wal_buffers_full, {COUNTED_FOR} FROM pg_stat_wal"
    );
    let row = client.query_one(&query, &[])?;
    let number = |column: usize| row.try_get::<_, i64>(column).map(i64::unsigned_abs);
    Ok(WalWritten {
        bytes: Bytes(number(0)?),
        records: number(1)?,
        buffers_full: number(2)?,
        buffers_still_fill: false,
        counted_for: Duration::from_secs(number(3)?),
    })
}

fn inactive_slots(client: &mut Client) -> Result<Vec<InactiveSlot>> {
    let slot = |row: postgres::Row| {
        let held_wal = Bytes(row.try_get::<_, i64>(1)?.unsigned_abs());
        Ok(InactiveSlot { name: row.try_get(0)?, held_wal })
    };
    client.query(INACTIVE_SLOTS, &[])?.into_iter().map(slot).collect()
}
