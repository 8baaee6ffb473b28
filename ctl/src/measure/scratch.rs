//! The database that a benchmark makes for itself.

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::UNIX_EPOCH;

use anyhow::{Context, bail};

use super::progress::warn;
use super::target::Target;
use crate::failure::BadInput;

const PREFIX: &str = "numasteer_bench_";

/// For pgbench and psql, which would otherwise take the server's and the role's defaults. Set for
/// the role in this database, they outrank those, hold through a pooler, and go with the database.
const DEFAULTS: [&str; 8] = [
    "role = 'none'",
    "search_path = public",
    "default_transaction_read_only = off",
    "default_transaction_isolation = 'read committed'",
    "statement_timeout = 0",
    "lock_timeout = 0",
    "idle_in_transaction_session_timeout = 0",
    "standard_conforming_strings = on",
];
const DEFAULTS_SINCE: [(i32, &str); 2] =
    [(14, "idle_session_timeout = 0"), (17, "transaction_timeout = 0")];

/// Dropped with this value.
pub struct Scratch<'a> {
    target: &'a Target,
    pub name: String,
}

impl<'a> Scratch<'a> {
    pub fn create(target: &'a Target) -> anyhow::Result<Self> {
        let mut session = target.session()?;
        if session.query_one("SELECT pg_is_in_recovery()", &[])?.try_get(0)? {
            bail!(BadInput(
                "this server is a standby, where no scratch database can be made".into()
            ));
        }
        let mark = mark()?;
        drop_abandoned(&mut session, &mark)?;
        let name = format!("{PREFIX}{}_{}", std::process::id(), UNIX_EPOCH.elapsed()?.as_millis());
        // Nobody can be connected to template0, so copying it waits for no one.
        (session.batch_execute(&format!("CREATE DATABASE {name} TEMPLATE template0")))
            .context("creating the scratch database")?;
        let scratch = Self { target, name };
        let name = &scratch.name;
        session.batch_execute(&format!(
            "COMMENT ON DATABASE {name} IS '{mark}'; REVOKE ALL ON DATABASE {name} FROM PUBLIC"
        ))?;
        let major = "SELECT current_setting('server_version_num')::int / 10000";
        let major: i32 = session.query_one(major, &[])?.try_get(0)?;
        let newer = DEFAULTS_SINCE.into_iter().filter(|(since, _)| major >= *since);
        for setting in DEFAULTS.into_iter().chain(newer.map(|(_, setting)| setting)) {
            session.batch_execute(&format!(
                "ALTER ROLE CURRENT_USER IN DATABASE {name} SET {setting}"
            ))?;
        }
        Ok(scratch)
    }

    fn remove(&self) -> anyhow::Result<()> {
        // FORCE, since a pooler keeps its idle connections.
        let statement = format!("DROP DATABASE IF EXISTS {} WITH (FORCE)", self.name);
        Ok(self.target.session()?.batch_execute(&statement)?)
    }
}

impl Drop for Scratch<'_> {
    fn drop(&mut self) {
        if let Err(error) = self.remove() {
            warn(&format!(
                "database {} is left; the next benchmark drops it: {error:#}",
                self.name
            ));
        }
    }
}

/// The pid in a database's name means something only in the namespace that this names.
fn mark() -> std::io::Result<String> {
    let namespace = std::fs::metadata("/proc/self/ns/pid")?.ino();
    Ok(format!("Scratch database of numasteerctl bench (pid namespace {namespace}); safe to drop"))
}

/// Those of benchmarks that were killed outright: ours by name and mark, their process gone.
fn drop_abandoned(session: &mut postgres::Client, mark: &str) -> anyhow::Result<()> {
    let query = "SELECT datname::text FROM pg_database d
                  WHERE datname ~ $1 AND shobj_description(oid, 'pg_database') = $2
                    AND pg_get_userbyid(datdba) = current_user
                    AND NOT EXISTS (SELECT FROM pg_stat_activity WHERE datid = d.oid)";
    for row in session.query(query, &[&format!("^{PREFIX}[0-9]+_[0-9]+$"), &mark])? {
        let name: &str = row.try_get(0)?;
        let pid = name[PREFIX.len()..].split('_').next().unwrap_or_default();
        if !Path::new("/proc").join(pid).exists() {
            match session.batch_execute(&format!("DROP DATABASE IF EXISTS {name}")) {
                Ok(()) => warn(&format!("dropped {name}, which a killed benchmark had left")),
                Err(_) => warn(&format!("could not drop {name}, which a killed benchmark left")),
            }
        }
    }
    Ok(())
}
