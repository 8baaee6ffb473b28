//! What `doctor` looks for in a running PostgreSQL.

use std::time::Duration;

use super::Severity::{Advice, Warning};
use super::{HostEvidence, Outcome};
use crate::Bytes;
use crate::classes::crowding::Crowding;
use crate::host::hugepages::total;
use crate::status::SegmentStatus;

#[derive(Clone, Debug)]
pub struct ServerEvidence {
    pub name: String,
    /// `None` where its memory map is closed to us.
    pub segment: Option<SegmentStatus>,
    pub huge_pages: String,
    pub connections: u64,
    pub active_connections: u64,
    pub max_connections: u64,
    pub wal_buffers: Bytes,
    /// Times that a backend had to write WAL because the buffers were full.
    pub wal_buffers_full: u64,
    pub wal_records: u64,
    pub checkpoints: Checkpoints,
    pub max_wal_size: Bytes,
    pub track_counts: bool,
}

#[derive(Clone, Debug, Default)]
pub struct Checkpoints {
    pub timed: u64,
    pub requested: u64,
    pub counted_for: Duration,
    pub timeout: Duration,
}

type Check = fn(&ServerEvidence, &HostEvidence) -> Outcome;

pub(super) const CHECKS: [(&str, Check); 5] = [
    ("huge_pages", huge_pages),
    ("connections", connections),
    ("wal_buffers", wal_buffers),
    ("checkpoints", checkpoints),
    ("track_counts", track_counts),
];

fn huge_pages(server: &ServerEvidence, host: &HostEvidence) -> Outcome {
    let Some(segment) = &server.segment else {
        return Outcome::Unavailable(
            "only root and the server's owner can see its page size".into(),
        );
    };
    if segment.huge_pages || server.huge_pages == "off" {
        return Outcome::Passed;
    }
    let pages: u64 = host.pools.by_size.values().map(|pool| total(&pool.pages)).sum();
    let matters = pages > 0 || segment.size_bytes >= Bytes::gib(2);
    if matters { Warning } else { Advice }.found(
        "The server asked for huge pages and fell back to small ones.",
        format!(
            "huge_pages is {}; its {} segment is on {} pages; the pools hold {}",
            server.huge_pages,
            segment.size_bytes.human(),
            segment.page_size_bytes,
            host.pools.bytes().human()
        ),
        "Set `host.hugepages: auto` and huge_pages=on, then restart the server.",
    )
}

fn connections(server: &ServerEvidence, host: &HostEvidence) -> Outcome {
    let ServerEvidence { connections, active_connections: active, max_connections, .. } = server;
    let knee = 2 * host.cores() as u64;
    let severity = match () {
        () if *active > 2 * knee || *connections > 10 * knee => Warning,
        () if *connections > 4 * knee || *max_connections > (10 * knee).max(100) => Advice,
        () => return Outcome::Passed,
    };
    severity.found(
        "Connections far above 2 × cores spend their time on each other's locks.",
        format!(
            "{connections} open, {active} active, max_connections {max_connections}; 2 × cores is {knee}"
        ),
        "Put a pooler in front (`pools.pooler`); `numasteerctl bench sweep` finds the knee.",
    )
}

fn wal_buffers(server: &ServerEvidence, _: &HostEvidence) -> Outcome {
    let ServerEvidence { wal_buffers, wal_buffers_full: full, wal_records, .. } = server;
    let fills_often = *full >= 1000 && *full > wal_records / 100;
    if !fills_often && *wal_buffers >= Bytes::mib(16) {
        return Outcome::Passed;
    }
    let better = Bytes(wal_buffers.0 * 4).clamp(Bytes::mib(16), Bytes::gib(1));
    if fills_often { Warning } else { Advice }.found(
        "The WAL buffers are small: when they fill, backends write WAL while others wait.",
        format!(
            "wal_buffers is {wal_buffers}; they were full {full} times in {wal_records} records"
        ),
        format!("Raise wal_buffers to {better}, which takes a restart."),
    )
}

fn checkpoints(server: &ServerEvidence, _: &HostEvidence) -> Outcome {
    let Checkpoints { timed, requested, counted_for, timeout } = &server.checkpoints;
    let seconds = counted_for.as_secs();
    let evidence = format!(
        "{requested} requested and {timed} timed in {seconds} s; checkpoint_timeout is {} s, \
         max_wal_size {}",
        timeout.as_secs(),
        server.max_wal_size
    );
    let summary =
        "Checkpoints are frequent, and after each one every changed page is logged whole.";
    if *requested >= 5 && requested > timed {
        Warning.found(summary, evidence, "Raise max_wal_size until most checkpoints are timed.")
    } else if *timeout < Duration::from_secs(300) {
        Advice.found(summary, evidence, "Raise checkpoint_timeout to 5 minutes or more.")
    } else {
        Outcome::Passed
    }
}

fn track_counts(server: &ServerEvidence, _: &HostEvidence) -> Outcome {
    if server.track_counts {
        return Outcome::Passed;
    }
    Warning.found(
        "Without track_counts autovacuum stops, so tables bloat and statistics go stale.",
        "track_counts is off".into(),
        "Set track_counts=on and reload.",
    )
}

pub(super) fn crowding(found: &Crowding, cpus: usize) -> Outcome {
    let Crowding { long_queries, short_sessions, class } = found;
    Advice.found(
        "Long queries fill the CPUs, so short ones queue behind them.",
        format!("in one second, {long_queries:.1} long queries wanted {cpus} CPUs; sessions with short ones: {short_sessions}"),
        match class {
            Some(class) => format!("Add to the policy: {class}"),
            None => "Give the long ones a role or an application_name of their own, and that a low weight in `classes`.".into(),
        },
    )
}
