//! What `doctor` looks for in a running PostgreSQL.

use std::time::Duration;

use super::finding::Severity::{Advice, Warning};
use super::finding::{Outcome, set};
use super::host::HostEvidence;
use super::server_evidence::{Checkpoints, ServerEvidence, quoted};
use crate::Bytes;
use crate::classes::crowding::Crowding;
use crate::host::hugepages::total;
use crate::huge_pages::State;

pub(super) type Check = fn(&ServerEvidence, &HostEvidence) -> Outcome;

pub(super) const CHECKS: [(&str, Check); 6] = [
    ("huge_pages", huge_pages),
    ("connections", connections),
    ("wal_buffers", wal_buffers),
    ("checkpoints", checkpoints),
    ("track_counts", track_counts),
    ("crowding", crowding),
];

const NO_WAL_STATISTICS: &str = "the WAL that is written is counted from PostgreSQL 14 on";

fn huge_pages(server: &ServerEvidence, host: &HostEvidence) -> Outcome {
    if server.segment.is_none() {
        return Outcome::Unavailable(
            "only root and the server's owner can see its page size".into(),
        );
    }
    let Some(small) = server.small_pages() else { return Outcome::Passed };
    let has_pool = host.pools.by_size.values().any(|pool| total(&pool.pages) > 0);
    let transparent = format!(
        "{}\n{}",
        set("host.hugepages transparent"),
        server.numasteerctl("set memory.huge_pages auto")
    );
    let state = server.steered.as_ref().map(|it| it.huge_pages);
    let remedy = match () {
        () if matches!(state, Some(State::Collapsing | State::Held)) => {
            format!(
                "The daemon is at it. This says what holds the rest back:\n{}",
                server.numasteerctl("status")
            )
        }
        () if has_pool || small.needs_pool => {
            format!("Reserve them, and then restart the server. {}", set("host.hugepages auto"))
        }
        () if small.needs_restart => {
            format!("Do this, and then restart the server once; nothing is reserved. {transparent}")
        }
        () => format!("This takes no restart, and nothing is reserved. {transparent}"),
    };
    if has_pool || small.segment_bytes >= Bytes::gib(2) { Warning } else { Advice }.found(
        "The server asked for huge pages and fell back to small ones.",
        format!(
            "huge_pages is {}, and the pools hold {}; {}. Expected of huge pages: {}",
            server.huge_pages,
            host.pools.bytes().human(),
            small.evidence,
            small.expected
        ),
        remedy,
    )
}

/// `max_connections` is no evidence: slots that nobody uses cost next to nothing.
fn connections(server: &ServerEvidence, host: &HostEvidence) -> Outcome {
    let ServerEvidence { connections, active_connections: active, .. } = server;
    let knee = 2 * host.cores() as u64;
    let pooler_port = server.pooler_port;
    let severity = match () {
        () if *active > 2 * knee => Warning,
        () if *connections > (10 * knee).max(100) && pooler_port.is_none() => Advice,
        () => return Outcome::Passed,
    };
    severity.found(
        "Connections far above 2 × cores spend their time on each other's locks.",
        format!("{connections} open, {active} active; 2 × cores is {knee}"),
        match pooler_port {
            Some(port) => format!(
                "Send the clients that connect directly to port {port}. If none does, lower `pools.pooler.pool_size`."
            ),
            None => format!(
                "Put a pooler in front, and send clients to port 6432. With numasteerd running:\n{}",
                server.numasteerctl("set pools.pooler.port 6432")
            ),
        },
    )
}

