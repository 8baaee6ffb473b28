//! What a standby needs to know of its primary, and why it may not have one.

use std::collections::BTreeSet;

use numasteer_linux::Context;
use numasteer_linux::steering::process;
use numasteer_model::Bytes;
use numasteer_model::policy::ClusterPolicy;
use numasteer_model::standby::lineage::Position;
use numasteer_model::standby::room::{self, Memory, Places};
use numasteer_model::standby::{Lsn, files};
use numasteer_postgres::discover::Postmaster;
use numasteer_postgres::settings::{Settings, on_command_line};
use numasteer_postgres::{Error, Result};
use postgres::Client;

use super::inherited::{FILES, LIMITS};
use super::{APPLICATION, contents, slot};

#[derive(Clone, Debug, PartialEq)]
pub struct Primary {
    pub server: Postmaster,
    /// Its socket directory or address.
    pub host: String,
    /// Those of its files and its command line.
    pub(super) settings: Settings,
    pub system_id: i64,
    /// A standby that needs anything earlier can never catch up.
    pub oldest_wal: Lsn,
    pub max_wal_size: Bytes,
    pub(super) segment_size: Bytes,
    slots: Places,
    senders: Places,
    shared_memory: Bytes,
    shared_buffers: Bytes,
    objection: Option<String>,
}

impl Primary {
    /// As the server's owner: copying and streaming take more than `sql_user` has.
    pub fn primary_facts(server: &Postmaster) -> Result<Self> {
        let endpoint = server.endpoint();
        let host = endpoint.host_for_programs()?.filter(|_| server.bin_dir.is_absolute());
        let host = host.and_then(|host| host.into_string().ok()).ok_or_else(|| {
            Error::Refused(
                "the primary is in a container, whose programs are not ours to run".into(),
            )
        })?;
        let client = &mut endpoint.connect_briefly()?;
        let about = client.query_one(
            "SELECT (SELECT system_identifier FROM pg_control_system()) AS system_id,
                    (SELECT min(substr(name, 9)) FROM pg_ls_waldir() WHERE name ~ '^[0-9A-F]{24}$') AS oldest,
                    (SELECT count(*) FROM pg_tablespace WHERE oid >= 16384) AS tablespaces,
                    (SELECT count(*) FROM pg_replication_slots WHERE NOT starts_with(slot_name, $1)) AS slots,
                    (SELECT count(*) FROM pg_stat_replication WHERE application_name <> $2) AS senders,
                    ARRAY(SELECT setting FROM pg_file_settings
                           WHERE lower(name) = 'synchronous_standby_names' AND applied) AS synchronous,
                    ARRAY(SELECT coalesce(pg_size_bytes(current_setting(it, true)), 0) FROM unnest(
                      '{wal_segment_size,max_wal_size,shared_memory_size,shared_buffers}'::text[]) it) AS sizes",
            &[&slot::PREFIX, &APPLICATION],
        )?;
        let sizes: Vec<i64> = about.try_get("sizes")?;
        let size = |at: usize| Bytes(sizes.get(at).map_or(0, |it| it.unsigned_abs()));
        let settings = settings(server, client)?;
        let places = |setting: &str, column: &str| -> Result<Places> {
            let most = settings.get(setting).and_then(|it| it.parse().ok()).unwrap_or(0);
            Ok(Places { most, used_by_others: about.try_get::<_, i64>(column)? as u32 })
        };
        let mut synchronous: Vec<String> = about.try_get("synchronous")?;
        synchronous.extend(settings.get("synchronous_standby_names").cloned());
        let oldest = format!("00000001{}", about.try_get::<_, &str>("oldest")?);
        Ok(Self {
            server: server.clone(),
            host,
            system_id: about.try_get("system_id")?,
            oldest_wal: Position::of_segment(&oldest, size(0)).map_or(Lsn(0), |it| it.lsn),
            segment_size: size(0),
            max_wal_size: size(1),
            shared_memory: size(2),
            shared_buffers: size(3),
            slots: places("max_replication_slots", "slots")?,
            senders: places("max_wal_senders", "senders")?,
            objection: objection(about.try_get("tablespaces")?, &synchronous),
            settings,
        })
    }

    /// Why it must have no standby of ours as it is.
    pub fn objection(&self, is_copying: bool) -> Option<String> {
        let shortage = || room::replication_shortage(self.slots, self.senders, is_copying);
        self.objection.clone().or_else(shortage)
    }

