//! What puts a server's data, disk or memory at risk.

use super::finding::Outcome;
use super::finding::Severity::{Advice, Warning};
use super::host::HostEvidence;
use super::server::Check;
use super::server_evidence::ServerEvidence;
use crate::Bytes;

pub(super) const CHECKS: [(&str, Check); 6] = [
    ("fsync", fsync),
    ("full_page_writes", full_page_writes),
    ("autovacuum", autovacuum),
    ("inactive_slot", inactive_slot),
    ("work_mem", work_mem),
    ("backend_memory", backend_memory),
];

/// With less than a WAL file behind it, a slot's consumer may only be reconnecting.
const LEAST_HELD_WAL: Bytes = Bytes::mib(16);
const DEFAULT_WORK_MEM: Bytes = Bytes::mib(4);

fn must_be_on(server: &ServerEvidence, setting: &str, summary: &'static str) -> Outcome {
    if server.turned_off.iter().all(|it| it != setting) {
        return Outcome::Passed;
    }
    Warning.found(summary, format!("{setting} is off"), server.change(setting, "on", false))
}

fn fsync(server: &ServerEvidence, _: &HostEvidence) -> Outcome {
    must_be_on(server, "fsync", "A power cut or a crash of the host can corrupt the whole cluster.")
}

fn full_page_writes(server: &ServerEvidence, _: &HostEvidence) -> Outcome {
    let summary = "A crash can leave half-written pages that recovery cannot repair, unless the \
                   file system never tears a page, as ZFS does not.";
    must_be_on(server, "full_page_writes", summary)
}

fn autovacuum(server: &ServerEvidence, _: &HostEvidence) -> Outcome {
    let summary = "Without autovacuum tables bloat and statistics go stale, until a vacuum \
                   against wraparound is forced.";
    must_be_on(server, "autovacuum", summary)
}

fn inactive_slot(server: &ServerEvidence, _: &HostEvidence) -> Outcome {
    let slots: Vec<_> =
        server.inactive_slots.iter().filter(|slot| slot.held_wal >= LEAST_HELD_WAL).collect();
    let Some(largest) = slots.first() else { return Outcome::Passed };
    let held = slots.iter().map(|slot| format!("{} holds {}", slot.name, slot.held_wal.human()));
    if largest.held_wal > server.max_wal_size { Warning } else { Advice }.found(
        "A replication slot that nobody reads holds WAL, which can fill the disk.",
        format!("{}; max_wal_size is {}", Vec::from_iter(held).join(", "), server.max_wal_size),
        // PostgreSQL allows only letters, digits and `_` in a slot's name.
        format!(
            "Start its standby or subscriber. Only if that is gone for good, run in psql:\n\
             SELECT pg_drop_replication_slot('{}');",
            largest.name
        ),
    )
}

/// Few sessions sort at once, so only a sum far above memory counts.
fn work_mem(server: &ServerEvidence, host: &HostEvidence) -> Outcome {
    let ServerEvidence { work_mem, connections, max_connections, .. } = *server;
    let memory = host.memory();
    if memory == Bytes::ZERO {
        return Outcome::Unavailable("this host does not show how much memory it has".into());
    }
    let times = |count: u64| Bytes(work_mem.0.saturating_mul(count));
    let is_far_above = |count| times(count).0 > 2 * memory.0;
    if work_mem <= DEFAULT_WORK_MEM || !is_far_above(max_connections) {
        return Outcome::Passed;
    }
    let each = memory.saturating_sub(server.shared_buffers).0 / max_connections;
    let megabytes = each.max(DEFAULT_WORK_MEM.0) >> 20;
    if is_far_above(connections) { Warning } else { Advice }.found(
        "Sorts and hashes may take far more memory than there is, and one OOM kill restarts the server.",
        format!(
            "work_mem is {work_mem}: {} for max_connections ({max_connections}), and {} for the \
             {connections} that are open; the host has {}",
            times(max_connections).human(),
            times(connections).human(),
            memory.human()
        ),
        format!(
            "Lower it, and raise it with ALTER ROLE for those who need more. {}",
            server.change("work_mem", &format!("{megabytes}MB"), false)
        ),
    )
}

fn backend_memory(server: &ServerEvidence, _: &HostEvidence) -> Outcome {
    let Some(footprint) = &server.footprint else {
        return Outcome::Unavailable("its backends' memory cannot be read".into());
    };
    if !footprint.has_large_backend() {
        return Outcome::Passed;
    }
    if footprint.is_at_risk() { Warning } else { Advice }.found(
        "One backend holds much memory. If memory runs out, the kernel's kill restarts the server.",
        footprint.text(),
        format!(
            "Look the pid up in pg_stat_activity. With numasteerd running, this has such a query \
             cancelled before memory runs out:\n{}",
            server.numasteerctl("set memory.guard on")
        ),
    )
}
