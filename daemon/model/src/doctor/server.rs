//! What `doctor` looks for in a running PostgreSQL.

use std::time::Duration;

use super::Severity::{Advice, Warning};
use super::{HostEvidence, Outcome, set};
use crate::classes::crowding::Crowding;
use crate::host::hugepages::total;
use crate::status::SegmentStatus;
use crate::{Bytes, ClusterName};

#[derive(Clone, Debug, Default)]
pub struct ServerEvidence {
    pub name: String,
    /// `None` where its memory map is closed to us.
    pub segment: Option<SegmentStatus>,
    pub huge_pages: String,
    pub connections: u64,
    /// Those that run, or wait for a lock or the disk.
    pub active_connections: u64,
    pub shared_buffers: Bytes,
    pub wal_buffers: Bytes,
    /// `None` before PostgreSQL 14.
    pub wal: Option<WalWritten>,
    pub checkpoints: Checkpoints,
    pub max_wal_size: Bytes,
    pub track_counts: bool,
    /// The settings that `ALTER SYSTEM` cannot change, since its command line has them.
    pub on_command_line: Vec<String>,
    /// Where our first pooler listens. Poolers run on without the daemon.
    pub pooler_port: Option<u16>,
    /// `None` unless a daemon runs that has this server.
    pub steered: Option<Steered>,
}

/// From `pg_stat_wal`.
#[derive(Clone, Debug, Default)]
pub struct WalWritten {
    pub bytes: Bytes,
    pub records: u64,
    /// Times that a backend had to write WAL because the buffers were full.
    pub buffers_full: u64,
    /// Whether that also happened while `doctor` watched.
    pub buffers_still_fill: bool,
    pub counted_for: Duration,
}

#[derive(Clone, Debug, Default)]
pub struct Checkpoints {
    pub timed: u64,
    /// By the volume of WAL, but also by each restart, base backup and `CHECKPOINT`.
    pub requested: u64,
    pub counted_for: Duration,
    pub timeout: Duration,
    pub completion_target: f64,
}

/// What the daemon does for a server.
#[derive(Clone, Debug, Default)]
pub struct Steered {
    /// Set under a policy that has `clusters`.
    pub cluster: Option<ClusterName>,
    pub is_launched: bool,
    pub has_classes: bool,
}

type Check = fn(&ServerEvidence, &HostEvidence) -> Outcome;

pub(super) const CHECKS: [(&str, Check); 5] = [
    ("huge_pages", huge_pages),
    ("connections", connections),
    ("wal_buffers", wal_buffers),
    ("checkpoints", checkpoints),
    ("track_counts", track_counts),
];

const NO_WAL_STATISTICS: &str = "the WAL that is written is counted from PostgreSQL 14 on";

impl ServerEvidence {
    /// The command, aimed at this server's cluster.
    fn numasteerctl(&self, arguments: &str) -> String {
        match self.steered.as_ref().and_then(|it| it.cluster.as_ref()) {
            Some(name) => format!("numasteerctl --cluster={} {arguments}", quoted(name.as_str())),
            None => format!("numasteerctl {arguments}"),
        }
    }

    /// The remedy that changes one of its settings, wherever that comes from.
    fn change(&self, setting: &str, value: &str, needs_restart: bool) -> String {
        let alter = format!("ALTER SYSTEM SET {setting} = '{value}';");
        if !self.on_command_line.iter().any(|it| it == setting) {
            match needs_restart {
                true => format!("Run this in psql, and restart the server:\n{alter}"),
                false => format!("Run in psql:\n{alter}\nSELECT pg_reload_conf();"),
            }
        } else if self.steered.as_ref().is_some_and(|it| it.is_launched) {
            let set = self.numasteerctl(&format!("set engine.settings.{setting} {value}"));
            format!("This restarts the server:\n{set}\n{}", self.numasteerctl("engine restart"))
        } else {
            format!("It is on the server's command line: make it {value} there, and restart.")
        }
    }
}

/// One word for a shell.
fn quoted(text: &str) -> String {
    format!("'{}'", text.replace('\'', r"'\''"))
}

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
        format!("Reserve them, and then restart the server. {}", set("host.hugepages auto")),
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
pub(super) fn crowding(found: &Crowding, server: &ServerEvidence, cpus: usize) -> Outcome {
    let Crowding { long_queries, short_sessions, class } = found;
    let remedy = match (class, &server.steered) {
        (None, _) => {
            "Give the long ones a role or an application_name of their own, and run `doctor` again."
                .into()
        }
        (Some(class), None) => format!("Add to the policy: \nweights: on\n{class}"),
        // `set classes` would replace them.
        (Some(class), Some(Steered { has_classes: true, .. })) => format!(
            "See that the policy has `weights: on`, and put this first among its `classes`:\n{}",
            class.entry()
        ),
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
