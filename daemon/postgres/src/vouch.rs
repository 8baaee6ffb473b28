//! Whether root has vouched for a server.
//!
//! Any user can start a server, and choose its name, port and size. One that root has not vouched
//! for is a stranger: it is watched and placed, but gains nothing at the cost of the others.

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::LazyLock;

use nix::unistd::{Uid, User};
use numasteer_linux::steering::origin;
use numasteer_model::policy::{ClusterPolicy, EngineMode};

use crate::discover::{Postmaster, running_clusters};
use crate::{Error, Result};

/// Completes "it ...".
pub const WHY_STRANGER: &str =
    "is an ordinary user's server; to vouch for it, give its directory as engine.data_dir";

const USUAL_FIRST_ORDINARY_UID: u32 = 1000;

/// `policy` is as its files have it, with no directory filled in by a search.
pub fn by_policy(policy: &ClusterPolicy) -> bool {
    policy.engine.data_dir.is_some() || policy.engine.mode == EngineMode::Launch
}

/// By a system account, or by a unit or a container that root has set up.
pub fn by_host(server: &Postmaster) -> bool {
    is_system_account(server.owner.uid) || origin::is_started_by_root(server.pid)
}

/// For a server that is down. `recorded` is what [`by_host`] said while it ran, if that was kept.
pub fn by_record(recorded: Option<bool>, data_dir: &Path) -> bool {
    let by_owner = || data_dir.metadata().is_ok_and(|it| is_system_account(it.uid().into()));
    recorded.unwrap_or_else(by_owner)
}

/// Only root can make an account `postgres`, whichever number it gets.
fn is_system_account(uid: Uid) -> bool {
    static FIRST_ORDINARY: LazyLock<u32> = LazyLock::new(|| {
        first_ordinary_uid(&std::fs::read_to_string("/etc/login.defs").unwrap_or_default())
    });
    uid.as_raw() < *FIRST_ORDINARY
        || User::from_name("postgres").is_ok_and(|user| user.is_some_and(|it| it.uid == uid))
}

fn first_ordinary_uid(login_defs: &str) -> u32 {
    let value = |line: &str| match line.split_whitespace().collect::<Vec<_>>()[..] {
        ["UID_MIN", number, ..] => number.parse().ok(),
        _ => None,
    };
    login_defs.lines().rev().find_map(value).unwrap_or(USUAL_FIRST_ORDINARY_UID)
}

/// The cluster in `data_dir`, or else the only one that runs. Strangers count only among themselves.
pub fn attachable(data_dir: Option<&Path>) -> Result<Option<Postmaster>> {
    if let Some(dir) = data_dir {
        return Postmaster::of(dir);
    }
    let (vouched, strangers): (Vec<_>, Vec<_>) = running_clusters().into_iter().partition(by_host);
    let mut clusters = if vouched.is_empty() { strangers } else { vouched };
    if clusters.len() > 1 {
        let describe =
            |server: &Postmaster| format!("{} (port {})", server.data_dir.display(), server.port);
        let listed: Vec<String> = clusters.iter().map(describe).collect();
        return Err(Error::Refused(format!(
            "several clusters are running; name one in engine.data_dir: {}",
            listed.join(", ")
        )));
    }
    Ok(clusters.pop())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_host_says_where_ordinary_accounts_begin() {
        assert_eq!(first_ordinary_uid("#UID_MIN 1\nUID_MIN\t\t 500\nSUB_UID_MIN 100000"), 500);
        assert_eq!(first_ordinary_uid(""), 1000);
    }
}
