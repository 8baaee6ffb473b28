//! Which cluster is meant by a policy that attaches and names none: the one attached last.

use std::path::{Path, PathBuf};

use numasteer_linux::durable;
use serde::{Deserialize, Serialize};

use crate::discover::{self, Postmaster};
use crate::{Result, vouch};

const FILE: &str = "attached.json";
const VERSION: u32 = 1;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Attachment {
    pub data_dir: PathBuf,
    socket_dir: PathBuf,
    port: u16,
    /// Earlier releases did not record it.
    #[serde(default)]
    vouched: Option<bool>,
}

impl Attachment {
    pub fn to(server: &Postmaster) -> Self {
        Self {
            data_dir: server.data_dir.clone(),
            socket_dir: server.socket_dir.clone(),
            port: server.port,
            vouched: Some(vouch::by_host(server)),
        }
    }

    /// Nothing, if that cluster has been dropped since.
    pub fn load(state_dir: &Path) -> Option<Self> {
        let loaded = durable::load(&state_dir.join(FILE), VERSION);
        loaded.inspect_err(|why| log::warn!("{why}")).ok().flatten().filter(Self::exists)
    }

    pub fn store(&self, state_dir: &Path) -> Result<()> {
        Ok(durable::store(&state_dir.join(FILE), VERSION, self)?)
    }

    pub fn exists(&self) -> bool {
        self.data_dir.join("PG_VERSION").try_exists().unwrap_or(true)
    }

    pub fn is_vouched(&self) -> bool {
        vouch::by_record(self.vouched, &self.data_dir)
    }

    /// Whether it is to a stranger, and a server that root has vouched for runs now.
    pub fn is_displaced(&self) -> bool {
        !self.is_vouched() && discover::running_clusters().iter().any(vouch::by_host)
    }

    /// Its server, or the one that has taken over its socket, as after an upgrade.
    pub fn server(&self) -> Result<Option<Postmaster>> {
        let own = Postmaster::of(&self.data_dir)?;
        if !own.as_ref().is_some_and(vouch::by_host) && self.is_displaced() {
            return vouch::attachable(None);
        }
        // Anybody can put a socket in /tmp.
        let is_successor = |other: &Postmaster| {
            let other = Self::to(other);
            self.has_address_of(&other) && (other.is_vouched() || !self.is_vouched())
        };
        Ok(own.or_else(|| discover::running_clusters().into_iter().find(is_successor)))
    }

    /// A relative socket directory is each cluster's own.
    fn has_address_of(&self, other: &Self) -> bool {
        (self.port, &self.socket_dir) == (other.port, &other.socket_dir)
            && self.socket_dir.is_absolute()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_cluster_on_the_same_socket_is_a_successor() {
        let at = |socket_dir: &str, port| Attachment {
            data_dir: "/data".into(),
            socket_dir: socket_dir.into(),
            port,
            vouched: None,
        };
        assert!(at("/run/pg", 5432).has_address_of(&at("/run/pg", 5432)));
        assert!(!at("/run/pg", 5432).has_address_of(&at("/run/pg", 5433)));
        assert!(!at("/run/pg", 5432).has_address_of(&at("/tmp", 5432)));
        assert!(!at(".", 5432).has_address_of(&at(".", 5432)));
    }
}
