//! What a standby needs to know of its primary, and why it may not have one.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::time::SystemTime;

use numasteer_model::Bytes;
use postgres::Client;

use super::{APPLICATION, Lsn};
use crate::discover::Postmaster;
use crate::settings::Settings;
use crate::{Error, Result};

#[derive(Clone, Debug, PartialEq)]
pub struct Primary {
    pub server: Postmaster,
    /// Its socket directory or address.
    pub(super) host: String,
    /// Those of its files and its command line.
    pub(super) settings: Settings,
    pub system_id: i64,
    /// A standby that needs anything earlier can never catch up.
    pub oldest_wal: Lsn,
    pub max_wal_size: Bytes,
    /// When it last read its configuration.
    pub loaded_at: SystemTime,
    /// The files that it reads then.
    pub files: BTreeSet<PathBuf>,
    /// Why it must have no standby of ours as it is.
    pub objection: Option<String>,
}

/// They are asked of the server whatever their source, since they may have no line anywhere.
const ALWAYS: &str = "{hba_file,ident_file,synchronous_standby_names,max_connections,\
    max_worker_processes,max_wal_senders,max_prepared_transactions,max_locks_per_transaction}";

impl Primary {
    /// As the server's owner: copying and streaming take more than `sql_user` has.
    pub fn survey(server: &Postmaster) -> Result<Self> {
        let endpoint = server.endpoint();
        let host = endpoint.host_for_programs()?.filter(|_| server.bin_dir.is_absolute());
        let host = host.and_then(|host| host.into_string().ok()).ok_or_else(|| {
            Error::Refused(
                "the primary is in a container, whose programs are not ours to run".into(),
            )
        })?;
        let client = &mut endpoint.connect_briefly()?;
        let about = client.query_one(
            "SELECT (SELECT system_identifier FROM pg_control_system()),
                    (SELECT min(substr(name, 9)) FROM pg_ls_waldir() WHERE name ~ '^[0-9A-F]{24}$'),
                    pg_size_bytes(current_setting('wal_segment_size')),
                    pg_size_bytes(current_setting('max_wal_size')), pg_conf_load_time(),
                    (SELECT count(*) FROM pg_tablespace WHERE oid >= 16384),
                    current_setting('max_wal_senders')::int, current_setting('config_file'),
                    ARRAY(SELECT DISTINCT sourcefile FROM pg_file_settings WHERE sourcefile IS NOT NULL),
                    ARRAY(SELECT setting FROM pg_file_settings
                           WHERE lower(name) = 'synchronous_standby_names' AND applied)",
            &[],
        )?;
        let size = |at: usize| about.try_get(at).map(|it: i64| Bytes(it.unsigned_abs()));
        let settings = settings(client)?;
        let mut synchronous: Vec<String> = about.try_get(9)?;
        synchronous.extend(settings.get("synchronous_standby_names").cloned());
        let access = ["hba_file", "ident_file"].map(|name| settings.get(name).cloned());
        let mut files: Vec<String> = about.try_get(8)?;
        files.extend(access.into_iter().flatten().chain([about.try_get(7)?]));
        let altered = server.data_dir.join("postgresql.auto.conf");
        Ok(Self {
            server: server.clone(),
            host,
            settings,
            system_id: about.try_get(0)?,
            oldest_wal: Lsn::of_segment(about.try_get(1)?, size(2)?).unwrap_or_default(),
            max_wal_size: size(3)?,
            loaded_at: about.try_get(4)?,
            files: files.into_iter().map(PathBuf::from).chain([altered]).collect(),
            objection: objection(about.try_get(5)?, about.try_get(6)?, &synchronous),
        })
    }

    /// What a copy would take: every database, and the WAL that is written meanwhile.
    pub fn size(&self) -> Result<Bytes> {
        let mut client = self.server.endpoint().connect_anywhere()?;
        crate::sql::be_patient(&mut client, "10min")?;
        let row =
            client.query_one("SELECT sum(pg_database_size(oid))::int8 FROM pg_database", &[])?;
        let databases = row.try_get::<_, i64>(0)?.unsigned_abs();
        Ok(Bytes(databases + databases / 10) + Bytes::mib(32))
    }
}

/// Our own session's settings hide some of the server's, which its files then give.
fn settings(client: &mut Client) -> Result<Settings> {
    let query = "SELECT lower(name), setting, 1 FROM pg_file_settings WHERE applied
                 UNION ALL
                 SELECT lower(name), setting, 2 FROM pg_settings
                  WHERE source IN ('configuration file', 'command line', 'environment variable')
                     OR name = ANY($1::text::text[])
                 ORDER BY 3";
    let rows = client.query(query, &[&ALWAYS])?;
    rows.iter().map(|row| Ok((row.try_get(0)?, row.try_get(1)?))).collect()
}

fn objection(tablespaces: i64, senders: i32, synchronous: &[String]) -> Option<String> {
    let would_count = |names: &String| {
        let mut names = names.split(|c: char| "\"(),".contains(c) || c.is_whitespace());
        names.any(|name| name == "*" || name.eq_ignore_ascii_case(APPLICATION))
    };
    Some(match () {
        () if tablespaces > 0 => {
            "the primary has tablespaces, and a copy on the same host would write into them".into()
        }
        () if senders < 2 => "copying takes a max_wal_senders of 2 or more on the primary".into(),
        () if synchronous.iter().any(would_count) => {
            "the primary's synchronous_standby_names would count this standby, and commits would \
             wait for it; name the real standbys there"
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
        let refused = |names: &str| objection(0, 10, &[names.into()]).is_some();
        for names in ["*", "ANY 1 (a,*)", "FIRST 2(\"*\", b)", "far, Numasteer_Standby"] {
            assert!(refused(names), "{names}");
        }
        assert!(!refused("") && !refused("ANY 1 (far, \"other one\")"));
        assert!(objection(1, 10, &[]).unwrap().contains("tablespaces"));
    }
}
