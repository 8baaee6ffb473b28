//! `doctor`

use std::path::Path;
use std::time::Duration;

use anyhow::{Result, bail};
use numasteer_linux::steering::maps::Segment;
use numasteer_linux::tuning::evidence;
use numasteer_model::Bytes;
use numasteer_model::host::doctor::{Checkpoints, Review, ServerEvidence, Severity, Unavailable};
use numasteer_model::text::printable;
use numasteer_postgres::discover::{self, Postmaster};

use super::Session;
use super::render::wrapped;
use crate::output;

const SERVER: &str = "
    SELECT current_setting('huge_pages') AS huge_pages,
           current_setting('track_counts')::bool AS track_counts,
           current_setting('server_version_num')::int8 AS version,
           current_setting('max_connections')::int8 AS max_connections,
           pg_size_bytes(current_setting('wal_buffers')) AS wal_buffers,
           pg_size_bytes(current_setting('max_wal_size')) AS max_wal_size,
           extract(epoch FROM current_setting('checkpoint_timeout')::interval)::int8 AS timeout,
           wal_buffers_full, wal_records, connections, active
    FROM pg_stat_wal,
         (SELECT count(*) AS connections, count(*) FILTER (WHERE state = 'active') AS active
          FROM pg_stat_activity
          WHERE backend_type = 'client backend' AND pid <> pg_backend_pid()) AS clients";
const COUNTED_FOR: &str =
    "extract(epoch FROM now() - coalesce(stats_reset, pg_postmaster_start_time()))::int8";

pub fn run(session: &Session, data_dir: Option<&Path>) -> Result<()> {
    let host = evidence::gather(&session.root)?;
    let servers = match data_dir {
        Some(dir) => match Postmaster::of(&std::path::absolute(dir)?)? {
            Some(server) => vec![server],
            None => bail!("no server runs in {}", dir.display()),
        },
        None if session.root.is_live() => discover::running_clusters(),
        None => Vec::new(),
    };
    let (mut examined, mut unavailable) = (Vec::new(), Vec::new());
    let mut missing =
        |subject, reason| unavailable.push(Unavailable { check: "postgresql", subject, reason });
    for server in &servers {
        match examine(server) {
            Ok(evidence) => examined.push(evidence),
            Err(error) => missing(server.data_dir.display().to_string(), format!("{error:#}")),
        }
    }
    if servers.is_empty() {
        let live = session.root.is_live();
        let reason =
            if live { "no server runs that this user can see" } else { "the host is a capture" };
        missing("host".into(), reason.into());
    }
    let mut review = Review::of(&host, &examined);
    review.unavailable.extend(unavailable);
    Ok(output::show(session.options, &review, text)?)
}

fn examine(server: &Postmaster) -> Result<ServerEvidence> {
    let mut client = server.endpoint().connect_anywhere()?;
    let row = client.query_one(SERVER, &[])?;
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
    Ok(ServerEvidence {
        name: server.data_dir.display().to_string(),
        segment: Segment::find(server.pid).ok().as_ref().map(Segment::status),
        huge_pages: row.try_get("huge_pages")?,
        connections: number("connections")?,
        active_connections: number("active")?,
        max_connections: number("max_connections")?,
        wal_buffers: Bytes(number("wal_buffers")?),
        wal_buffers_full: number("wal_buffers_full")?,
        wal_records: number("wal_records")?,
        checkpoints: Checkpoints {
            timed: counted(0)?,
            requested: counted(1)?,
            counted_for: Duration::from_secs(counted(2)?),
            timeout: Duration::from_secs(number("timeout")?),
        },
        max_wal_size: Bytes(number("max_wal_size")?),
        track_counts: row.try_get("track_counts")?,
    })
}

fn text(review: &Review) -> String {
    let mut text = String::new();
    for finding in &review.findings {
        let severity = if finding.severity == Severity::Warning { "WARNING" } else { "advice " };
        text += &format!("{severity}  {} ({})\n", finding.check, printable(&finding.subject));
        text += &wrapped("  ", finding.summary);
        text += &wrapped("  Evidence: ", &finding.evidence);
        text += &(wrapped("  Remedy:   ", &finding.remedy) + "\n");
    }
    for Unavailable { check, subject, reason } in &review.unavailable {
        text += &wrapped("Not checked: ", &format!("{check} ({subject}): {reason}"));
    }
    format!("{text}Findings: {}. Checks passed: {}.", review.findings.len(), review.passed.len())
}
