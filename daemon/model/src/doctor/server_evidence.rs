//! What is known of a running PostgreSQL, and how one of its settings is changed.

use std::time::Duration;

use super::small_pages::SmallPages;
use crate::classes::crowding::Crowding;
use crate::huge_pages::{State, Usage};
use crate::memory_guard::Footprint;
use crate::status::SegmentStatus;
use crate::{Bytes, ClusterName};

#[derive(Clone, Debug, Default)]
pub struct ServerEvidence {
    pub name: String,
    /// `None` where its memory map is closed to us.
    pub segment: Option<SegmentStatus>,
    pub pages: Usage,
    pub huge_pages: String,
    pub max_connections: u64,
    pub connections: u64,
    /// Those that run, or wait for a lock or the disk.
    pub active_connections: u64,
    pub shared_buffers: Bytes,
    pub wal_buffers: Bytes,
    /// `None` before PostgreSQL 14.
    pub wal: Option<WalWritten>,
    pub checkpoints: Checkpoints,
    pub max_wal_size: Bytes,
    pub work_mem: Bytes,
    /// `None` where its backends' memory cannot be read.
    pub footprint: Option<Footprint>,
    /// Those of [`Self::SAFEGUARDS`] that are off.
    pub turned_off: Vec<String>,
    pub track_counts: bool,
    /// The one that holds most WAL first.
    pub inactive_slots: Vec<InactiveSlot>,
    /// `None` where long queries crowd nobody out, or have a low weight already.
    pub crowding: Option<Crowding>,
    /// The CPUs that it may use.
    pub cpus: usize,
    /// Whether its policy has a `classes` list, which another would replace.
    pub has_classes: bool,
    /// The settings that `ALTER SYSTEM` cannot change, since its command line has them.
    pub on_command_line: Vec<String>,
    /// Where our first pooler listens. Poolers run on without the daemon.
    pub pooler_port: Option<u16>,
    /// `None` unless a daemon runs that has this server.
    pub steered: Option<Steered>,
}

#[derive(Clone, Debug, Default)]
pub struct InactiveSlot {
    pub name: String,
    pub held_wal: Bytes,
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
    pub huge_pages: State,
}

impl ServerEvidence {
    pub const SAFEGUARDS: [&str; 3] = ["fsync", "full_page_writes", "autovacuum"];

    /// `None` if its segment is on huge pages, is meant not to be, or cannot be seen.
    pub fn small_pages(&self) -> Option<SmallPages> {
        let segment = self.segment.as_ref().filter(|_| self.huge_pages != "off")?;
        // On several nodes, the daemon may keep pages small on purpose.
        let is_done = self.steered.as_ref().is_some_and(|it| it.huge_pages == State::Done);
        SmallPages::of(segment, &self.pages).filter(|_| !is_done)
    }

    /// The command, aimed at this server's cluster.
    pub(super) fn numasteerctl(&self, arguments: &str) -> String {
        match self.steered.as_ref().and_then(|it| it.cluster.as_ref()) {
            Some(name) => format!("numasteerctl --cluster={} {arguments}", quoted(name.as_str())),
            None => format!("numasteerctl {arguments}"),
        }
    }

    /// The remedy that changes one of its settings, wherever that comes from.
    pub(super) fn change(&self, setting: &str, value: &str, needs_restart: bool) -> String {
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
pub(super) fn quoted(text: &str) -> String {
    format!("'{}'", text.replace('\'', r"'\''"))
}
