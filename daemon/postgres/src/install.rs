//! Finding PostgreSQL's programs.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use nix::unistd::Uid;
use numasteer_linux::Context;

use crate::account::Account;
use crate::error::output_of;
use crate::{Error, Result};

/// The first version that can say how large its segment will be.
pub const OLDEST_MAJOR: u32 = 15;

#[derive(Clone, Debug, PartialEq)]
pub struct Installation {
    pub bin_dir: PathBuf,
    pub major: u32,
}

impl Installation {
    /// The programs in `bin_dir`, or else the newest among Debian's, PGDG's and those on `PATH`.
    /// A cluster needs its own `major` version.
    pub fn find(bin_dir: Option<&Path>, major: Option<u32>) -> Result<Self> {
        choose(Self::all(bin_dir)?, major).map_err(Error::Refused)
    }

    /// The programs of a cluster that is only to be sized, which may be too old to launch.
    pub fn of_version(bin_dir: Option<&Path>, major: u32) -> Result<Self> {
        Self::all(bin_dir)?.into_iter().find(|one| one.major == major).ok_or_else(|| {
            Error::Refused(format!(
                "it is not running, and PostgreSQL {major} was not found; set engine.bin_dir"
            ))
        })
    }

    fn all(bin_dir: Option<&Path>) -> Result<Vec<Self>> {
        Ok(match bin_dir {
            Some(dir) => vec![Self::at(dir)?],
            None => candidates().iter().filter_map(|dir| Self::at(dir).ok()).collect(),
        })
    }

    pub fn program(&self, name: &str) -> PathBuf {
        self.bin_dir.join(name)
    }

    fn at(bin_dir: &Path) -> Result<Self> {
        let server = bin_dir.join("postgres");
        if !server.is_file() {
            return Err(Error::Refused(format!("{} does not exist", server.display())));
        }
        // The database user may be able to write the program, so root never runs it.
        let owner = Uid::from_raw(fs::metadata(&server).at(&server)?.uid());
        let runner = match (Uid::effective().is_root(), owner.is_root()) {
            (true, true) => Account::named("postgres").or_else(|_| Account::named("nobody"))?,
            (true, false) => Account::with_uid(owner)?,
            (false, _) => Account::current()?,
        };
        let version = output_of(runner.command(&server).arg("--version"))?;
        let major = major_in(&version).ok_or_else(|| {
            Error::Refused(format!("{} gives no version: {version:?}", server.display()))
        })?;
        Ok(Self { bin_dir: bin_dir.into(), major })
    }
}

fn candidates() -> Vec<PathBuf> {
    let versions_in = |parent: &str, prefix: &'static str| {
        (fs::read_dir(parent).into_iter().flatten().flatten())
            .filter(move |entry| entry.file_name().to_string_lossy().starts_with(prefix))
            .map(|entry| entry.path().join("bin"))
    };
    let path = std::env::var_os("PATH").unwrap_or_default();
    (versions_in("/usr/lib/postgresql", "").chain(versions_in("/usr", "pgsql-")))
        .chain([PathBuf::from("/usr/local/pgsql/bin")])
        .chain(std::env::split_paths(&path).filter(|dir| dir.is_absolute()))
        .collect()
}

fn choose(
    found: Vec<Installation>,
    major: Option<u32>,
) -> std::result::Result<Installation, String> {
    let listed: Vec<String> =
        found.iter().map(|one| format!("{} in {}", one.major, one.bin_dir.display())).collect();
    let fits = |one: &Installation| {
        one.major >= OLDEST_MAJOR && major.is_none_or(|major| one.major == major)
    };
    // Reversed, so that of two equal versions the packaged one wins.
    found.into_iter().rev().filter(fits).max_by_key(|one| one.major).ok_or_else(|| {
        let listed = if listed.is_empty() { "none".into() } else { listed.join(", ") };
        let needed = match major {
            Some(major) if major >= OLDEST_MAJOR => format!("the cluster needs PostgreSQL {major}"),
            Some(major) => {
                return format!(
                    "launching needs PostgreSQL {OLDEST_MAJOR} or later, and the cluster is of \
                     {major} (found: {listed}); use engine.mode: attach"
                );
            }
            None => format!("PostgreSQL {OLDEST_MAJOR} or later is needed"),
        };
        format!("{needed} (found: {listed}); install it, or set engine.bin_dir")
    })
}

/// From `postgres (PostgreSQL) 15.8 (Debian …)` or `… 18beta1`.
fn major_in(version: &str) -> Option<u32> {
    version.split_once(") ")?.1.split(|c: char| !c.is_ascii_digit()).next()?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn installed(majors: &[u32]) -> Vec<Installation> {
        majors
            .iter()
            .map(|&major| Installation { bin_dir: format!("/pg/{major}").into(), major })
            .collect()
    }

    #[test]
    fn versions_are_read_from_releases_and_betas() {
        assert_eq!(major_in("postgres (PostgreSQL) 15.8 (Debian 15.8-0+deb12u1)"), Some(15));
        assert_eq!(major_in("postgres (PostgreSQL) 18beta1"), Some(18));
    }

    #[test]
    fn a_cluster_gets_its_own_version_and_a_new_one_the_newest() {
        assert_eq!(choose(installed(&[15, 17, 16]), None).unwrap().major, 17);
        assert_eq!(choose(installed(&[15, 17, 16]), Some(16)).unwrap().major, 16);
        let refusal = choose(installed(&[14]), Some(14)).unwrap_err();
        assert!(refusal.contains("15 or later") && refusal.contains("14 in /pg/14"), "{refusal}");
    }
}
