//! Where a server takes sessions, and as whom we log in.

use std::path::PathBuf;

use numasteer_linux::steering::{container, process};

use super::listeners;
use crate::account::Account;
use crate::discover::Postmaster;

/// The `application_name` of our own sessions.
pub const APPLICATION: &str = "numasteer";

#[derive(Clone, Debug, PartialEq)]
pub struct Endpoint {
    /// Where to try first: a directory, or an abstract `@name`. A path under `/proc/PID` stands
    /// for a server with no socket that this host can name, and the kernel is asked for the way.
    pub socket_dir: PathBuf,
    pub port: u16,
    pub role: String,
    /// Who the server sees at the other end of the socket.
    pub account: Account,
}

impl Postmaster {
    /// The way to it, as its owner.
    pub fn endpoint(&self) -> Endpoint {
        Endpoint {
            socket_dir: self.named_socket_dir().unwrap_or_else(|| process::path(self.pid, "")),
            port: self.port,
            role: self.owner.name.clone(),
            account: self.owner.clone(),
        }
    }

    fn named_socket_dir(&self) -> Option<PathBuf> {
        let dir = &self.socket_dir;
        match dir.as_os_str().as_encoded_bytes().first()? {
            b'/' => Some(dir.clone()),
            b'@' => listeners::shares_our_network(self.pid).then(|| dir.clone()),
            _ => {
                let theirs = std::fs::read_link(process::path(self.pid, "cwd")).ok()?.join(dir);
                Some(container::reach(self.pid, &theirs).ok()?.components().collect())
            }
        }
    }
}
