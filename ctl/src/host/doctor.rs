//! `doctor`

use std::path::Path;
use std::time::Duration;

use anyhow::{Result, bail};
use numasteer_linux::steering::maps::Segment;
use numasteer_linux::steering::{affinity, features};
use numasteer_linux::tuning::evidence;
use numasteer_model::Bytes;
use numasteer_model::classes::{Weight, crowding};
use numasteer_model::host::doctor::{Checkpoints, Review, ServerEvidence, Severity, Unavailable};
use numasteer_model::protocol::{Overview, Request};
use numasteer_model::text::printable;
use numasteer_postgres::activity;
use numasteer_postgres::discover::{self, Postmaster};
use numasteer_postgres::sql::policy_role;

use super::Session;
use super::render::wrapped;
use crate::live::client;
use crate::output;

const SERVER: &str = "
    SELECT current_setting('huge_pages') AS huge_pages,
           current_setting('track_counts')::bool AS track_counts,
           current_setting('server_version_num')::int8 AS version,
           current_setting('max_connections')::int8 AS max_connections,
           pg_size_bytes(current_setting('wal_buffers')) AS wal_buffers,
           pg_size_bytes(current_setting('max_wal_size')) AS max_wal_size,
           extract(epoch FROM current_setting('checkpoint_timeout')::interval)::int8 AS timeout,
           pg_has_role('pg_read_all_stats', 'USAGE') AS sees_all, connections, active
    FROM (SELECT count(*) AS connections, count(*) FILTER (WHERE state = 'active') AS active
          FROM pg_stat_activity
          WHERE backend_type = 'client backend' AND pid <> pg_backend_pid()) AS clients";
const WAL: &str = "SELECT wal_buffers_full, wal_records FROM pg_stat_wal";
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
    let ask = || client::call_if_running(&session.options.socket, &Request::Status).ok().flatten();
    let daemon: Option<Overview> = if servers.is_empty() { None } else { ask() };
    let (mut examined, mut unavailable, mut gaps) = (Vec::new(), Vec::new(), Vec::new());
    let mut missing =
        |subject, reason| unavailable.push(Unavailable { check: "postgresql", subject, reason });
    let mut studies = Vec::new();
    for server in &servers {
        let role =
            policy_role(server, daemon.as_ref().map(|it| &it.status), &session.options.state_dir);
        match examine(server, role.as_deref(), &mut gaps) {
            Ok(evidence) => {
                let endpoint = server.endpoint().with_role(role.as_deref());
                studies.push((server, std::thread::spawn(|| activity::study(endpoint))));
                examined.push(evidence);
            }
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
    if session.root.is_live() {
        review.add_kernel(&features::missing());
    }
    for (server, study) in studies {
        let looks = study.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
        let subject = server.data_dir.display().to_string();
        match looks.and_then(|looks| Ok((looks, affinity::get(server.pid)?.len()))) {
            Ok((looks, cpus)) => {
                let found = crowding::find(&looks, cpus)
                    .filter(|_| !has_low_class_at_work(daemon.as_ref(), server));
                review.add_crowding(&subject, found.as_ref(), cpus);
            }
            Err(why) => {
                gaps.push(Unavailable { check: "crowding", subject, reason: why.to_string() })
            }
        }
    }
    gaps.into_iter().for_each(|gap| review.withdraw(gap));
    review.unavailable.extend(unavailable);
    Ok(output::show(session.options, &review, text)?)
}

/// Whether the daemon holds most of a server's CPU time down already.
fn has_low_class_at_work(daemon: Option<&Overview>, server: &Postmaster) -> bool {
    let mut clusters = daemon.iter().flat_map(|it| &it.clusters);
    clusters.any(|it| {
        let running = |is_low: bool| -> f64 {
            let classes =
                it.classes.iter().filter(|class| (class.weight < Weight::PLAIN) == is_low);
            classes.filter_map(|class| Some(class.running? + class.waiting.unwrap_or(0.0))).sum()
        };
        it.report.engine.pid == Some(server.pid)
            && it.weights.by.is_some()
            && running(true) > running(false)
    })
}

/// Adds to `gaps` the checks for which this server or this role has too little to show.
fn examine(
    server: &Postmaster,
    role: Option<&str>,
    gaps: &mut Vec<Unavailable>,
) -> Result<ServerEvidence> {
    let name = server.data_dir.display().to_string();
    let mut client = server.endpoint().with_role(role).connect_briefly()?;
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
    let mut lacks = |check, reason: &str| {
        gaps.push(Unavailable { check, subject: name.clone(), reason: reason.into() });
    };
    let (wal_buffers_full, wal_records): (i64, i64) = if number("version")? >= 140_000 {
        let wal = client.query_one(WAL, &[])?;
        (wal.try_get(0)?, wal.try_get(1)?)
    } else {
        lacks("wal_buffers", "how often they fill is counted from PostgreSQL 14 on");
        (0, 0)
    };
    if !row.try_get("sees_all")? {
        lacks("connections", "this role cannot see other sessions: grant it pg_read_all_stats");
    }
    Ok(ServerEvidence {
        name,
        segment: Segment::find(server.pid).ok().as_ref().map(Segment::status),
        huge_pages: row.try_get("huge_pages")?,
        connections: number("connections")?,
        active_connections: number("active")?,
        max_connections: number("max_connections")?,
        wal_buffers: Bytes(number("wal_buffers")?),
        wal_buffers_full: wal_buffers_full.unsigned_abs(),
        wal_records: wal_records.unsigned_abs(),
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
