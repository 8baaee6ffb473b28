//! Finding PgBouncer.

use std::path::PathBuf;

use numasteer_postgres::account::Account;
use numasteer_postgres::error::output_of;
use numasteer_postgres::{Error, Result};

const OLDEST: (u32, u32) = (1, 18);

#[derive(Clone, Debug)]
pub struct PgBouncer {
    pub(super) path: PathBuf,
    version: (u32, u32),
}

impl PgBouncer {
    /// The one on `PATH`, or else the distribution's. It is only ever run as `account`.
    pub fn find(account: &Account) -> Result<Self> {
        let search = std::env::var_os("PATH").unwrap_or_default();
        Self::find_in(&Vec::from_iter(std::env::split_paths(&search)), account)
    }

    pub(super) fn find_in(search_path: &[PathBuf], account: &Account) -> Result<Self> {
        let dirs = search_path.iter().cloned().chain(["/usr/sbin".into(), "/usr/bin".into()]);
        let path = (dirs.map(|dir| dir.join("pgbouncer")))
            .find(|path| path.is_absolute() && path.is_file())
            .ok_or_else(|| Error::Refused("pgbouncer is not installed".into()))?;
        let banner = output_of(account.command(&path).arg("--version"))?;
        let first_line = banner.lines().next().unwrap_or_default();
        match version_in(first_line) {
            Some(version) if version >= OLDEST => Ok(Self { path, version }),
            _ => Err(Error::Refused(format!(
                "PgBouncer {}.{} or later is needed, and {} is {first_line:?}",
                OLDEST.0,
                OLDEST.1,
                path.display()
            ))),
        }
    }

    /// Whether a prepared statement outlives the transaction that prepared it. 1.21 does not
    /// notice that a reset has deallocated it.
    pub fn keeps_prepared_statements(&self) -> bool {
        self.version >= (1, 22)
    }

    pub(super) fn keeps_prepared_statements_without_resets(&self) -> bool {
        self.version >= (1, 21)
    }
}

fn version_in(banner: &str) -> Option<(u32, u32)> {
    let mut numbers = banner.strip_prefix("PgBouncer ")?.split('.');
    Some((numbers.next()?.parse().ok()?, numbers.next()?.parse().ok()?))
}