fn wal_buffers(server: &ServerEvidence, _: &HostEvidence) -> Outcome {
    let Some(wal) = &server.wal else { return Outcome::Unavailable(NO_WAL_STATISTICS.into()) };
    let (size, full, records) = (server.wal_buffers, wal.buffers_full, wal.records);
    // One restore or bulk load fills them often, and the counters keep that for ever.
    let fills_often = wal.buffers_still_fill && full >= 1000 && full > records / 100;
    let postgresql_default = Bytes(server.shared_buffers.0 / 32).min(Bytes::mib(16));
    let better = Bytes(size.0 * 4).clamp(Bytes::mib(16), Bytes::gib(1));
    if better <= size || (!fills_often && size.0 >= postgresql_default.0 / 2) {
        return Outcome::Passed;
    }
    if fills_often { Warning } else { Advice }.found(
        "The WAL buffers are small: when they fill, backends write WAL while others wait.",
        format!("wal_buffers is {size}; they were full {full} times in {records} records"),
        server.change("wal_buffers", &better.to_string(), true),
    )
}

fn checkpoints(server: &ServerEvidence, _: &HostEvidence) -> Outcome {
    let Checkpoints { timed, requested, counted_for, timeout, completion_target } =
        server.checkpoints;
    let evidence = format!(
        "{requested} requested and {timed} timed in {} s; checkpoint_timeout is {} s, max_wal_size {}",
        counted_for.as_secs(),
        timeout.as_secs(),
        server.max_wal_size
    );
    let summary =
        "Checkpoints are frequent, and after each one every changed page is logged whole.";
    if requested >= 5 && requested > timed {
        let Some(wal) = &server.wal else { return Outcome::Unavailable(NO_WAL_STATISTICS.into()) };
        // PostgreSQL requests one each time that this much has been written.
        let distance = server.max_wal_size.0 as f64 / (1.0 + completion_target);
        let rate = wal.bytes.0 as f64 / wal.counted_for.as_secs_f64().max(1.0);
        let between_timed = rate * timeout.as_secs_f64();
        if between_timed > distance && wal.bytes.0 as f64 >= 5.0 * distance {
            let enough = 2.0 * between_timed * (1.0 + completion_target);
            let enough = Bytes::gib((enough / Bytes::gib(1).0 as f64).ceil() as u64);
            let change = server.change("max_wal_size", &format!("{}GB", enough.0 >> 30), false);
            return Warning.found(
                summary,
                format!("{evidence}; {} of WAL were written", wal.bytes.human()),
                format!("Raise max_wal_size, if the disk has room for that much WAL. {change}"),
            );
        }
    }
    if timeout < Duration::from_secs(300) {
        return Advice.found(summary, evidence, server.change("checkpoint_timeout", "5min", false));
    }
    Outcome::Passed
}

fn track_counts(server: &ServerEvidence, _: &HostEvidence) -> Outcome {
    if server.track_counts {
        return Outcome::Passed;
    }
    Warning.found(
        "Without track_counts autovacuum stops, so tables bloat and statistics go stale.",
        "track_counts is off".into(),
        server.change("track_counts", "on", false),
    )
}

/// The installed policy has `weights: off`, under which a class does nothing.
fn crowding(server: &ServerEvidence, _: &HostEvidence) -> Outcome {
    let Some(Crowding { long_queries, short_sessions, class }) = &server.crowding else {
        return Outcome::Passed;
    };
    let cpus = server.cpus;
    let remedy = match (class, &server.steered) {
        (None, _) => {
            "Give the long ones a role or an application_name of their own, and run `doctor` again."
                .into()
        }
        // Another list would replace them.
        (Some(class), _) if server.has_classes => format!(
            "See that the policy has `weights: on`, and put this first among its `classes`:\n{}",
            class.entry()
        ),
        (Some(class), None) => format!("Add to the policy: \nweights: on\n{class}"),
        (Some(class), Some(_)) => format!(
            "Give them a low weight:\nnumasteerctl set weights on\n{}",
            server
                .numasteerctl(&format!("set classes {}", quoted(&format!("[{}]", class.entry()))))
        ),
    };
    Advice.found(
        "Long queries fill the CPUs, so short ones queue behind them.",
        format!("in one second, {long_queries:.1} long queries wanted {cpus} CPUs; sessions with short ones: {short_sessions}"),
        remedy,
    )
}