    /// Why the host cannot afford to start a standby under `policy` now.
    pub fn memory_shortage(&self, policy: &ClusterPolicy) -> Result<Option<String>> {
        const BLOCK: u64 = 8192;
        let meminfo = std::fs::read_to_string("/proc/meminfo").at("/proc/meminfo")?;
        let field = |name: &str| {
            let line = meminfo.lines().find_map(|line| line.strip_prefix(name));
            line.and_then(|it| it.split_whitespace().next()?.parse().ok()).unwrap_or(0u64)
        };
        let huge = |pages: u64| Bytes::kib(pages * field("Hugepagesize:"));
        let spare_pages = field("HugePages_Free:").saturating_sub(field("HugePages_Rsvd:"));
        let buffers = policy.engine.settings.get("shared_buffers").and_then(|text| {
            let blocks = text.parse().ok().map(|count: u64| Bytes(count.saturating_mul(BLOCK)));
            blocks.or_else(|| text.parse().ok())
        });
        let standbys_segment = self.shared_memory.saturating_sub(self.shared_buffers)
            + buffers.unwrap_or(self.shared_buffers);
        if policy.host.huge_pool().is_some() && huge(spare_pages) >= standbys_segment {
            return Ok(None);
        }
        Ok(room::memory_shortage(Memory {
            available: Bytes::kib(field("MemAvailable:")),
            shared: Bytes::kib(field("Shmem:"))
                + huge(field("HugePages_Total:").saturating_sub(spare_pages)),
            primarys_segment: self.shared_memory,
            standbys_segment,
        }))
    }

    /// What a copy would take: the files that pg_basebackup copies, and the WAL written meanwhile.
    pub fn size(&self) -> Result<Bytes> {
        let entries = self.server.owner.acting(|| contents::list(&self.server.data_dir))??;
        let paths: BTreeSet<_> = entries.iter().map(|it| it.path.to_string_lossy()).collect();
        let copied = entries.iter().filter(|it| {
            it.about.is_file()
                && files::is_copied(&it.path.to_string_lossy(), |other| paths.contains(other))
        });
        let bytes: u64 = copied.map(|it| it.about.len()).sum();
        Ok(Bytes(bytes + bytes / 10 + 2 * self.segment_size.0))
    }

    /// The end of its WAL.
    pub(super) fn position(&self) -> Result<Position> {
        let row = self.server.endpoint().connect_briefly()?.query_one(
            "SELECT CASE WHEN pg_is_in_recovery() THEN greatest(timeline_id, min_recovery_end_timeline)
                         ELSE ('x' || left(pg_walfile_name(pg_current_wal_lsn()), 8))::bit(32)::int END,
                    (CASE WHEN pg_is_in_recovery()
                          THEN greatest(pg_last_wal_replay_lsn(), pg_last_wal_receive_lsn())
                          ELSE pg_current_wal_lsn() END - '0/0')::int8
               FROM pg_control_checkpoint(), pg_control_recovery()",
            &[],
        )?;
        let (timeline, lsn): (i32, i64) = (row.try_get(0)?, row.try_get(1)?);
        Ok(Position { timeline: timeline as u32, lsn: Lsn(lsn as u64) })
    }
}

/// The server's own values. Our session's settings, and its role's and database's, hide some in
/// `pg_settings`; the files and the command line then give them. `reset_val` is used since `setting`
/// shows a TCP option as 0 on a Unix socket.
fn settings(server: &Postmaster, client: &mut Client) -> Result<Settings> {
    let others = ["hba_file", "ident_file", "synchronous_standby_names", "max_replication_slots"];
    let always = [&others[..], &FILES, &LIMITS.map(|(name, _)| name)].concat();
    let pair = |row: &postgres::Row| Ok((row.try_get(0)?, row.try_get(1)?));
    let in_files = client.query(
        "SELECT lower(name), setting FROM pg_file_settings WHERE applied ORDER BY seqno",
        &[],
    )?;
    let mut settings = in_files.iter().map(pair).collect::<Result<Settings>>()?;
    settings.extend(on_command_line(&process::arguments(server.pid)?));
    let in_force = client.query(
        "SELECT lower(name), coalesce(reset_val, '') FROM pg_settings WHERE name = ANY($1)
             OR source IN ('configuration file', 'command line', 'environment variable')",
        &[&always],
    )?;
    settings.extend(in_force.iter().map(pair).collect::<Result<Settings>>()?);
    Ok(settings)
}

fn objection(tablespaces: i64, synchronous: &[String]) -> Option<String> {
    let would_count = |names: &String| {
        let mut names = names.split(|c: char| "\"(),".contains(c) || c.is_whitespace());
        names.any(|name| name == "*" || name.eq_ignore_ascii_case(APPLICATION))
    };
    Some(match () {
        () if tablespaces > 0 => {
            "the primary has tablespaces, and a copy on the same host would write into them".into()
        }
        () if synchronous.iter().any(would_count) => {
            "the primary's synchronous_standby_names matches this standby, which never \
             acknowledges a commit; name the real standbys there"
                .into()
        }
        () => return None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_primary_that_would_wait_for_the_standby_gets_none() {
        let refused = |names: &str| objection(0, &[names.into()]).is_some();
        for names in ["*", "ANY 1 (a,*)", "FIRST 2(\"*\", b)", "far, Numasteer_Standby"] {
            assert!(refused(names), "{names}");
        }
        assert!(!refused("") && !refused("ANY 1 (far, \"other one\")"));
        assert!(objection(1, &[]).unwrap().contains("tablespaces"));
    }
}
