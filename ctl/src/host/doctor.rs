//! `doctor`

use std::path::Path;
use std::time::Duration;

use anyhow::{Result, bail};
use numasteer_controllers::host::evidence;
use numasteer_controllers::poolers::pgbouncer::{Orders, keeper};
use numasteer_linux::steering::maps::Segment;
use numasteer_linux::steering::{affinity, features};
use numasteer_model::Bytes;
use numasteer_model::classes::{Weight, crowding};
use numasteer_model::doctor::{
    Checkpoints, Review, ServerEvidence, Severity, Steered, Unavailable, WalWritten,
};
use numasteer_model::policy::EngineMode;
use numasteer_model::protocol::Request;
use numasteer_model::status::Status;
use numasteer_model::text::printable;
use numasteer_postgres::discover::{self, Postmaster};
use numasteer_postgres::sql::{self, Endpoint, policy_role};
use numasteer_postgres::{activity, lineup};
use postgres::Client;

use super::render::wrapped;
use super::session::Session;
use crate::live::client;
use crate::output;

/// System V memory takes no huge pages. A session that sleeps or waits for its client is not active.
const SERVER: &str = "
    SELECT CASE current_setting('shared_memory_type') WHEN 'mmap' THEN current_setting('huge_pages')
           ELSE 'off' END AS huge_pages,
           current_setting('track_counts')::bool AS track_counts,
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
    let daemon: Option<Status> = if servers.is_empty() { None } else { ask() };
    let (mut examined, mut unavailable, mut gaps) = (Vec::new(), Vec::new(), Vec::new());
    let mut missing =
        |subject, reason| unavailable.push(Unavailable { check: "postgresql", subject, reason });
    let mut studies = Vec::new();
    for server in &servers {
        let role = policy_role(server, daemon.as_ref(), &session.options.state_dir);
        let endpoint = server.endpoint().with_role(role.as_deref());
        match examine(server, &endpoint, &mut gaps) {
            Ok(evidence) => {
                let studied = endpoint.clone();
                studies.push((server, endpoint, std::thread::spawn(|| activity::study(studied))));
                examined.push(ServerEvidence {
                    pooler_port: pooler_port(daemon.as_ref(), server, &session.options.state_dir),
                    steered: steered(daemon.as_ref(), server),
                    ..evidence
                });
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
    let mut crowdings = Vec::new();
    for ((server, endpoint, study), evidence) in studies.into_iter().zip(&mut examined) {
        let looks = study.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
        if let Some(wal) = &mut evidence.wal {
            let later = endpoint.connect_briefly().map_err(Into::into);
            let later = later.and_then(|mut client| wal_written(&mut client));
            wal.buffers_still_fill = later.is_ok_and(|it| it.buffers_full > wal.buffers_full);
        }
        crowdings.push(looks.and_then(|looks| {
            let cpus = affinity::get(server.pid)?.len();
            let found = crowding::find(&looks, cpus);
            Ok((found.filter(|_| !has_low_class_at_work(daemon.as_ref(), server)), cpus))
        }));
    }
    let mut review = Review::of(&host, &examined);
    if session.root.is_live() {
        review.add_kernel(&features::missing());
    }
    for (evidence, crowding) in examined.iter().zip(crowdings) {
        match crowding {
            Ok((found, cpus)) => review.add_crowding(evidence, found.as_ref(), cpus),
            Err(why) => {
                let subject = evidence.name.clone();
                gaps.push(Unavailable { check: "crowding", subject, reason: why.to_string() })
            }
        }
    }
    gaps.into_iter().for_each(|gap| review.withdraw(gap));
    review.unavailable.extend(unavailable);
    Ok(output::show(session.options, &review, text)?)
}

fn steered(daemon: Option<&Status>, server: &Postmaster) -> Option<Steered> {
    let Status { clusters, has_clusters, .. } = daemon?;
    let cluster = clusters.iter().find(|it| it.engine.pid == Some(server.pid))?;
    Some(Steered {
        cluster: has_clusters.then(|| cluster.name.clone()),
        is_launched: cluster.engine.mode == EngineMode::Launch,
        has_classes: !cluster.classes.is_empty(),
    })
}

fn pooler_port(daemon: Option<&Status>, server: &Postmaster, state_dir: &Path) -> Option<u16> {
    if let Some(Status { clusters, .. }) = daemon {
        let cluster = clusters.iter().find(|it| it.engine.pid == Some(server.pid))?;
        return Some(cluster.poolers.first()?.port);
    }
    let kept = lineup::state_dirs(state_dir).into_iter().filter(|dir| keeper::find(dir).is_some());
    let mut orders = kept.filter_map(|dir| Orders::load(&dir).ok()?);
    Some(orders.find(|it| it.data_dir.as_ref() == Some(&server.data_dir))?.policy.port)
}

/// Whether the daemon holds most of a server's CPU time down already.
fn has_low_class_at_work(daemon: Option<&Status>, server: &Postmaster) -> bool {
    let mut clusters = daemon.iter().flat_map(|it| &it.clusters);
    clusters.any(|it| {
        let running = |is_low: bool| -> f64 {
            let classes =
                it.classes.iter().filter(|class| (class.weight < Weight::PLAIN) == is_low);
            classes.filter_map(|class| Some(class.running? + class.waiting.unwrap_or(0.0))).sum()
        };
        it.engine.pid == Some(server.pid)
            && it.weights.by.is_some()
            && running(true) > running(false)
    })
}

/// Adds to `gaps` the checks for which this server or this role has too little to show.
fn examine(
    server: &Postmaster,
    endpoint: &Endpoint,
    gaps: &mut Vec<Unavailable>,
) -> Result<ServerEvidence> {
    let name = server.data_dir.display().to_string();
    let mut client = endpoint.connect_briefly()?;
    let row = client.query_one(SERVER, &[&sql::APPLICATION])?;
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
    Ok(ServerEvidence {
        name,
        segment: Segment::find(server.pid).ok().as_ref().map(Segment::status),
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
        pooler_port: None,
        steered: None,
    })
}

fn wal_written(client: &mut Client) -> Result<WalWritten> {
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

fn text(review: &Review) -> String {
    let mut text = String::new();
    for finding in &review.findings {
        let severity = if finding.severity == Severity::Warning { "WARNING" } else { "advice " };
        text += &format!("{severity}  {} ({})\n", finding.check, printable(&finding.subject));
        text += &wrapped("  ", finding.summary);
        text += &wrapped("  Evidence: ", &finding.evidence);
        let mut remedy = finding.remedy.lines();
        text += &wrapped("  Remedy:   ", remedy.next().unwrap_or_default().trim_end());
        // Neither wrapped nor indented, so that they can be pasted into a shell or a YAML file.
        text.extend(remedy.map(|line| printable(line) + "\n"));
        text += "\n";
    }
    for Unavailable { check, subject, reason } in &review.unavailable {
        text += &wrapped("Not checked: ", &format!("{check} ({subject}): {reason}"));
    }
    format!("{text}Findings: {}. Checks passed: {}.", review.findings.len(), review.passed.len())
}
